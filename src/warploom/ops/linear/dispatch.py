"""`wl.linear`: from the caller's arguments to a kernel, a traced operator or the reference."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from warploom.formats.api import Handle, unwrap
from warploom.formats.packed import DENSE, PackedWeight, Weight, flatten, unflatten
from warploom.gemm.program import loads
from warploom.gemm.tracer import trace_function
from warploom.ops import fallback, gradients, library
from warploom.ops.linear.call import Call, check_aliasing, check_call, check_limits, refuse_mixture
from warploom.ops.linear.plan import every_kernel, plan_linear
from warploom.ops.linear.reference import reference
from warploom.ops.norm.api import Norm
from warploom.runtime.arguments import C_TYPES
from warploom.runtime.checks import check_flag, check_tensor
from warploom.runtime.launch import PLAIN_TYPES, Runner, RunnerCache, signature
from warploom.runtime.plan import dry_runs
from warploom.runtime.precision import exact_dtype
from warploom.runtime.settings import settings
from warploom.runtime.target import describe
from warploom.runtime.tracing import being_traced, intercepted

_remembered = RunnerCache()
_SEQUENCES = (tuple, list)


def _forget_plans() -> None:
    """In every thread, and at no cost to a warm call. The table is forgotten first: its module is imported above."""
    global _remembered
    _remembered = RunnerCache()


settings.on_retune.append(_forget_plans)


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
    activation: "relu", "gelu", "gelu_tanh" or "silu".
    scale: a number, or one value for each column of the result.
    epilogue: an element-wise PyTorch function. Its operands, like the residual, broadcast against h.
    out: where to write. It may be exactly `residual`, and must overlap no other input.
    constant_weight: a promise that no kernel still in flight writes the weight, so that it may load early.
    fast_accumulation: leave the partial sums of an "fp8" weight with row scales in the tensor cores' shorter format.
    """
    weights: Any = tuple(weight) if isinstance(weight, _SEQUENCES) else (weight,)
    biases: Any = () if bias is None else tuple(bias) if isinstance(bias, _SEQUENCES) else (bias,)
    factor: Any = None
    if scale is not None and not isinstance(scale, Tensor):
        factor, scale = scale, None
    if norm is not None and not isinstance(norm, Norm):
        raise TypeError(f"norm must come from wl.Norm.rms or wl.Norm.layer, not be a {type(norm).__name__}")
    if fast_accumulation is not False:
        check_flag("fast_accumulation", fast_accumulation)
    if weights and type(weights[0]) not in PLAIN_TYPES:
        weights = _unwrapped(weights)
    fields = (x, weights, biases, norm, activation, gated, scale, factor, residual, None, (), out, out_dtype,
              constant_weight, operands, fast_accumulation)  # fmt: skip
    if epilogue is not None or type(operands) is not tuple or operands:
        _check_epilogue(epilogue, operands)
    if is_dynamo_compiling():
        return _in_graph(Call(*fields), epilogue, operands)
    call = tuple.__new__(Call, fields)  # a named tuple's own constructor is a Python function, and takes twice as long
    if epilogue is not None:
        program, read = trace_function(epilogue, operands)
        call = call._replace(program=program, operands=read)
    tensors = call.tensors()
    if intercepted(tensors):
        return _traced(call)
    if torch.is_grad_enabled() and fallback.all_plain(tensors) and (wanting := gradients.wanting_gradients(tensors)):
        if out is not None:
            gradients.check_writable(out)
        with torch.no_grad():
            result = _run(call, tensors)
        return gradients.guard(result, wanting) if out is None else gradients.guard_in_place(out, wanting)
    return _run(call, tensors)


def _unwrapped(blocks: Sequence[Any]) -> tuple[Any, ...]:
    weights = (first := unwrap(blocks[0]),)
    for block in blocks[1:]:
        weights += (block := unwrap(block),)
        if type(first) is PackedWeight and (type(block) is not PackedWeight or block.format.name != first.format.name):
            refuse_mixture(blocks)
    return weights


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


def _run(call: Call, tensors: tuple[Tensor | None, ...]) -> Tensor:
    """A call that looks like an earlier one has passed the same checks, and goes straight to its launches."""
    (_, weights, biases, norm, activation, gated, _, factor, _, program, _, out, out_dtype, constant_weight, _,
     fast_accumulation) = call  # fmt: skip
    key: list[Any] = [len(weights), len(biases), norm and norm._centre, activation, gated, type(factor), out_dtype,
                      constant_weight, program and program.steps, program and len(program.numbers)]  # fmt: skip
    if packed := weights and type(weights[0]) is PackedWeight:
        for weight in weights:
            key += weight.format, weight.shape, fast_accumulation  # type: ignore[union-attr]
    addresses = signature(tensors, key)
    try:
        runner = _remembered.runners.get(tuple(key)) if addresses and "linear" not in settings.disable else None
    except TypeError:  # an unhashable option, which the checks name
        runner = None
    if runner is None:
        if not addresses and being_traced(tensors):
            return _traced(call)
        check_call(call)
        check_limits(call)
        if packed and addresses and not all(weight.addressable for weight in weights):  # type: ignore[union-attr]
            call = call._replace(weights=tuple(weight.to(call.x.device) for weight in weights))
            return _run(call, call.tensors())
    if out is not None and addresses and not out.is_meta:
        check_aliasing(call, out)
    if runner is None:
        if not fallback.has_kernel("linear", call.x, plain=bool(addresses)):
            _collect_kernels(call)
            return reference(call)
        remembered = _remembered  # if the table changes meanwhile, this plan is forgotten with the rest
        plan = plan_linear(call, describe(call.x.get_device()))
        runner = remembered.add(tuple(key), Runner(plan, call.x.device, call.result_shape, call.result_dtype))
    if out is not None:
        gradients.announce_writes(out)
    assert addresses
    return runner(addresses, call.numbers(), out)


def _traced(call: Call) -> Tensor:
    """The call as one graph node, with its epilogue already a program."""
    return _in_graph(call._replace(operands=tuple(_beside(call.x, item) for item in call.operands)), None, ())


def _beside(x: Tensor, operand: Tensor) -> Tensor:
    """PyTorch lets a scalar on the host meet a tensor on any device. While tracing, its value is not known."""
    return operand.to(x.device) if isinstance(x, Tensor) and operand.is_cpu and operand.dim() == 0 else operand


def _collect_kernels(call: Call) -> None:
    if dry_runs and call.x.dtype in fallback.KERNEL_DTYPES:
        device, every_size, kernels = dry_runs[-1]
        kernels.update(plan_linear(call, device).kernels)
        if every_size:
            kernels.update(every_kernel(call, device))


def _in_graph(call: Call, epilogue: Callable[..., Tensor] | None, operands: Sequence[Any]) -> Tensor:
    """The call as graph nodes. A function is left to the compiler's tracer, and warploom's backend fuses it again."""
    check_call(call._replace(operands=call.operands or tuple(item for item in operands if isinstance(item, Tensor))))
    exact, norm, (parts, format, sizes) = exact_dtype(call.x.dtype), call.norm, flatten(call.weights)
    h = library.in_graph(
        torch.ops.warploom.linear,
        call.tensors(),
        call.x,
        parts,
        list(call.biases),
        None if norm is None else norm._centre,
        *((None, None, 0.0, 0.0) if norm is None else (norm.weight, norm.bias, norm.eps, norm.offset)),
        call.activation,
        bool(call.gated),
        call.scale,
        call.factor,
        call.residual,
        None if call.program is None else call.program.dumps(),
        list(call.operands),
        call.result_dtype if epilogue is None else exact,
        bool(call.constant_weight),
        *((format, sizes, bool(call.fast_accumulation)) if sizes else ()),
    )
    if epilogue is not None:
        widened = [
            item.to(exact) if isinstance(item, Tensor) and item.dtype != torch.bool else item for item in operands
        ]
        result = epilogue(h, *widened)
        result = result if isinstance(result, Tensor) else torch.full_like(h, result)
        # A copy, because the function may return one of its operands.
        h = result.expand(call.result_shape).to(call.result_dtype, memory_format=torch.contiguous_format, copy=True)
    return h if call.out is None else call.out.copy_(h)


_SCHEMA = """linear(
    Tensor x, Tensor[] weights, Tensor?[] biases, bool? norm_centre, Tensor? norm_weight, Tensor? norm_bias, float eps,
    float offset, str? activation, bool gated, Tensor? scale, float? factor, Tensor? residual, str? program,
    Tensor[] operands, ScalarType? out_dtype, bool constant_weight, str format="dense", SymInt[]? sizes=None,
    bool fast_accumulation=False) -> Tensor"""
_DENSE_ARGUMENTS = 17


def _packing(format: str = DENSE, sizes: Any = None, fast_accumulation: bool = False) -> Any:
    """The dispatcher drops trailing arguments that have their defaults."""
    return format, sizes or (), fast_accumulation


def _from_schema(*arguments: Any) -> Call:
    x, parts, biases, centre, norm_weight, norm_bias, eps, offset, *middle, text, operands, dtype, constant = arguments[
        :_DENSE_ARGUMENTS
    ]
    format, sizes, fast = _packing(*arguments[_DENSE_ARGUMENTS:])
    norm = None if centre is None else Norm(centre, norm_weight, norm_bias, eps, offset)
    program = None if text is None else loads(text)
    return Call._make(
        (x, unflatten(parts, format, sizes), tuple(biases), norm, *middle, program, tuple(operands), None, dtype,
         constant, operands, fast)
    )  # fmt: skip


def _operator(*arguments: Any) -> Tensor:
    call = _from_schema(*arguments)
    return _run(call, call.tensors())


def _fake(*arguments: Any) -> Tensor:
    call = _from_schema(*arguments)
    if call.x.device.type == "meta":
        _collect_kernels(call)
    return call.x.new_empty(call.result_shape, dtype=call.result_dtype)


library.define(_SCHEMA, _operator, _fake)
