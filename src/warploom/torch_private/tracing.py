"""What PyTorch does beside computing values, and would do wrongly around a launch, which its dispatcher never sees."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _dispatch_tls_is_dispatch_key_included,
    _len_torch_dispatch_stack,
    _SetExcludeDispatchKeyGuard,
)
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from warploom.torch_private.cuda import capturing
from warploom.torch_private.pytree import tensors_in

_PRE_DISPATCH = torch.DispatchKey.PreDispatch  # whose modes have a stack of their own
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
FUNCTORCH_KEY = "FuncTorchDynamicLayerFrontMode"  # the dispatch key of torch.func, which no other call meets

is_jit_tracing = torch._C._is_tracing
is_tracked_by_functorch = torch._C._functorch.is_gradtrackingtensor  # whether torch.func differentiates a tensor
without_functorch = torch._C._DisableFuncTorch  # a context in which no torch.func transform sees a call


def is_exporting() -> bool:
    """torch 2.11's Dynamo takes torch.compiler's function to be always true, and the newest releases have no flag."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def compiling_here() -> bool:
    """`is_compiling()` can also be true while any other thread compiles or exports."""
    return is_dynamo_compiling() or (
        torch.compiler.is_compiling() and torch._guards.TracingContext.try_get() is not None
    )


def _has_tangent(tensor: torch.Tensor) -> bool:
    if is_dynamo_compiling() or torch.is_inference_mode_enabled():
        return forward_ad.unpack_dual(tensor).tangent is not None
    # An operator that a dispatch mode has called runs with autograd's keys off, and unpacking needs them.
    with (
        _SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False),
        _SetExcludeDispatchKeyGuard(torch.DispatchKey.ADInplaceOrView, False),
    ):
        return forward_ad.unpack_dual(tensor).tangent is not None


def refuse_tangents(arguments: Any) -> None:
    """Forward-mode AD takes a result without a tangent for one whose tangent is zero."""
    if forward_ad._current_level >= 0 and any(_has_tangent(tensor) for tensor in tensors_in(arguments)):
        raise RuntimeError("warploom is for inference and carries no forward-mode tangent; detach its inputs")


def _before_dispatch() -> bool:
    """Dynamo may compile this frame even where it has given up on the caller's, and torch 2.11's fails on the key."""
    return not is_dynamo_compiling() and _dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)


def intercepted(tensors: Sequence[Any]) -> bool:
    """Whether an eager call is seen by what would take a launch's result for a constant. Raises if it has a tangent.

    That is a dispatch mode, such as make_fx's, or a torch.func transform.
    """
    if forward_ad._current_level >= 0:  # which spares a warm call one more function
        refuse_tangents(tensors)
    return _len_torch_dispatch_stack() > 0 or _are_functorch_transforms_active() or _before_dispatch()


def recording() -> bool:
    """Whether a graph is being made, perhaps from real tensors, to be run on other values."""
    in_mode = _len_torch_dispatch_stack() or _before_dispatch()
    return torch.jit.is_tracing() or bool(in_mode and get_proxy_mode())


def refuse_tracers(name: str, arguments: Any) -> None:
    """For a launch that has no torch.library operator to stand for it."""
    refuse_tangents(arguments)
    if recording() or _are_functorch_transforms_active():
        raise RuntimeError(f"make_fx, torch.export, torch.jit.trace and torch.func cannot follow {name}")


def being_traced(tensors: Iterable[torch.Tensor | None]) -> bool:
    return is_dynamo_compiling() or any(is_fake(tensor) for tensor in tensors)


def readable(tensor: torch.Tensor) -> bool:
    """Whether the host may look at its values now."""
    if being_traced([tensor]) or tensor.is_meta or recording():
        return False
    return not capturing(tensor)
