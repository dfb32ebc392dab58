"""What tells calls apart, and which axes of their tensors are padded."""

from collections.abc import Iterable, Sequence
from enum import Enum
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._pytree import tree_flatten, tree_unflatten

ROWS, LENGTH = "rows", "length"
CONSTANTS = (type(None), Number, str, bytes, Enum, torch.dtype, torch.device, torch.Size)
Pattern = tuple[int | str, ...]  # a shape in which ROWS and LENGTH stand for the call's sizes


class Sizes(NamedTuple):
    rows: int
    length: int  # 1 if nothing is padded in length

    def fill(self, pattern: Pattern) -> tuple[int, ...]:
        return tuple(getattr(self, size) if isinstance(size, str) else size for size in pattern)


def describe(values: Iterable[Any], key: list[Any], tensors: list[Tensor], strangers: list[Any]) -> None:
    """Add to `key` all that a graph assumes of the values. Strangers are those that no graph can stand for."""
    for value in values:
        if ((kind := type(value)) is Tensor or kind is Parameter) and not value.is_nested:
            key += value.shape, value.dtype, value.device, value.layout
            tensors.append(value)
        elif kind is tuple or kind is list:
            key += kind, len(value)
            describe(value, key, tensors, strangers)
        elif kind is dict:
            key += kind, tuple(value)
            describe(value.values(), key, tensors, strangers)
        elif isinstance(value, CONSTANTS):
            key += kind, repr(value)  # 0.0 is not -0.0, and NaN is NaN
        else:
            leaves, structure = tree_flatten(value)
            key += kind, repr(structure)
            if structure.is_leaf():
                strangers.append(value)
            else:
                describe(leaves, key, tensors, strangers)


def measure(tensors: Sequence[Tensor], lengths: bool) -> Sizes:
    """The first tensor that has an axis decides its size."""
    rows = next((tensor.shape[0] for tensor in tensors if tensor.dim()), 1)
    return Sizes(rows, next((tensor.shape[1] for tensor in tensors if lengths and tensor.dim() > 1), 1))


def corner(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor[tuple(map(slice, shape))]


class Template:
    """A call's arguments with patterns in place of its tensors."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], sizes: Sizes, lengths: bool) -> None:
        leaves, self.structure = tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self.leaves = [... if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        axes = [(ROWS, sizes.rows), (LENGTH, sizes.length)][: 1 + lengths]
        self.patterns: list[Pattern] = []
        for tensor in tensors:
            leading = [name if size == full else size for size, (name, full) in zip(tensor.shape, axes, strict=False)]
            self.patterns.append((*leading, *tensor.shape[len(leading) :]))
        self.options = [{"dtype": t.dtype, "device": t.device, "memory_format": _format(t)} for t in tensors]
        self.device = tensors[0].device
        self.axes = [size for pattern in self.patterns for size in pattern if isinstance(size, str)]

    def fits(self, tensors: Sequence[Tensor], sizes: Sizes) -> bool:
        return all(t.shape == sizes.fill(pattern) for t, pattern in zip(tensors, self.patterns, strict=True))

    def padded(self, sizes: Sizes, tensors: Sequence[Tensor] = ()) -> list[Tensor]:
        """New tensors of these sizes, which are zero but for any that are given."""
        pairs = zip(self.patterns, self.options, strict=True)
        made = [torch.empty(sizes.fill(pattern), **options).zero_() for pattern, options in pairs]  # type: ignore[call-overload]
        for whole, tensor in zip(made, tensors, strict=False):
            corner(whole, tensor.shape).copy_(tensor)
        return made

    def arguments(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        return tree_unflatten([next(remaining) if leaf is ... else leaf for leaf in self.leaves], self.structure)


def _format(tensor: Tensor) -> torch.memory_format:
    formats = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
    return next((form for form in formats if tensor.is_contiguous(memory_format=form)), formats[0])
