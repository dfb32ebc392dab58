"""Reading and writing the tuning file. docs/commands.md describes the format."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from warploom.gemm.tuning.entry import OPERAND_KINDS, Choice, Key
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
Rule = tuple[str, Callable[[Any], bool]]  # what a value must be, and the test of that


class Unusable(Exception):
    """A tuning file is unreadable, damaged, or from another card. The message gives the cause, not the path."""


def _one_of(*values: str | None) -> Rule:
    return " or ".join(map(json.dumps, values)), lambda value: value in values


def _list_of(rule: Rule, least: int = 0) -> Rule:
    wanted, holds = rule
    words = f"a list of {'one or more ' * least}items, each {wanted}"
    return words, lambda value: type(value) is list and len(value) >= least and all(map(holds, value))


_COUNT: Rule = "a positive whole number below 2^31", lambda value: type(value) is int and 0 < value < 2**31
_FLAG: Rule = "true or false", lambda value: type(value) is bool
_TEXT: Rule = "a string", lambda value: type(value) is str
_OBJECT: Rule = "an object", lambda value: type(value) is dict
_HEADER: dict[str, Rule] = {
    "card": _TEXT,
    "sms": ("a number of SMs", lambda value: type(value) is int and 1 < value < 2**16),
    "linear": _list_of(_OBJECT),
}
_KEY = {
    "m": _COUNT,
    "n": _list_of(_COUNT, least=1),
    "k": _COUNT,
    "dtype": _one_of("float16", "bfloat16"),
    "out_dtype": _one_of("float16", "bfloat16", "float32"),
    "weight": _one_of("rows", "transposed", "strided"),
    "gated": _FLAG,
    "bias": _FLAG,
    "norm": _one_of(None, "rms", "layer"),
    "epilogue": _list_of(_TEXT),
    "operands": _list_of(_one_of(*OPERAND_KINDS)),
    "aligned_x": _FLAG,
    "aligned_out": _FLAG,
}
_CHOICE = {name: _FLAG if name in ("few_rows", "fused_norm") else _COUNT for name in Choice._fields}


def card_name(target: Target) -> str:
    return _SHORT_NAMES.get(target.name) or "-".join(re.findall("[a-z0-9]+", target.name.lower()))


def _fields(source: dict[str, Any], rules: Mapping[str, Rule], where: str) -> dict[str, Any]:
    for name, (wanted, holds) in rules.items():
        if name not in source:
            raise Unusable(f"{where}{name} is missing")
        if not holds(source[name]):
            raise Unusable(f"{where}{name} is {json.dumps(source[name]):.40}, but must be {wanted}")
    return {name: tuple(source[name]) if type(source[name]) is list else source[name] for name in rules}


def _key(problem: dict[str, Any], where: str = "") -> Key:
    key = Key(**_fields(problem, _KEY, where))
    return key._replace(epilogue=tuple(sorted(key.epilogue)), operands=tuple(sorted(key.operands)))


def _parse(document: Any, target: Target | None) -> Table:
    if type(document) is not dict or document.get("format") != FORMAT:
        raise Unusable(f'it is not a tuning file, whose "format" is "{FORMAT}"')
    if type(version := document.get("version")) is not int or version != VERSION:
        raise Unusable(f"its version is {json.dumps(version):.40}, and this warploom reads version {VERSION}")
    card, sms, entries = _fields(document, _HEADER, "").values()
    if target and (card, sms) != (card_name(target), target.sms):
        raise Unusable(f"it is for another card, {card} with {sms} SMs, not {card_name(target)} with {target.sms}")
    target = target or Target(card, sms, read_bandwidth=0)  # which tilings are valid does not depend on bandwidth
    table: Table = {}
    for index, entry in enumerate(entries):
        where = f"linear[{index}]"
        problem, tiling = _fields(entry, {"problem": _OBJECT, "tiling": _OBJECT}, f"{where}.").values()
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
