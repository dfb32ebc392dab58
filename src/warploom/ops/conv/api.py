"""`wl.conv2d`: from the forms of argument that F.conv2d takes to the operator's one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warploom.ops.call import define, dispatch
from warploom.ops.conv.call import ConvCall, check_weight
from warploom.runtime.checks import FLOATS, check_activation, check_eps, check_tensor, whole

_SEQUENCES = (tuple, list)
_NO_NORM = (None, None, None, None, 0.0)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    batch_norm: tuple[Tensor, Tensor, Tensor | None, Tensor | None, float] | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """F.conv2d and what follows it in a ResNet, all in fp32 until the result is rounded to x's dtype:

        activation(batch_norm(conv(x, weight) + bias) + residual)

    The result is channels-last if x or weight is, as in PyTorch. It is fastest when both are.

    x: [batch, channels, height, width] or [channels, height, width], with any strides.
    weight: [filters, channels / groups, height, width], with any strides.
    stride, padding, dilation: a number or a (height, width) pair. padding may also be "same" or "valid".
    batch_norm: (running mean, running var, weight, bias, eps), of which weight and bias may be None.
    activation: "relu", "gelu", "gelu_tanh" or "silu".
    residual: broadcasts against the result.
    """
    stride, dilation = _pair("stride", stride, 1), _pair("dilation", dilation, 1)
    if isinstance(padding, str):
        sides = named_padding(padding, weight, stride, dilation)
    else:
        sides = _pair("padding", padding, 0) * 2
    mean, var, gain, shift, eps = _NO_NORM if batch_norm is None else _batch_norm(batch_norm)
    check_activation(activation)
    if residual is not None:
        check_tensor("residual", residual, FLOATS)
    unbatched = isinstance(x, Tensor) and x.dim() == 3
    result: Tensor = dispatch(
        ConvCall(x.unsqueeze(0) if unbatched else x, weight, bias, stride, sides, dilation, _whole("groups", groups, 1),
                 mean, var, gain, shift, eps, activation, residual, None)
    )  # fmt: skip
    return result.squeeze(0) if unbatched else result


def _whole(name: str, value: Any, least: int) -> int:
    """The call's own checks see to the range of a plain int, and only the first time."""
    return value if type(value) is int else whole(name, int(value) if type(value) is torch.SymInt else value, least)


def _pair(name: str, value: Any, least: int) -> tuple[int, ...]:
    if type(value) is int:
        return value, value
    values = value if isinstance(value, _SEQUENCES) else (value,)
    if not 1 <= len(values) <= 2:
        raise ValueError(f"{name} has {len(values)} values, but must be a number or a (height, width) pair")
    return _whole(name, values[0], least), _whole(name, values[-1], least)


def named_padding(padding: str, weight: Tensor, stride: Sequence[int], dilation: Sequence[int]) -> tuple[int, ...]:
    """An odd pixel goes at the bottom or the right."""
    if padding == "valid":
        return 0, 0, 0, 0
    if padding != "same":
        raise ValueError(f"padding is {padding!r}, but must be 'same', 'valid', a number or a (height, width) pair")
    if stride != (1, 1):
        raise ValueError(f"padding='same' needs a stride of 1, not {list(stride)}")
    check_weight(weight, FLOATS)
    down, across = (weight.shape[2] - 1) * dilation[0], (weight.shape[3] - 1) * dilation[1]
    return down // 2, across // 2, down - down // 2, across - across // 2


def _batch_norm(given: Any) -> tuple[Any, Any, Any, Any, float]:
    if not isinstance(given, _SEQUENCES) or len(given) != len(_NO_NORM):
        kind = f"{len(given)} values" if isinstance(given, _SEQUENCES) else f"a {type(given).__name__}"
        raise TypeError(f"batch_norm must be (running mean, running var, weight, bias, eps), not {kind}")
    mean, var, gain, shift, eps = given
    if mean is None:  # as in a module that tracks no statistics, which would otherwise pass for no norm at all
        raise ValueError("batch_norm needs both a running mean and a running var")
    if type(eps) is not float or not eps >= 0:
        check_eps("batch_norm's eps", eps)
        eps = float(eps)
    return mean, var, gain, shift, eps


_SCHEMA = """conv2d(
    Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, int groups, Tensor? mean,
    Tensor? var, Tensor? gain, Tensor? shift, float eps, str? activation, Tensor? residual, bool channels_last,
    Tensor? scale=None, float residual_scale=1.0, float out_scale=1.0, ScalarType? out_dtype=None) -> Tensor"""
define(_SCHEMA, ConvCall)
