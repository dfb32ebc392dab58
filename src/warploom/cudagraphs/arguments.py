"""A call's arguments and results: what tells calls apart, and which axes of their tensors are padded."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from enum import Enum
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from warploom.torch_private.pytree import tree_flatten, tree_unflatten

BATCH, LENGTH = "batch", "length"
CONSTANTS = (type(None), Number, str, bytes, Enum, torch.dtype, torch.device, torch.Size)
Pattern = tuple[int | str, ...]  # a shape in which BATCH and LENGTH stand for the call's sizes


class Sizes(NamedTuple):
    batch: int
    length: int  # 1 if nothing is padded in length

    def fill(self, pattern: Pattern) -> tuple[int, ...]:
        return tuple(getattr(self, size) if isinstance(size, str) else size for size in pattern)


class Buckets(NamedTuple):
    """The sizes up to which calls are padded, in rising order."""

    batches: list[int]
    lengths: list[int]

    def holding(self, sizes: Sizes) -> Sizes | None:
        """None above the limits."""
        if sizes.batch > self.batches[-1] or sizes.length > self.lengths[-1]:
            return None
        return Sizes(*(tops[bisect_left(tops, size)] for tops, size in zip(self, sizes, strict=True)))

    def least(self, bucket: Sizes) -> Sizes:
        """The smallest sizes that a bucket holds."""
        return Sizes(*([0, *tops][tops.index(top)] + 1 for tops, top in zip(self, bucket, strict=True)))


class Given(NamedTuple):
    """A call's arguments, taken apart."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    key: tuple[Any, ...]
    tensors: list[Tensor]
    opaque: list[Any]
    sizes: Sizes
    buckets: Buckets

    @property
    def shapeless_key(self) -> tuple[Any, ...]:
        return tuple(item for item in self.key if not isinstance(item, torch.Size))


def describe(values: Iterable[Any], key: list[Any], tensors: list[Tensor], opaque: list[Any]) -> None:
    """Add to `key` all that a graph assumes of the values. opaque: those that no graph can stand for."""
    for value in values:
        if ((cls := type(value)) is Tensor or cls is Parameter) and not value.is_nested:
            key += value.shape, value.dtype, value.device, value.layout
            tensors.append(value)
        elif cls is tuple or cls is list:
            key += cls, len(value)
            describe(value, key, tensors, opaque)
        elif cls is dict:
            key += cls, tuple(value)
            describe(value.values(), key, tensors, opaque)
        elif isinstance(value, CONSTANTS):
            key += cls, repr(value)  # 0.0 is not -0.0, and NaN is NaN
        else:
            leaves, structure = tree_flatten(value)
            key += cls, repr(structure)
            if structure.is_leaf():
                opaque.append(value)
            else:
                describe(leaves, key, tensors, opaque)


def measure(tensors: Sequence[Tensor], lengths: bool) -> Sizes:
    """The first tensor that has an axis decides its size."""
    batch = next((tensor.shape[0] for tensor in tensors if tensor.dim()), 1)
    return Sizes(batch, next((tensor.shape[1] for tensor in tensors if lengths and tensor.dim() > 1), 1))


def corner(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor[tuple(map(slice, shape))]


class Template:
    """A call's arguments with patterns in place of its tensors."""

    def __init__(self, given: Given, lengths: bool) -> None:
        leaves, self.structure = tree_flatten((given.args, given.kwargs))
        tensors, sizes = [leaf for leaf in leaves if isinstance(leaf, Tensor)], given.sizes
        self.leaves = [... if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        axes = [(BATCH, sizes.batch), (LENGTH, sizes.length)][: 1 + lengths]
        self.patterns: list[Pattern] = []
        for tensor in tensors:
            leading = [name if size == full else size for size, (name, full) in zip(tensor.shape, axes, strict=False)]
            self.patterns.append((*leading, *tensor.shape[len(leading) :]))
        self.options = [{"dtype": t.dtype, "device": t.device, "memory_format": _format(t)} for t in tensors]
        self.device = tensors[0].device
        self.axes = [size for pattern in self.patterns for size in pattern if isinstance(size, str)]

    def fits(self, given: Given) -> bool:
        return [tensor.shape for tensor in given.tensors] == [*map(given.sizes.fill, self.patterns)]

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
    return next((each for each in formats if tensor.is_contiguous(memory_format=each)), formats[0])


class Results:
    """What one run of the function returned."""

    def __init__(self, returned: Any) -> None:
        self.leaves, self.structure = tree_flatten(returned)
        for leaf in self.leaves:
            if not isinstance(leaf, (Tensor, *CONSTANTS)):
                raise TypeError(
                    f"the function returns a {type(leaf).__name__}, which graphed cannot copy: return tensors and "
                    "plain values in tuples, lists or dicts (a Transformers model needs use_cache=False)"
                )
        self.tensors: list[Tensor] = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        self.shapes: list[Pattern] = [tuple(tensor.shape) for tensor in self.tensors]
        self.outline = self.structure, [leaf.dim() if isinstance(leaf, Tensor) else repr(leaf) for leaf in self.leaves]
