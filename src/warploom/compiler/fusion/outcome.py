"""What became of one layer of a graph, and the rule for which tensors the operators take."""

from typing import NamedTuple

import torch

from warploom.ops.fallback import KERNEL_DTYPES
from warploom.runtime.settings import settings
from warploom.runtime.target import unsupported


class Outcome(NamedTuple):
    operator: str
    source: int | None  # which of the graph's inputs holds the layer's weight
    fusions: tuple[str, ...] = ()
    reason: str | None = None  # why the layer was left to Inductor


def fallback_reason(operator: str, like: torch.Tensor) -> str | None:
    """Why `operator` must not be given such a tensor. A CPU is no reason: the operator runs its reference there."""
    if operator in settings.disable:
        return f"{operator} is disabled by wl.configure or WARPLOOM_DISABLE"
    if like.dtype not in KERNEL_DTYPES:
        return f"it is {like.dtype}, and the kernels take torch.float16 and torch.bfloat16"
    return None if like.device.type in ("cpu", "meta") else _unsupported(like.device)


def convolution_fallback_reason(weight: torch.Tensor, groups: int, transposed: bool = False) -> str | None:
    if transposed:
        return "it is transposed"
    return f"it has {groups} groups, and the kernels take 1" if groups != 1 else fallback_reason("conv2d", weight)


@torch.compiler.assume_constant_result
def _unsupported(device: torch.device) -> str | None:
    """Dynamo warns of any cached function that it traces."""
    return unsupported(device)
