"""Whether a call runs on a kernel, or falls back to its reference."""

import threading
from collections.abc import Iterable

import torch

from warploom.runtime.counters import fall_back
from warploom.runtime.launch import PLAIN_TYPES, on_references
from warploom.runtime.settings import settings
from warploom.runtime.target import unsupported

KERNEL_DTYPES = (torch.float16, torch.bfloat16)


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
