"""Reading and writing the tuning file. docs/commands.md describes the format."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from warploom.gemm.tuning.entry import Choice, Key
from warploom.runtime.documents import checked_fields, read_document
from warploom.runtime.files import write_file
from warploom.runtime.target import Target

FORMAT, VERSION = "warploom-tuning", 1
FILE_NAME = "tuning-{card}.json"
# So that a table made on a GPU is found when `warploom compile --card` plans for that GPU.
_SHORT_NAMES = {
    "NVIDIA H100 80GB HBM3": "h100-sxm",
    "NVIDIA H100 PCIe": "h100-pcie",
    "NVIDIA H100 NVL": "h100-nvl",
    "NVIDIA H200": "h200",
    "NVIDIA H20": "h20",
}

Table = dict[Key, Choice]
_HEADER = {"card": str, "sms": Annotated[int, range(2, 2**16)], "linear": tuple[dict, ...]}
_KEY, _CHOICE = get_type_hints(Key), get_type_hints(Choice)


class Unusable(Exception):
    """A tuning file is unreadable, damaged, or for another GPU. The message gives the cause, not the path."""


def card_name(target: Target) -> str:
    return _SHORT_NAMES.get(target.name) or "-".join(re.findall("[a-z0-9]+", target.name.lower()))


def _key(problem: dict[str, Any], where: str = "") -> Key:
    key = Key(**checked_fields(problem, _KEY, where))
    if not key.n:
        raise ValueError(f"{where}n is [], but must have one or more items")
    return key._replace(epilogue=tuple(sorted(key.epilogue)), operands=tuple(sorted(key.operands)))


def _parse(document: dict[str, Any], target: Target | None) -> Table:
    card, sms, entries = checked_fields(document, _HEADER).values()
    if target and (card, sms) != (card_name(target), target.sms):
        raise ValueError(f"it is for another GPU, {card} with {sms} SMs, not {card_name(target)} with {target.sms}")
    target = target or Target(card, sms, read_bandwidth=0)  # which tilings are valid does not depend on bandwidth
    table: Table = {}
    for index, entry in enumerate(entries):
        where = f"linear[{index}]"
        problem, tiling = checked_fields(entry, {"problem": dict, "tiling": dict}, f"{where}.").values()
        key = _key(problem, f"{where}.problem.")
        choice = Choice(**checked_fields(tiling, _CHOICE, f"{where}.tiling."))
        if choice.tiling(key.example(), target) is None:
            raise ValueError(f"{where}: {choice} is not a valid tiling of {key}")
        if table.setdefault(key, choice) != choice:
            raise ValueError(f"{where} gives a second tiling for {key}")
    return table


def _load(path: Path, target: Target | None) -> tuple[dict[str, Any], Table] | None:
    try:
        document = read_document(path, FORMAT, VERSION)
        return document, _parse(document, target)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise Unusable(f"it cannot be read ({error.strerror})") from error
    except ValueError as error:
        raise Unusable(str(error)) from error


def read(path: Path, target: Target | None) -> Table | None:
    """None if there is no such file. Without a target, the file is checked against the GPU that it names."""
    return loaded[1] if (loaded := _load(path, target)) else None


def update(path: Path, target: Target, changes: Mapping[Key, Choice | None]) -> None:
    """Merge into what the file holds now; None removes an entry. A file that `read` refuses is left alone."""
    header: dict[str, Any] = {"format": FORMAT, "version": VERSION, "card": card_name(target), "sms": target.sms}
    document, before = _load(path, target) or (header | {"linear": []}, {})
    table = {key: choice for key, choice in {**before, **changes}.items() if choice}
    if table == before:
        return
    # The objects that were read are edited, since they may hold a user's notes or a later release's keys.
    entries = [entry for entry in document["linear"] if _key(entry["problem"]) in table]
    for entry in entries:
        entry["tiling"] |= table[_key(entry["problem"])]._asdict()
    entries += [{"problem": key._asdict(), "tiling": table[key]._asdict()} for key in table if key not in before]
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    write_file(path, json.dumps(document | {"linear": entries}, indent=2) + "\n")
