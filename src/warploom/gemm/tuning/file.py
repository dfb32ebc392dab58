"""Reading and writing the tuning file. docs/commands.md describes the format."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from warploom.gemm.tuning.entry import Choice, Key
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
_HEADER = {"card": str, "sms": range(2, 2**16), "linear": tuple[dict, ...]}
_KEY, _CHOICE = get_type_hints(Key), get_type_hints(Choice)


class Unusable(Exception):
    """A tuning file is unreadable, damaged, or for another GPU. The message gives the cause, not the path."""


def card_name(target: Target) -> str:
    return _SHORT_NAMES.get(target.name) or "-".join(re.findall("[a-z0-9]+", target.name.lower()))


def _rule(kind: Any) -> tuple[str, Callable[[Any], bool]]:
    """What the JSON value of a field of this type must be, and the test of that."""
    if get_origin(kind) is Literal:
        return " or ".join(map(json.dumps, get_args(kind))), lambda value: value in get_args(kind)
    if get_origin(kind) is tuple:
        wanted, holds = _rule(get_args(kind)[0])
        return f"a list of items, each {wanted}", lambda value: type(value) is list and all(map(holds, value))
    if isinstance(span := range(1, 2**31) if kind is int else kind, range):
        return f"a whole number from {span[0]} to {span[-1]}", lambda value: type(value) is int and value in span
    return {bool: "true or false", str: "a string", dict: "an object"}[kind], lambda value: type(value) is kind


def _fields(source: dict[str, Any], kinds: Mapping[str, Any], where: str = "") -> dict[str, Any]:
    for name, kind in kinds.items():
        wanted, holds = _rule(kind)
        if name not in source:
            raise Unusable(f"{where}{name} is missing")
        if not holds(source[name]):
            raise Unusable(f"{where}{name} is {json.dumps(source[name]):.40}, but must be {wanted}")
    return {name: tuple(source[name]) if type(source[name]) is list else source[name] for name in kinds}


def _key(problem: dict[str, Any], where: str = "") -> Key:
    key = Key(**_fields(problem, _KEY, where))
    if not key.n:
        raise Unusable(f"{where}n is [], but must have one or more items")
    return key._replace(epilogue=tuple(sorted(key.epilogue)), operands=tuple(sorted(key.operands)))


def _parse(document: Any, target: Target | None) -> Table:
    if type(document) is not dict or document.get("format") != FORMAT:
        raise Unusable(f'it is not a tuning file, whose "format" is "{FORMAT}"')
    if type(version := document.get("version")) is not int or version != VERSION:
        raise Unusable(f"its version is {json.dumps(version):.40}, and this warploom reads version {VERSION}")
    card, sms, entries = _fields(document, _HEADER).values()
    if target and (card, sms) != (card_name(target), target.sms):
        raise Unusable(f"it is for another card, {card} with {sms} SMs, not {card_name(target)} with {target.sms}")
    target = target or Target(card, sms, read_bandwidth=0)  # which tilings are valid does not depend on bandwidth
    table: Table = {}
    for index, entry in enumerate(entries):
        where = f"linear[{index}]"
        problem, tiling = _fields(entry, {"problem": dict, "tiling": dict}, f"{where}.").values()
        key = _key(problem, f"{where}.problem.")
        choice = Choice(**_fields(tiling, _CHOICE, f"{where}.tiling."))
        if choice.tiling(key.example(), target) is None:
            raise Unusable(f"{where}: {choice} is not a valid tiling of {key}")
        if table.setdefault(key, choice) != choice:
            raise Unusable(f"{where} gives a second tiling for {key}")
    return table


def _load(path: Path, target: Target | None) -> tuple[dict[str, Any], Table] | None:
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise Unusable(f"it cannot be read ({error.strerror})") from error
    except (ValueError, RecursionError) as error:
        raise Unusable(f"it is not JSON ({error})") from error
    return document, _parse(document, target)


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
