"""A call's arguments and results: what tells calls apart, and which axes of their tensors are padded."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from enum import Enum
from itertools import product, starmap
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from warploom.runtime.target import current_group, group_streams
from warploom.torch_private.pytree import tree_flatten, tree_unflatten

BATCH, LENGTH = "batch", "length"
CONSTANTS = (type(None), Number, str, bytes, Enum, torch.dtype, torch.device, torch.Size)
Pattern = tuple[int | str, ...]  # a shape in which BATCH and LENGTH stand for the call's sizes


class Sizes(NamedTuple):
    batch: int = 1
    length: int = 1  # also where nothing is padded in length

    def fill(self, pattern: Pattern) -> tuple[int, ...]:
        return tuple(getattr(self, size) if isinstance(size, str) else size for size in pattern)


def identify(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], list[Tensor], list[Any]]:
    """A key of all that a graph assumes of a call, its tensors, and the values that no graph can stand for."""
    key: list[Any] = [torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda")]
    tensors: list[Tensor] = []
    opaque: list[Any] = []
    _describe((args, kwargs) if kwargs else args, key, tensors, opaque)
    if kwargs:
        key.append(...)
    if group_streams and tensors:
        key.append(current_group(tensors[0].get_device()))
    return tuple(key), tensors, opaque


def _describe(values: Iterable[Any], key: list[Any], tensors: list[Tensor], opaque: list[Any]) -> None:
    for value in values:
        if ((cls := type(value)) is Tensor or cls is Parameter) and not value.is_nested:
            key += value.shape, value.dtype, value.device, value.layout
            tensors.append(value)
        elif cls is tuple or cls is list:
            key += cls, len(value)
            _describe(value, key, tensors, opaque)
        elif cls is dict:
            key += cls, tuple(value)
            _describe(value.values(), key, tensors, opaque)
        elif isinstance(value, CONSTANTS):
            key += cls, repr(value)  # 0.0 is not -0.0, and NaN is NaN
        else:
            leaves, structure = tree_flatten(value)
            key += cls, repr(structure)
            if structure.is_leaf():
                opaque.append(value)
            else:
                _describe(leaves, key, tensors, opaque)


class Given:
    """A call's arguments, taken apart. batches, lengths: the sizes up to which calls are padded, in rising order."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], batches: list[int], lengths: list[int]) -> None:
        self.arguments = args, kwargs
        self.key, self.tensors, self.opaque = identify(args, kwargs)
        self.shapeless_key = [item for item in self.key if not isinstance(item, torch.Size)]
        self.axes: dict[str, int] = {}  # those that are padded. The first tensor that has one decides its size.
        for tensor in reversed(self.tensors):
            self.axes.update(zip((BATCH, LENGTH) if lengths else (BATCH,), tensor.shape, strict=False))
        self.sizes = Sizes(**self.axes)
        self._tops = batches if BATCH in self.axes else [1], lengths if LENGTH in self.axes else [1]

    def bucket(self) -> Sizes | None:
        """The one that holds the call, or None above the limits."""
        axes = list(zip(self._tops, self.sizes, strict=True))
        if any(size > tops[-1] for tops, size in axes):
            return None
        return Sizes(*(tops[bisect_left(tops, size)] for tops, size in axes))

    def buckets(self) -> Iterable[Sizes]:
        """All, from the largest down."""
        return starmap(Sizes, product(*map(reversed, self._tops)))

    def least(self, bucket: Sizes) -> Sizes:
        """The smallest sizes that a bucket holds."""
        return Sizes(*([0, *tops][tops.index(top)] + 1 for tops, top in zip(self._tops, bucket, strict=True)))


def corner(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor[tuple(map(slice, shape))]


class Template:
    """A call's arguments with patterns in place of its tensors."""

    def __init__(self, given: Given) -> None:
        leaves, self.structure = tree_flatten(given.arguments)
        self.leaves = [... if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.shapeless_key, tensors, axes = given.shapeless_key, given.tensors, given.axes.items()
        self.patterns: list[Pattern] = []
        for tensor in tensors:
            leading = [name if size == full else size for size, (name, full) in zip(tensor.shape, axes, strict=False)]
            self.patterns.append((*leading, *tensor.shape[len(leading) :]))
        self.options = [{"dtype": t.dtype, "device": t.device, "memory_format": _format(t)} for t in tensors]
        self.device = tensors[0].device
        self.axes = [size for pattern in self.patterns for size in pattern if isinstance(size, str)]

    def fits(self, given: Given) -> bool:
        shapes = [tensor.shape for tensor in given.tensors]
        return given.shapeless_key == self.shapeless_key and shapes == [*map(given.sizes.fill, self.patterns)]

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
