"""Reads the user's batches, once, and splits them into pieces small enough to differentiate."""

import inspect
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from warploom.calibration.arguments import ANY, PLAIN, SEVERAL, Arguments, Leaves, Signature

MOST_IMAGES = 512
_PIECE_VALUES = 1 << 21  # of input: 13 images of 224 x 224, for which ResNet-50 needs about 3 GiB
_LABELS = ("label", "labels", "target", "targets")


class Batch(NamedTuple):
    number: int
    arguments: Arguments
    leaves: Leaves
    images: str  # the path of the tensor with the most axes
    size: int


class Piece(NamedTuple):
    tensors: list[Tensor]
    images: int


def read_batches(model: nn.Module, signature: Signature, batches: Any) -> list[Batch]:
    """Copies, since a loader may reuse its memory. Reading stops at MOST_IMAGES."""
    if isinstance(batches, Tensor | Mapping):
        batches = [batches]
    if isinstance(batches, str | bytes) or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise TypeError(f"batches must be an iterable of tensors, tuples or dicts, not a {type(batches).__name__}")
    found, total = [], 0
    for index, given in enumerate(batches):
        batch = _copy(index, _without_labels(model, signature, index, given), signature)
        if batch.size:
            found.append(batch)
        if (total := total + batch.size) >= MOST_IMAGES:
            break
    if not found:
        raise ValueError("batches holds no images; if it is an iterator, it may have been used up")
    return found


def _without_labels(model: nn.Module, signature: Signature, index: int, given: Any) -> Arguments:
    parameters = inspect.signature(model.forward).parameters

    def required(name: str) -> bool:
        return name in parameters and parameters[name].default is inspect.Parameter.empty

    if isinstance(given, Tensor):
        return Arguments((given,), {})
    if isinstance(given, Mapping):
        return Arguments((), {name: value for name, value in given.items() if name not in _LABELS or required(name)})
    if not isinstance(given, list | tuple):
        raise TypeError(f"batch {index} is a {type(given).__name__}, but must be a tensor, a tuple or a dict")
    if len(given) > 1 and not required(name := signature.name(len(given) - 1)):
        last = given[-1]
        classes = isinstance(last, Tensor) and last.dim() <= 1 and not last.is_floating_point()
        placed = name in parameters or any(each.kind is each.VAR_POSITIONAL for each in parameters.values())
        if classes or name in _LABELS or not placed:
            given = given[:-1]
    return Arguments(tuple(given), {})


def _copy(index: int, given: Arguments, signature: Signature) -> Batch:
    def copied(path: str, value: Any) -> Any:
        if isinstance(value, (*PLAIN, torch.dtype, torch.device)):
            return value
        if not isinstance(value, Tensor):
            raise TypeError(f"batch {index}: {path} is a {type(value).__name__}, but must be a tensor or plain value")
        if not value.isfinite().all():
            raise ValueError(f"batch {index}: {path} holds NaN or infinity")
        return value.detach().clone()

    arguments = signature.map(given, copied)
    leaves = signature.leaves(arguments)
    axes = {path: value.dim() for path, value in leaves.items() if isinstance(value, Tensor) and value.dim()}
    if not axes:
        raise ValueError(f"batch {index} has no tensor of images")
    images = max(axes, key=axes.__getitem__)
    return Batch(index, arguments, leaves, images, len(leaves[images]))


def split_batches(batches: list[Batch], signature: Signature) -> list[Piece]:
    """At least two pieces, unless there is only one image or the model takes only one size of batch."""
    pieces, left = [], min(MOST_IMAGES, sum(batch.size for batch in batches))
    half = math.ceil(left / 2)
    for batch in batches:
        try:
            tensors = signature.tensors(batch.leaves)
        except (TypeError, ValueError) as error:
            raise type(error)(f"batch {batch.number}: {error}") from None
        if isinstance(signature.sizes[batch.images][0], int):
            pieces.append(Piece(tensors, batch.size))
            continue
        free = [sizes[:1] in ([ANY], [SEVERAL]) for sizes in signature.sizes.values()]
        step = min(half, max(1, _PIECE_VALUES // max(1, batch.leaves[batch.images][0].numel())))
        for start in range(0, used := min(batch.size, left), step):
            end = min(start + step, used)
            part = [t[start:end] if ok and len(t) == batch.size else t for t, ok in zip(tensors, free, strict=True)]
            pieces.append(Piece(part, end - start))
        left -= used
    return pieces
