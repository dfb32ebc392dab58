"""One call of `wl.linear` with its arguments in a regular form, and the checks on them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from warploom.formats.api import unwrap
from warploom.formats.packed import DENSE, PackedWeight, Weight, check_weight, format_of, part_names
from warploom.gemm.program import Program
from warploom.ops.aliasing import check_distinct_elements, overlap, same_elements
from warploom.ops.norm.api import Norm, check_norm
from warploom.runtime import checks
from warploom.runtime.arguments import C_TYPES
from warploom.runtime.checks import FLOATS, check_broadcasts, check_extent, check_shape, check_tensor

MAX_BLOCKS = 8
MAX_OPERANDS = 8
# Positions in Call.tensors(), which are also the plan's address slots. The weights' values follow,
# then the biases, the operands, and the other parts of packed weights.
X, OUT, SCALE, RESIDUAL, NORM_WEIGHT, NORM_BIAS, FIRST_WEIGHT = range(7)


class Call(NamedTuple):
    x: torch.Tensor
    weights: tuple[Weight, ...]  # row blocks of one format
    biases: tuple[torch.Tensor | None, ...]  # none, one for all the blocks, or one a block
    norm: Norm | None
    activation: str | None
    gated: bool
    scale: torch.Tensor | None
    factor: float | None  # scale, when it is a number
    residual: torch.Tensor | None
    program: Program | None
    operands: tuple[torch.Tensor, ...]
    out: torch.Tensor | None
    out_dtype: torch.dtype | None
    constant_weight: bool
    given: Sequence[Any] = ()  # the caller's own `operands`, numbers included, by which errors name them
    fast_accumulation: bool = False

    def tensors(self) -> tuple[Any, ...]:
        norm, values, others = self.norm, self.weights, ()  # type: Any, Any, Any
        weight, bias = (None, None) if norm is None else (norm.weight, norm.bias)
        if values and type(values[0]) is PackedWeight:
            values = []
            for block in self.weights:
                values.append(block.parts[0])  # type: ignore[union-attr]
                others += block.parts[1:]  # type: ignore[union-attr]
        return (self.x, self.out, self.scale, self.residual, weight, bias, *values, *self.biases, *self.operands,
                *others)  # fmt: skip

    def names(self) -> list[str]:
        """What the caller calls each of `tensors()`."""
        fixed = ["x", "out", "scale", "residual", "norm's weight", "norm's bias"]
        weights = _numbered("weight", self.weights)
        others = [other for pair in zip(weights, self.weights, strict=True) for other in part_names(*pair)[1:]]
        return [*fixed, *weights, *_numbered("bias", self.biases), *self.operand_names(), *others]

    def operand_names(self) -> list[str]:
        names = [f"operands[{index}]" for index, item in enumerate(self.given) if isinstance(item, torch.Tensor)]
        return names + ["a tensor that epilogue closes over"] * (len(self.operands) - len(names))

    def numbers(self) -> tuple[Any, ...]:
        """The program's, then the scale or None, then the norm's eps and offset."""
        own = () if self.program is None else self.program.numbers
        if self.norm is None:
            return *own, self.factor
        return *own, self.factor, self.norm.eps, self.norm.offset

    @property
    def heights(self) -> list[int]:
        """N of each block."""
        return [weight.shape[0] for weight in self.weights]

    @property
    def weight_rows(self) -> int:
        return sum(self.heights)

    @property
    def result_shape(self) -> tuple[int, ...]:
        return *self.x.shape[:-1], self.weight_rows // (2 if self.gated else 1)

    @property
    def result_dtype(self) -> torch.dtype:
        return self.out_dtype or (self.x if self.out is None else self.out).dtype


def _numbered(name: str, items: tuple[Any, ...]) -> list[str]:
    return [name] if len(items) == 1 else [f"{name}[{index}]" for index in range(len(items))]


def _describe(block: Any) -> str:
    if format := format_of(unwrap(block)):
        return format.name
    return DENSE if isinstance(block, torch.Tensor) else f"a {type(block).__name__}"


def refuse_mixture(blocks: Sequence[Any]) -> None:
    raise TypeError(f"weight's blocks must all have one format, but are {', '.join(map(_describe, blocks))}")


def _check_weights(call: Call) -> None:
    x = call.x
    if not 1 <= len(call.weights) <= MAX_BLOCKS:
        raise ValueError(f"weight has {len(call.weights)} blocks, but must have 1 to {MAX_BLOCKS}")
    for name, weight in zip(_numbered("weight", call.weights), call.weights, strict=True):
        if format_of(call.weights[0]) is None and format_of(unwrap(weight)) is not None:
            refuse_mixture(call.weights)
        if isinstance(weight, torch.Tensor) and weight.layout is torch.sparse_bsr:
            raise TypeError(f"{name} must be a dense tensor, not {weight.layout}; pack it once with wl.sparsify")
        check_weight(name, weight, x)
        shape = weight.shape
        if len(shape) != 2 or shape[1] != x.shape[-1]:
            transposed = len(shape) > 0 and shape[0] == x.shape[-1] and isinstance(weight, torch.Tensor)
            hint = "; pass a weight that is stored [K, N] as weight.T" if transposed else ""
            raise ValueError(f"{name} has shape {list(shape)}, but must be [N, {x.shape[-1]}] to match x{hint}")
    if call.gated and call.weight_rows % 2:
        raise ValueError(f"gated=True needs an even number of weight rows, not {call.weight_rows}")


def _check_biases(call: Call) -> None:
    if len(call.biases) not in (0, 1, len(call.weights)):
        raise ValueError(f"bias has {len(call.biases)} blocks, but weight has {len(call.weights)}")
    widths = [call.weight_rows] if len(call.biases) == 1 else call.heights
    dtypes: tuple[torch.dtype, ...] = (call.x.dtype, torch.float32)
    for name, bias, width in zip(_numbered("bias", call.biases), call.biases, widths, strict=False):
        if bias is not None:
            check_tensor(name, bias, dtypes, call.x.device)
            check_shape(name, bias, (width,), "one value for each row of the weight")
            dtypes = (bias.dtype,)


def _check_result(call: Call) -> None:
    allowed = FLOATS if call.x.dtype is torch.float64 else FLOATS[:-1]
    if call.out_dtype is not None and call.out_dtype not in allowed:
        raise TypeError(f"out_dtype is {call.out_dtype!r}, but must be {' or '.join(map(str, allowed))}")
    if call.out is not None:
        check_tensor("out", call.out, allowed if call.out_dtype is None else (call.out_dtype,), call.x.device)
        check_shape("out", call.out, call.result_shape, "the result's")


def check_call(call: Call) -> None:
    """Everything that follows from shapes, dtypes and devices. torch.compile traces through this."""
    x, norm = call.x, call.norm
    check_norm(x, None if norm is None else norm.weight, None if norm is None else norm.bias)
    checks.check_flag("gated", call.gated)
    checks.check_flag("constant_weight", call.constant_weight)
    _check_weights(call)
    _check_biases(call)
    checks.check_activation(call.activation)
    shape = call.result_shape
    if call.factor is not None:
        checks.check_number("scale", call.factor)
    if call.scale is not None:
        check_tensor("scale", call.scale, FLOATS, x.device)
        if call.scale.dim() > 1 or call.scale.numel() != 1:
            check_shape("scale", call.scale, shape[-1:], "one value for each column of the result")
    if call.residual is not None:
        check_tensor("residual", call.residual, FLOATS, x.device)
        check_broadcasts("residual", call.residual, shape)
    if len(call.operands) > MAX_OPERANDS:
        raise ValueError(f"epilogue reads {len(call.operands)} operands, above the limit of {MAX_OPERANDS}")
    for name, operand in zip(call.operand_names(), call.operands, strict=True):
        check_tensor(name, operand, tuple(C_TYPES), x.device)
        check_broadcasts(name, operand, shape)
    _check_result(call)


def check_limits(call: Call) -> None:
    """What can be asked only of real tensors."""
    checks.check_matrix_extents("x", call.x)
    check_extent("weight", call.weight_rows, "rows")
    if call.out is not None:
        check_distinct_elements("out", call.out)


def check_aliasing(call: Call, out: torch.Tensor) -> None:
    """Depends on addresses, so it runs on every call that has an `out`."""
    for slot, tensor in enumerate(call.tensors()):
        if tensor is None or slot == OUT or (slot == RESIDUAL and same_elements(out, tensor)):
            continue
        if overlap(out, tensor):
            raise ValueError(f"out overlaps {call.names()[slot]}; it may share memory only by being exactly residual")
