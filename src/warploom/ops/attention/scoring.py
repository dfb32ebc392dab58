"""The arguments that dense and paged attention share: heads, scale, window, softcap and sinks."""

import math
from typing import Annotated, Any

import torch
from torch import Tensor

from warploom.ops.attention.kernels.build import is_positive
from warploom.ops.attention.kernels.shapes import HEAD_STEP, LARGEST_HEAD, LARGEST_VALUE, SMALLEST_HEAD, Head
from warploom.ops.fields import Kind
from warploom.runtime.checks import MAX_EXTENT, check_number, check_shape, check_tensor, whole

# Of fp32's exponent. An int, because torch.compile would take a global float for a variable and trace twice.
_RANGE = 126


def checked(scale: Any, softcap: Any, window: Any) -> tuple[Any, Any, Any]:
    """The three as plain numbers or None. A cached plan does not vouch for values, so every call comes here."""
    if scale is not None:
        scale = _checked_factor("scale", scale, -(2.0**_RANGE), "finite in fp32")
    if softcap is not None:
        softcap = _checked_factor("softcap", softcap, 2.0**-_RANGE, "positive and finite, or None for no cap")
    if window is not None:
        if type(window) is not int and not isinstance(window, torch.SymInt):
            window = whole("window", window)
        if window < 1:
            raise ValueError(f"window counts the token itself, so it must be at least 1 or None, but is {window}")
        if window > MAX_EXTENT:
            window = None
    return scale, softcap, window


def _checked_factor(name: str, value: Any, lowest: float, rule: str) -> Any:
    if type(value) is not float:
        check_number(name, value)
    if not lowest <= value <= 2.0**_RANGE:
        raise ValueError(f"{name} must be {rule}, but is {value}")
    return value if type(value) is float else torch.sym_float(value)


def check_heads(q: Tensor, kv_name: str, kv_heads: int, sinks: Tensor | None) -> None:
    heads = q.shape[1]
    if heads == 0 or kv_heads == 0 or heads % kv_heads != 0:
        raise ValueError(f"q has {heads} heads, which is not a positive multiple of the {kv_heads} of {kv_name}")
    if q.shape[-1] == 0:
        raise ValueError("q has a head size of 0")
    if sinks is not None:
        check_tensor("sinks", sinks, (q.dtype, torch.float32), q.device, "q")
        check_shape("sinks", sinks, (heads,), "one score for each head of q")


def head_fallback_reason(dim: int, value_dim: int, latent: bool = False) -> str | None:
    head = Head.of(dim, value_dim, latent)
    smallest = HEAD_STEP if head.wide else SMALLEST_HEAD
    for name, size, largest in ("the head size", dim, LARGEST_HEAD), ("v's head size", value_dim, LARGEST_VALUE):
        if not smallest <= size <= largest or size % HEAD_STEP:
            return f"{name} is {size}, and the kernels take {smallest} to {largest} in steps of {HEAD_STEP}"
    if head.query_slabs > Head.of(LARGEST_HEAD, LARGEST_VALUE).query_slabs:
        return f"q and qv have heads of {dim} and {value_dim}, which padded exceed the kernels' {LARGEST_HEAD} together"
    return None


def scale_of(call: Any) -> tuple[float]:
    if call.scale is not None:
        return (call.scale,)
    return (1 / math.sqrt(call.q.shape[-1] + (0 if call.qv is None else call.qv.shape[-1])),)


Scale = Annotated[float | None, Kind(key=is_positive, numbers=scale_of)]
