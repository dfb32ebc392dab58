"""Checks on a collective's arguments. Each error names the argument, and comes before any launch."""

import math
from typing import Any

import torch
from torch.distributed import ReduceOp

from warploom.comm.call import DTYPES, OPS
from warploom.comm.kernels.plan import MAX_AXES, Strides
from warploom.ops.aliasing import overlap
from warploom.ops.norm.api import Norm
from warploom.runtime.checks import check_extent, check_shape, check_tensor, choice, whole
from warploom.runtime.launch import PLAIN_TYPES

REDUCE_OPS = dict(zip((ReduceOp.SUM, ReduceOp.AVG, ReduceOp.MAX, ReduceOp.MIN), OPS, strict=True))
ANY_DTYPE = frozenset(DTYPES)


def reduce_op(op: Any) -> str:
    if isinstance(op, str):
        return choice("op", op, OPS)
    kind: Any = getattr(op, "op", op)  # a ReduceOp may wrap its kind
    return choice("op", REDUCE_OPS.get(kind, kind) if isinstance(kind, ReduceOp.RedOpType) else op, OPS)


def operand(name: str, tensor: Any, dtypes: Any, device: torch.device | None = None, beside: str = "") -> None:
    check_tensor(name, tensor, dtypes, device, beside)
    if type(tensor) not in PLAIN_TYPES or tensor.is_neg() or tensor.is_conj() or tensor.is_quantized:
        raise TypeError(f"{name} must be a plain tensor, not a subclass, a quantised tensor or a lazily negated view")
    if not tensor.is_contiguous() and len(Strides.of(tensor).axes) > MAX_AXES:
        raise ValueError(f"{name} has more than {MAX_AXES} axes that cannot be merged: make it contiguous")


def apart(name: str, tensor: torch.Tensor, other_name: str, other: torch.Tensor) -> None:
    if overlap(tensor, other):
        raise ValueError(f"{name} shares memory with {other_name}")


def norm_width(norm: Any, tensor: torch.Tensor) -> int:
    if not isinstance(norm, Norm):
        raise TypeError(f"norm must be a wl.Norm, not {type(norm).__name__}")
    if not (columns := tensor.shape[-1:]):
        raise ValueError("tensor must have at least one dimension, for norm to work on")
    check_extent("tensor", columns[0], "columns")
    for name, parameter in (("norm's weight", norm.weight), ("norm's bias", norm.bias)):
        if parameter is not None:
            operand(name, parameter, (tensor.dtype, torch.float32), tensor.device, "tensor")
            check_shape(name, parameter, columns, "the tensor's last dimension")
            apart(name, parameter, "tensor", tensor)
    return max(1, columns[0])


def part_of(name: str, part: torch.Tensor, whole_name: str, tensor: torch.Tensor, rank: int, size: int) -> None:
    """`part` is one rank's shard of `tensor`: in size, and in place if they overlap at all."""
    if (count := tensor.numel()) != size * part.numel():
        raise ValueError(f"{whole_name} has {count} elements, but must have {size} times {name}'s {part.numel()}")
    in_place = part.is_contiguous() and tensor.is_contiguous()
    if not (in_place and part.data_ptr() == tensor.data_ptr() + rank * part.nbytes) and overlap(part, tensor):
        raise ValueError(f"{name} shares memory with {whole_name}, but is not exactly this rank's part of it")


def split_bytes(name: str, splits: Any, tensor_name: str, tensor: torch.Tensor, size: int) -> tuple[int, ...]:
    """Of each rank's part, from its number of rows."""
    if not tensor.dim():
        raise ValueError(f"{tensor_name} must have at least one dimension")
    rows = tensor.shape[0]
    if splits is not None and not isinstance(splits, list | tuple):
        raise TypeError(f"{name} must be a list of whole numbers, not {type(splits).__name__}")
    if not splits:
        if rows % size:
            raise ValueError(f"{tensor_name} has {rows} rows, which {size} ranks cannot share equally: give {name}")
        splits = [rows // size] * size
    if len(splits) != size:
        raise ValueError(f"{name} has {len(splits)} entries, but there are {size} ranks")
    counts = [whole(f"{name}[{at}]", count, 0, rows + 1) for at, count in enumerate(splits)]
    if sum(counts) != rows:
        raise ValueError(f"{name} adds up to {sum(counts)}, but {tensor_name} has {rows} rows")
    row_bytes = math.prod(tensor.shape[1:]) * tensor.element_size()
    return tuple(count * row_bytes for count in counts)
