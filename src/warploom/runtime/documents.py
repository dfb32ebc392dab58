"""The JSON files that users keep, checked against the types of their fields. Needs no torch."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

LARGEST = 10**30  # of a figure that is read, so that every rate and ratio of them is finite
_PLAIN = {bool: "true or false", str: "a string", dict: "an object", str | None: "a string or null"}


def read_document(path: Path, format: str, version: int) -> dict[str, Any]:
    """Raises OSError, or ValueError with a cause that leaves out the path."""
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON in UTF-8 or UTF-16 ({error})") from error
    if type(document) is not dict or document.get("format") != format:
        raise ValueError(f'it lacks "format": "{format}", so it is another kind of file')
    if type(found := document.get("version")) is not int or found != version:
        raise ValueError(f"its version is {json.dumps(found):.40}, and this warploom reads version {version}")
    return document


def _rule(kind: Any) -> tuple[str, Callable[[Any], bool]]:
    """What a JSON value of this type must be, and the test of that. An int is positive, unless it names its range."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return " or ".join(map(json.dumps, arguments)), lambda value: value in arguments
    if origin in (list, tuple):
        wanted, holds = _rule(arguments[0])
        return f"a list of items, each {wanted}", lambda value: type(value) is list and all(map(holds, value))
    if origin is dict:
        wanted, holds = _rule(arguments[1])
        return f"an object of values, each {wanted}", lambda it: type(it) is dict and all(map(holds, it.values()))
    if kind is int or origin is Annotated:
        span = arguments[1] if arguments else range(1, 2**31)
        return f"a whole number from {span[0]} to {span[-1]:.10g}", lambda value: type(value) is int and value in span
    if kind is float:
        return f"a number from 0 to {LARGEST:g}", lambda value: type(value) in (int, float) and 0 <= value < LARGEST
    return _PLAIN[kind], lambda value: isinstance(value, kind)


def checked_fields(source: dict[str, Any], kinds: Mapping[str, Any], where: str = "") -> dict[str, Any]:
    """Other keys are ignored, so that a later release can add some without a new version."""
    for name, kind in kinds.items():
        wanted, holds = _rule(kind)
        if name not in source:
            raise ValueError(f"{where}{name} is missing")
        if not holds(source[name]):
            raise ValueError(f"{where}{name} is {json.dumps(source[name]):.40}, but must be {wanted}")
    return {name: tuple(source[name]) if get_origin(kind) is tuple else source[name] for name, kind in kinds.items()}
