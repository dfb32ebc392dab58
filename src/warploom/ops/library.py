"""The `warploom::` operators of torch.library, which stand for calls in a traced graph."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from warploom.ops.gradients import NO_GRADIENT, guard, wanting_gradients
from warploom.runtime.tracing import refuse_tangents, tensors_in

_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"  # the dispatch key of torch.func, which no other call meets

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
            raise RuntimeError(NO_GRADIENT)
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
    raise RuntimeError(NO_GRADIENT)


# An operator rather than a plain raise, because torch.compile traces the backward pass whether or not it will run.
define("refuse_gradient(Tensor gradient, SymInt[] shape) -> Tensor", _refuse_gradient, torch.Tensor.new_empty)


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
