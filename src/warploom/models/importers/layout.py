"""What an importer says: the tensors in which a checkpoint keeps a matrix, and which modules are kept so."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.formats.format import Shape
from warploom.formats.packed import PackedWeight

Settings = Mapping[str, Any]  # a quantization_config, or a part of one
Tensors = Mapping[str, Tensor]  # of one matrix, by role


class Role(NamedTuple):
    """One of the tensors of a matrix."""

    dtypes: Collection[torch.dtype]
    shapes: Collection[Shape]
    required: bool = True
    synonyms: tuple[str, ...] = ()


class Layout(ABC):
    scheme: str  # as `quantize=` names it
    k_block = 64  # columns that a shard should keep together

    @abstractmethod
    def roles(self, shape: Shape) -> dict[str, Role]:
        """By the names that they have in a module. The values come first."""

    def check(self, tensors: Tensors, shape: Shape) -> None:  # noqa: B027
        """Raise ValueError if the numbers in those after the first disagree with the configuration."""

    @abstractmethod
    def pack(self, tensors: Tensors, shape: Shape) -> PackedWeight:
        """With the same values, on the same device."""


class Rule(NamedTuple):
    """Of a list of these, the first that matches the start of a module's name decides."""

    pattern: re.Pattern[str]
    layout: Layout | None  # None leaves it in 16 bits


def everything(layout: Layout) -> Rule:
    return Rule(re.compile(""), layout)


def excluding(globs: Iterable[str]) -> Rule:
    """Tools differ on what a part of a name matches, so this has only what all agree on: whole dotted words."""
    choices = "|".join(re.escape(glob.strip(".")).replace(r"\*", ".*") for glob in globs)
    return Rule(re.compile(rf"(.*\.)?({choices})(\.|$)"), None)


def given(settings: Settings, *keys: str, default: Any = None) -> Any:
    """The value of a setting that tools call by several names, in lower case. A null is no value."""
    found = {key: settings[key] for key in keys if settings.get(key) is not None}
    values = [value.lower() if isinstance(value, str) else value for value in found.values()]
    if any(value != values[0] for value in values):
        raise ValueError(f"its settings disagree: {found}")
    return values[0] if values else default


def one_of(settings: Settings, *keys: str, among: Collection[Any], default: Any = None) -> Any:
    if (value := given(settings, *keys, default=default)) not in list(among):
        key = next((key for key in keys if key in settings), keys[0])
        raise ValueError(f"its {key} is {value!r}, but must be {' or '.join(map(repr, among))}")
    return value


def flag(settings: Settings, key: str, default: bool) -> bool:
    return one_of(settings, key, among=(True, False), default=default)


def names(settings: Settings, *keys: str) -> list[str]:
    """Those of several lists."""
    for key in keys:
        if not isinstance(settings.get(key) or [], list | tuple):
            raise ValueError(f"its {key} is {settings[key]!r:.60}, but must be a list of names")
    return [name for key in keys for name in settings.get(key) or ()]
