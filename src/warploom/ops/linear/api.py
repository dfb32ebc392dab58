"""`wl.linear`: a GEMM with the norm before it and the element-wise work after it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Annotated, Any, Self, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from warploom.formats.api import Handle, unwrap
from warploom.formats.four_bit import FourBit
from warploom.formats.packed import DENSE, PackedWeight, Weight, check_weight, format_of, parts_of
from warploom.gemm.program import Program, loads
from warploom.gemm.tracer import trace_function
from warploom.ops.aliasing import overlap, same_elements
from warploom.ops.call import Call
from warploom.ops.dispatch import dispatch, forget_plans
from warploom.ops.fields import Eager, Kind, Mutable, Runtime, numbered
from warploom.ops.linear.plan import every_kernel, plan_linear
from warploom.ops.linear.reference import reference
from warploom.ops.norm.api import Norm, check_input
from warploom.ops.op import op
from warploom.runtime import checks
from warploom.runtime.arguments import C_TYPES
from warploom.runtime.checks import FLOATS, check_broadcasts, check_shape, check_tensor
from warploom.runtime.launch import PLAIN_TYPES, Runner
from warploom.runtime.precision import exact_dtype
from warploom.runtime.settings import settings

MAX_BLOCKS = 8
MAX_OPERANDS = 8
_SEQUENCES = (tuple, list)
_EPILOGUE = Kind(
    "str",
    key=lambda program: (program.steps, len(program.numbers)),
    numbers=lambda call: () if call.program is None else call.program.numbers,
    dump=Program.dumps,
    load=loads,
)

settings.on_retune.append(forget_plans)  # after the tuning table is forgotten, since its module is imported above


def linear(
    x: Tensor,
    weight: Weight | Handle | Sequence[Weight | Handle],
    bias: Tensor | Sequence[Tensor | None] | None = None,
    *,
    norm: Norm | None = None,
    activation: str | None = None,
    gated: bool = False,
    scale: float | Tensor | None = None,
    residual: Tensor | None = None,
    epilogue: Callable[..., Tensor] | None = None,
    operands: Sequence[Tensor | float] = (),
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    constant_weight: bool = False,
    fast_accumulation: bool = False,
) -> Tensor:
    """A linear layer and what surrounds it. `norm(x)` rounds to x's dtype; all after it is fp32:

        h = norm(x) @ weight.T + bias
        h = act(h[..., :N//2]) * h[..., N//2:] if gated else act(h)
        h = h * scale + residual
        h = epilogue(h, *operands)

    x: [..., K], with any strides.
    weight: [N, K], dense or from wl.quantize or wl.sparsify, or a tuple of such row blocks of one format (q, k, v
        or gate, up), for which bias may be a tuple too.
    bias: [N], of x's dtype or fp32.
    norm: from `wl.Norm.rms` or `wl.Norm.layer`.
    activation: "relu", "gelu", "gelu_tanh" or "silu".
    gated: the weight's first half is the gate, and the result has N / 2 columns.
    scale: a number, or one value for each column of the result.
    residual: floats that broadcast against h.
    epilogue, operands: an element-wise PyTorch function, and numbers or up to 8 tensors that broadcast against h.
    out: where to write. It may be exactly `residual`, and must overlap no other input.
    out_dtype: fp16, bf16 or fp32. By default it is out's, or else x's.
    constant_weight: a promise that no kernel still in flight writes the weight, so that it may load early.
    fast_accumulation: leave the partial sums of an "fp8" weight with row scales in the tensor cores' shorter format.
    """
    weights: Any = (weight,) if type(weight) in PLAIN_TYPES else _unwrapped(weight)
    biases: Any = () if bias is None else (bias,) if type(bias) in PLAIN_TYPES else _blocks(bias)
    factor: Any = None
    if scale is not None and not isinstance(scale, Tensor):
        factor, scale = scale, None
    if norm is not None and not isinstance(norm, Norm):
        raise TypeError(f"norm must come from wl.Norm.rms or wl.Norm.layer, not be a {type(norm).__name__}")
    call = LinearCall(x, out, None, factor, scale, residual, norm, weights, biases, (), activation, gated, out_dtype,
                      constant_weight, fast_accumulation)  # fmt: skip
    if epilogue is not None or type(operands) is not tuple or operands:
        _check_epilogue(epilogue, operands)
    if epilogue is not None:
        call.given = operands
        if is_dynamo_compiling():
            return _inline_epilogue(call, epilogue, operands)
        call.program, call.operands = trace_function(epilogue, operands)
    return dispatch(call)


def _blocks(given: Any) -> tuple[Any, ...]:
    return tuple(given) if isinstance(given, _SEQUENCES) else (given,)


def _unwrapped(weight: Any) -> tuple[Any, ...]:
    if not (blocks := _blocks(weight)) or type(blocks[0]) in PLAIN_TYPES:
        return blocks
    weights: tuple[Any, ...] = (first := unwrap(blocks[0]),)
    for block in blocks[1:]:
        weights += (block := unwrap(block),)
        if type(first) is PackedWeight and (type(block) is not PackedWeight or block.format.name != first.format.name):
            _refuse_mixture(blocks)
    return weights


def _describe(block: Any) -> str:
    if format := format_of(unwrap(block)):
        return format.name
    return DENSE if isinstance(block, Tensor) else f"a {type(block).__name__}"


def _refuse_mixture(blocks: Sequence[Any]) -> None:
    raise TypeError(f"weight's blocks must all have one format, but are {', '.join(map(_describe, blocks))}")


def _check_epilogue(epilogue: Any, operands: Any) -> None:
    if not isinstance(operands, _SEQUENCES):
        raise TypeError(f"operands must be a tuple, not a {type(operands).__name__}")
    if epilogue is None and operands:
        raise ValueError("operands were given without an epilogue to read them")
    if epilogue is not None and not callable(epilogue):
        raise TypeError(f"epilogue must be a function, not a {type(epilogue).__name__}")
    for index, operand in enumerate(operands):
        if isinstance(operand, Tensor) or not isinstance(operand, Real):
            check_tensor(f"operands[{index}]", operand, tuple(C_TYPES))


def _inline_epilogue(call: "LinearCall", epilogue: Callable[..., Tensor], operands: Sequence[Any]) -> Tensor:
    """The function is left to the compiler's tracer, and warploom's backend fuses it again."""
    call.operands = tuple(item for item in operands if isinstance(item, Tensor))
    call.check()
    (shape, dtype), exact = call.result(), exact_dtype(call.x.dtype)
    call.operands, call.out_dtype = (), exact
    h = call.node()
    upcast = [item.to(exact) if isinstance(item, Tensor) and item.dtype != torch.bool else item for item in operands]
    result = epilogue(h, *upcast)
    result = result if isinstance(result, Tensor) else torch.full_like(h, result)
    # A copy, because the function may return one of its operands.
    h = result.expand(shape).to(dtype, memory_format=torch.contiguous_format, copy=True)
    return h if call.out is None else call.out.copy_(h)


@op("linear")
class LinearCall(Call):
    x: Tensor
    out: Eager[Mutable[Tensor | None]] = None  # a graph copies the result there
    program: Annotated[Program | None, _EPILOGUE] = None  # its numbers, and then factor, must be the call's first
    factor: Runtime[float | None] = None  # scale, when it is a number
    scale: Tensor | None = None
    residual: Tensor | None = None
    norm: Norm | None = None
    weights: Annotated[tuple[Weight, ...], "weight"] = ()  # row blocks
    biases: Annotated[tuple[Tensor | None, ...], "bias"] = ()  # none, one for all the blocks, or one a block
    operands: tuple[Tensor, ...] = ()  # the program's
    activation: str | None = None
    gated: bool = False
    out_dtype: torch.dtype | None = None
    constant_weight: bool = False
    fast_accumulation: bool = False

    # No field: the caller's own `operands`, numbers included, by which errors name them.
    given = cast(Sequence[Any], ())

    reference = reference
    plan = plan_linear
    every_kernel = every_kernel

    @property
    def heights(self) -> list[int]:
        """N of each block."""
        return [weight.shape[0] for weight in self.weights]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.x.shape[:-1], sum(self.heights) // (2 if self.gated else 1)

    def _operand_names(self) -> list[str]:
        names = [f"operands[{i}]" for i, item in enumerate(self.given) if isinstance(item, Tensor)]
        return names + ["a tensor that epilogue closes over"] * (len(self.operands) - len(names))

    def check(self) -> None:
        x = self.x
        check_input(x, self.norm)
        checks.check_flag("gated", self.gated)
        checks.check_flag("constant_weight", self.constant_weight)
        checks.check_flag("fast_accumulation", self.fast_accumulation)
        self._check_weights()
        self._check_biases()
        checks.choice("activation", self.activation, (None, *checks.ACTIVATIONS))
        shape = self.shape
        if self.factor is not None:
            checks.check_number("scale", self.factor)
        if self.scale is not None:
            check_tensor("scale", self.scale, FLOATS, x.device)
            if self.scale.dim() > 1 or self.scale.numel() != 1:
                check_shape("scale", self.scale, shape[-1:], "one value for each column of the result")
        if self.residual is not None:
            check_tensor("residual", self.residual, FLOATS, x.device)
            check_broadcasts("residual", self.residual, shape)
        if len(self.operands) > MAX_OPERANDS:
            raise ValueError(f"epilogue reads {len(self.operands)} operands, above the limit of {MAX_OPERANDS}")
        for name, operand in zip(self._operand_names(), self.operands, strict=True):
            check_tensor(name, operand, tuple(C_TYPES), x.device)
            check_broadcasts(name, operand, shape)
        self._check_result()

    def _check_weights(self) -> None:
        x = self.x
        if not 1 <= len(self.weights) <= MAX_BLOCKS:
            raise ValueError(f"weight has {len(self.weights)} blocks, but must have 1 to {MAX_BLOCKS}")
        for name, weight in zip(numbered("weight", self.weights), self.weights, strict=True):
            if format_of(self.weights[0]) is None and format_of(unwrap(weight)) is not None:
                _refuse_mixture(self.weights)
            if isinstance(weight, Tensor) and weight.layout is torch.sparse_bsr:
                raise TypeError(f"{name} must be a dense tensor, not {weight.layout}; pack it once with wl.sparsify")
            check_weight(name, weight, x)
            if isinstance(format_of(weight), FourBit):  # one kernel reads those of all the blocks
                check_tensor(f"{name}'s scales", parts_of(weight)[1], (parts_of(self.weights[0])[1].dtype,))
            shape = weight.shape
            if len(shape) != 2 or shape[1] != x.shape[-1]:
                transposed = len(shape) > 0 and shape[0] == x.shape[-1] and isinstance(weight, Tensor)
                hint = "; pass a weight that is stored [K, N] as weight.T" if transposed else ""
                raise ValueError(f"{name} has shape {list(shape)}, but must be [N, {x.shape[-1]}] to match x{hint}")
        if self.gated and sum(self.heights) % 2:
            raise ValueError(f"gated=True needs an even number of weight rows, not {sum(self.heights)}")

    def _check_biases(self) -> None:
        if len(self.biases) not in (0, 1, len(self.weights)):
            raise ValueError(f"bias has {len(self.biases)} blocks, but weight has {len(self.weights)}")
        widths = [sum(self.heights)] if len(self.biases) == 1 else self.heights
        dtypes: tuple[torch.dtype, ...] = (self.x.dtype, torch.float32)
        for name, bias, width in zip(numbered("bias", self.biases), self.biases, widths, strict=False):
            if bias is not None:
                check_tensor(name, bias, dtypes, self.x.device)
                check_shape(name, bias, (width,), "one value for each row of the weight")
                dtypes = (bias.dtype,)

    def _check_result(self) -> None:
        allowed = FLOATS if self.x.dtype is torch.float64 else FLOATS[:-1]
        if self.out_dtype is not None and self.out_dtype not in allowed:
            raise TypeError(f"out_dtype is {self.out_dtype!r}, but must be {' or '.join(map(str, allowed))}")
        if self.out is not None:
            check_tensor("out", self.out, allowed if self.out_dtype is None else (self.out_dtype,), self.x.device)
            check_shape("out", self.out, self.shape, "the result's")

    def check_limits(self) -> None:
        checks.check_matrix_extents("x", self.x)
        checks.check_extent("weight", sum(self.heights), "rows")

    def check_overlap(self, written: int, other: int) -> None:
        (out, tensor), names = (self.tensors()[slot] for slot in (written, other)), self.names()
        name = [*names[: len(names) - len(self.operands)], *self._operand_names()][other]
        if overlap(out, tensor) and not (name == "residual" and same_elements(out, tensor)):
            raise ValueError(f"out overlaps {name}; it may share memory only by being exactly residual")

    def repacked(self) -> Self:
        if all(weight.addressable for weight in self.weights if isinstance(weight, PackedWeight)):
            return self
        return replace(self, weights=tuple(weight.to(self.x.device) for weight in self.weights))

    def result(self) -> tuple[tuple[int, ...], torch.dtype]:
        return self.shape, self.out_dtype or (self.x if self.out is None else self.out).dtype

    def empty(self) -> Tensor:
        return super().empty() if self.out is None else self.out

    def launch(self, runner: Runner, addresses: list[int]) -> Tensor:
        return runner.run(addresses, self.numbers() if runner.takes_numbers else (), self.out)

    def trace(self) -> Tensor:
        self.operands = tuple(_beside(self.x, operand) for operand in self.operands)
        self.check()
        self.out_dtype = self.result()[1]
        return self.node() if self.out is None else self.out.copy_(self.node())


def _beside(x: Tensor, operand: Tensor) -> Tensor:
    """PyTorch lets a scalar on the host meet a tensor on any device. While tracing, its value is not known."""
    return operand.to(x.device) if isinstance(x, Tensor) and operand.is_cpu and operand.dim() == 0 else operand
