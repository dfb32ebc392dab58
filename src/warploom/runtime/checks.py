"""Argument checks that the operators share. Each error names the argument."""

import math
from collections.abc import Sequence
from datetime import timedelta
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np
import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
MAX_EXTENT = 2**31 - 2**16  # rows and columns are counted in 32 bits, with room for a last tile to overhang


class Shaped(Protocol):
    """A tensor or a packed weight."""

    @property
    def shape(self) -> tuple[int, ...]: ...


def check_tensor(
    name: str, value: Any, dtypes: Sequence[torch.dtype], device: torch.device | None = None, beside: str = "x"
) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not {'nested' if value.is_nested else value.layout}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}, but must be {' or '.join(map(str, dict.fromkeys(dtypes)))}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but {beside} is on {device}")


def check_number(name: str, value: Any) -> None:
    if not isinstance(value, Real | torch.SymFloat | torch.SymInt):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")


def check_eps(name: str, value: Any) -> None:
    check_number(name, value)
    if not value >= 0:
        raise ValueError(f"{name} must not be negative or NaN, but is {value}")


def whole(name: str, value: Any, least: float = -math.inf, below: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {type(value).__name__}")
    if not least <= (number := int(value)) < below:
        allowed = f"at least {least}" if below == math.inf else f"from {least} to {below - 1}"
        raise ValueError(f"{name} is {value}, but must be {allowed}")
    return number


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, int | np.bool_):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")


def choice(name: str, value: Any, choices: Sequence[str | None]) -> Any:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(str, choices))}")
    return value


def timeout_seconds(timeout: Any, most: float = 1e9) -> float:
    """The default limit still counts in nanoseconds."""
    timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(timeout, bool) or not isinstance(timeout, Real):
        raise TypeError(f"timeout must be a number of seconds or a timedelta, not {type(timeout).__name__}")
    if not 0 < float(timeout) <= most:
        raise ValueError(f"timeout is {timeout}, but must be above 0 and at most {most:g} seconds")
    return float(timeout)


def check_shape(name: str, tensor: Shaped, shape: Sequence[int], meaning: str) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be {list(shape)} ({meaning})")


def check_axes(name: str, tensor: Shaped, *axes: str) -> None:
    """The first may be "...", for any number."""
    if len(tensor.shape) < len(axes) - 1 if axes[0] == "..." else len(tensor.shape) != len(axes):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be [{', '.join(axes)}]")


def check_broadcasts(name: str, tensor: torch.Tensor, shape: Sequence[int], whose: str = "the result's") -> None:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(size != full and size != 1 for size, full in sizes):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, which does not broadcast to {whose} {list(shape)}")


def check_extent(name: str, extent: int, what: str) -> None:
    if extent > MAX_EXTENT:
        raise ValueError(f"{name} has {extent} {what}, above the limit of {MAX_EXTENT}")


def check_matrix_extents(name: str, tensor: Shaped) -> None:
    check_extent(name, math.prod(tensor.shape[:-1]), "rows")
    check_extent(name, tensor.shape[-1], "columns")


def first_true(mask: torch.Tensor) -> list[int] | None:
    if not mask.any():
        return None
    return [int(index) for index in torch.unravel_index(mask.flatten().view(torch.uint8).argmax().cpu(), mask.shape)]


def check_indices(name: str, bad: torch.Tensor, reason: str, values: torch.Tensor | None = None) -> None:
    """Raises for the first bad one, on a CPU. On a GPU that would take a synchronisation, so results hold NaN instead.

    bad: of the shape of the argument that is named. values: that argument, if the message is to quote it.
    """
    if bad.is_cpu and (place := first_true(torch.func.debug_unwrap(bad))) is not None:  # under vmap, in the whole batch
        quoted = "" if values is None else f" is {int(values[*place])}, but"
        raise IndexError(f"{name}{place or ''}{quoted} {reason}")
