"""The `warploom::` operators of torch.library, which stand for calls in a traced graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from warploom.ops.gradients import NO_GRADIENT, guard, wanting_gradients
from warploom.torch_private.dispatcher import announce_to_inductor, set_direct_call
from warploom.torch_private.pytree import tensors_in
from warploom.torch_private.tracing import FUNCTORCH_KEY, is_exporting, is_tracked_by_functorch, refuse_tangents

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
        if any(map(is_tracked_by_functorch, wanting_gradients(tensors_in(arguments)))):
            raise RuntimeError(NO_GRADIENT)
        return transform.call_boxed(keys, *arguments)

    def traced(*arguments: Any) -> Any:
        announce_to_inductor(f"warploom::{name}")
        return fake(*arguments)

    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    library.impl(name, guarded, "CompositeExplicitAutograd")
    torch.library.register_fake(f"warploom::{name}", traced, lib=library)
    transform = torch.library.get_kernel(f"warploom::{name}", FUNCTORCH_KEY)
    library.impl(name, transformed, FUNCTORCH_KEY, with_keyset=True)
    set_direct_call(getattr(torch.ops.warploom, name).default, run)


def _refuse_gradient(gradient: torch.Tensor, shape: list[int]) -> torch.Tensor:
    raise RuntimeError(NO_GRADIENT)


# An operator rather than a plain raise, because torch.compile traces the backward pass whether or not it will run.
define("refuse_gradient(Tensor gradient, SymInt[] shape) -> Tensor", _refuse_gradient, torch.Tensor.new_empty)


def in_graph(operator: Callable[..., Any], tensors: Sequence[torch.Tensor | None], *arguments: Any) -> Any:
    """Export would erase a guard but keep the no_grad, so there the operator is left to guard itself."""
    refuse_tangents(tensors)
    if is_exporting() or not (wanting := wanting_gradients(tensors)):
        return operator(*arguments)
    with torch.no_grad():
        result = operator(*arguments)
    return guard(result, wanting)
