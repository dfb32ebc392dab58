"""A call's detours on its way to a kernel: a traced graph, a gradient guard, or the reference."""

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from warploom.runtime.counters import fall_back
from warploom.runtime.launch import PLAIN_TYPES, on_references
from warploom.runtime.settings import settings
from warploom.runtime.target import unsupported
from warploom.runtime.tracing import refuse_tangents, tensors_in

KERNEL_DTYPES = (torch.float16, torch.bfloat16)
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
write_listeners: dict[int, Callable[[Any], None]] = {}  # by thread
_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"  # the dispatch key of torch.func, which no other call meets
_NO_GRADIENT = "warploom's operators are for inference and have no gradient; detach their inputs"

# The low-level registration: torch.library.custom_op would add about 10 microseconds to every call.
library = torch.library.Library("warploom", "FRAGMENT")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    def guarded(*arguments: Any) -> Any:
        """An exported program calls the operator bare. A kernel for the Autograd key would slow every other call."""
        refuse_tangents(arguments)
        result = run(*arguments)
        if not torch.is_grad_enabled():
            return result
        wanting = wanting_gradients(tensors_in(arguments))
        return guard(result, wanting) if wanting else result

    def transformed(keys: Any, *arguments: Any) -> Any:
        """torch.func unwraps the tensors on their way to `guarded`, which would then miss their derivatives."""
        refuse_tangents(arguments)
        if any(map(torch._C._functorch.is_gradtrackingtensor, wanting_gradients(tensors_in(arguments)))):
            raise RuntimeError(_NO_GRADIENT)
        return transform.call_boxed(keys, *arguments)

    def traced(*arguments: Any) -> Any:
        """torch 2.11's Inductor prints all that leads to an unknown operator, in time exponential in the depth."""
        if lowering := sys.modules.get("torch._inductor.lowering"):
            lowering.FALLBACK_ALLOW_LIST.add(f"warploom::{name}")
        return fake(*arguments)

    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    library.impl(name, guarded, "CompositeExplicitAutograd")
    torch.library.register_fake(f"warploom::{name}", traced, lib=library)
    transform = torch.library.get_kernel(f"warploom::{name}", _TRANSFORMS)
    library.impl(name, transformed, _TRANSFORMS, with_keyset=True)
    getattr(torch.ops.warploom, name).default._direct = run  # for generated code, which needs no dispatcher


def _refuse_gradient(gradient: torch.Tensor, shape: list[int]) -> torch.Tensor:
    raise RuntimeError(_NO_GRADIENT)


# An operator rather than a plain raise, because torch.compile traces the backward pass whether or not it will run.
define("refuse_gradient(Tensor gradient, SymInt[] shape) -> Tensor", _refuse_gradient, torch.Tensor.new_empty)


class GradientGuard(torch.autograd.Function):
    """Ties a result to the inputs that want gradients, so that backward raises and never omits them in silence."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.shapes = [tensor.shape for tensor in inputs]
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *[torch.ops.warploom.refuse_gradient(gradient, shape) for shape in ctx.shapes]


class _WrittenGuard(GradientGuard):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.shapes = [tensor.shape for tensor in inputs]
        ctx.mark_dirty(result)
        return result


def guard(result: Any, wanting: list[torch.Tensor]) -> Any:
    """GradientGuard for a tensor, a tuple of them or None."""
    if isinstance(result, tuple):
        return tuple(GradientGuard.apply(item, *wanting) for item in result)
    return None if result is None else GradientGuard.apply(result, *wanting)


def check_writable(out: torch.Tensor, name: str = "out") -> None:
    """Autograd would refuse this too, but only after the kernel had written."""
    base = out if out._base is None else out._base
    if base.requires_grad and base.is_leaf:
        raise ValueError(
            f"{name} is a leaf tensor that requires grad, or a view of one; write it under torch.no_grad()"
        )


def announce_writes(targets: torch.Tensor | list[torch.Tensor]) -> None:
    """A kernel bypasses the dispatcher, so it tells autograd and its thread's listener what it is about to write."""
    if write_listeners and (listener := write_listeners.get(threading.get_ident())):
        listener(targets)
    torch.autograd.graph.increment_version(targets)


def guard_in_place(out: torch.Tensor, wanting: list[torch.Tensor]) -> torch.Tensor:
    """GradientGuard for a caller's own `out`."""
    return _WrittenGuard.apply(out, *wanting)


def wanting_gradients(tensors: Iterable[torch.Tensor | None]) -> list[torch.Tensor]:
    if not torch.is_grad_enabled():
        return []
    wanting: list[torch.Tensor] = []
    for tensor in tensors:  # torch.compile refuses an autograd function that is given one tensor twice
        if tensor is not None and tensor.requires_grad and not any(tensor is seen for seen in wanting):
            wanting.append(tensor)
    return wanting


def in_graph(operator: Callable[..., Any], tensors: Sequence[torch.Tensor | None], *arguments: Any) -> Any:
    """Export would erase a guard but keep the no_grad, so there the operator is left to guard itself."""
    refuse_tangents(tensors)
    # torch 2.11's Dynamo takes is_exporting() to be always true, and the newest releases have no flag.
    exporting = torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()
    if exporting or not (wanting := wanting_gradients(tensors)):
        return operator(*arguments)
    with torch.no_grad():
        result = operator(*arguments)
    return guard(result, wanting)


def all_plain(tensors: Iterable[object]) -> bool:
    return PLAIN_TYPES.issuperset(map(type, tensors))


def has_kernel(
    operator: str,
    x: torch.Tensor,
    plain: bool,
    *,
    name: str = "x",
    fallback_reason: str | None = None,
    dtypes: tuple[torch.dtype, ...] = KERNEL_DTYPES,
) -> bool:
    """Whether a checked call can run on a kernel. If it is on a GPU and cannot, that is reported as a fallback.

    name: what the caller calls x. fallback_reason: the operator's own reason why not.
    """
    if x.device.type in ("cpu", "meta") or operator in settings.disable or threading.get_ident() in on_references:
        return False
    reason = unsupported(x.device) or fallback_reason
    if x.dtype not in dtypes:
        reason = reason or f"{name} is {x.dtype}, and the kernels take {' and '.join(map(str, dtypes))}"
    if not plain:
        reason = (
            reason or "an argument is a tensor subclass, wrapper or negated view, whose memory a kernel cannot read"
        )
    if torch.jit.is_tracing():  # the traced program would never launch it
        reason = reason or "torch.jit.trace cannot record a kernel"
    if reason:
        fall_back(operator, reason)
    return not reason
