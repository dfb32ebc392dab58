"""Kernels have no gradient and bypass the dispatcher, so autograd is told what they read and write."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from warploom.torch_private.tensors import base

write_listeners: dict[int, Callable[[Any], None]] = {}  # by thread
NO_GRADIENT = "warploom's operators are for inference and have no gradient; detach their inputs"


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
    if base(out).requires_grad and base(out).is_leaf:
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
