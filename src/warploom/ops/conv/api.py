"""`wl.conv2d`: the forms of argument that F.conv2d takes, and the operator behind them."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

from warploom.ops.call import Call
from warploom.ops.conv import reference
from warploom.ops.conv.plan import fits_when_padded, plan_conv2d
from warploom.ops.conv.reference import BatchNorm
from warploom.ops.dispatch import dispatch
from warploom.ops.fallback import KERNEL_DTYPES
from warploom.ops.fields import Kind, Runtime
from warploom.ops.op import op
from warploom.runtime import checks
from warploom.runtime.checks import FLOATS, MAX_EXTENT, check_eps, check_extent, check_tensor, whole
from warploom.runtime.compiler import Kernel
from warploom.runtime.integers import round_up
from warploom.runtime.launch import Runner
from warploom.runtime.target import Target

BYTES = (torch.int8, torch.uint8)
_SEQUENCES = (tuple, list)
_VECTORS = slice(3, None)  # of `tensors()`: those with one value for each filter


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
    bias: [filters].
    groups: as in F.conv2d. Above 1 the call falls back.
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
    norm = None if batch_norm is None else _batch_norm(batch_norm)
    if unbatched := isinstance(x, Tensor) and x.dim() == 3:
        x = x.unsqueeze(0)
    groups = _whole("groups", groups, 1)
    if residual is not None:
        check_tensor("residual", residual, FLOATS)
    result = dispatch(ConvCall(x, weight, residual, None, bias, norm, stride, sides, dilation, groups, activation))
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


def _batch_norm(given: Any) -> BatchNorm:
    if not isinstance(given, _SEQUENCES) or len(given) != 5:
        kind = f"{len(given)} values" if isinstance(given, _SEQUENCES) else f"a {type(given).__name__}"
        raise TypeError(f"batch_norm must be (running mean, running var, weight, bias, eps), not {kind}")
    mean, var, weight, bias, eps = given
    if mean is None or var is None:  # as in a module that tracks no statistics
        raise ValueError("batch_norm needs both a running mean and a running var")
    if type(eps) is not float or not eps >= 0:
        check_eps("batch_norm's eps", eps)
        eps = float(eps)
    return BatchNorm(mean, var, weight, bias, eps)


def check_weight(weight: Any, dtypes: Sequence[torch.dtype], device: torch.device | None = None) -> None:
    check_tensor("weight", weight, dtypes, device)
    checks.check_axes("weight", weight, "filters", "channels / groups", "height", "width")
    if weight.shape[2] == 0 or weight.shape[3] == 0:
        raise ValueError(f"weight has shape {list(weight.shape)}, but its window must be at least 1 x 1")


def _looks_channels_last(tensor: Tensor) -> bool:
    """PyTorch's reading of strides, in which an axis of size 1 has a say and a tie means contiguous."""
    sizes, strides = tensor.shape, tensor.stride()
    reach = strides[1]
    for axis in (1, 3, 2):
        if sizes[axis] == 0 or strides[axis] < reach:
            return False
        reach = strides[axis] * sizes[axis]
    return strides[1] != 0 and reach != strides[1] and strides[0] >= reach


@op("conv2d")
class ConvCall(Call):
    """In fp32, and for each filter:

        h = batch_norm(conv(x, weight) * scale + bias)
        h = activation(h + residual * residual_scale) * out_scale

    The scales and out_dtype serve wl.calibrate, whose x, residual and result may be 8-bit integers. residual_scale and
    out_scale apply only to integers.
    """

    x: Tensor
    weight: Tensor
    residual: Tensor | None = None
    scale: Tensor | None = None
    bias: Tensor | None = None
    batch_norm: BatchNorm | None = None
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0, 0, 0)  # top, left, bottom, right
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1
    activation: str | None = None
    channels_last: bool | None = None  # of the result. None is as PyTorch would choose: a warm call need not ask
    residual_scale: Runtime[float] = 1.0
    out_scale: Annotated[Runtime[float], Kind(key=lambda scale: scale > 0)] = 1.0
    out_dtype: torch.dtype | None = None

    kernel_dtypes = KERNEL_DTYPES + BYTES
    plan = plan_conv2d

    def check(self) -> None:
        x = self.x
        check_tensor("x", x, FLOATS if self.out_dtype is None else FLOATS + BYTES)
        checks.check_axes("x", x, "batch", "channels", "height", "width")
        check_weight(self.weight, (torch.int8 if x.dtype in BYTES else x.dtype,), x.device)
        self._check_channels()
        self._check_window()
        self._check_epilogue()

    def _check_channels(self) -> None:
        channels, (filters, each), groups = self.x.shape[1], self.weight.shape[:2], self.groups
        if groups < 1:
            raise ValueError(f"groups is {groups}, but must be at least 1")
        if channels != each * groups:
            grouped = f" ({each} in each of {groups} groups)" if groups > 1 else ""
            hint = "; permute an x that is [batch, height, width, channels]" if self.x.shape[3] == each * groups else ""
            raise ValueError(f"x has {channels} channels, but weight takes {each * groups}{grouped}{hint}")
        if filters % groups:
            raise ValueError(f"weight has {filters} filters, which do not divide into {groups} groups")

    def _check_window(self) -> None:
        for name, values, count, least in (
            ("stride", self.stride, 2, 1),
            ("dilation", self.dilation, 2, 1),
            ("padding", self.padding, 4, 0),
        ):
            if len(values) != count:
                raise ValueError(f"{name} has {len(values)} values, but must have {count}")
            for value in values:
                if not least <= value <= MAX_EXTENT:
                    raise ValueError(f"{name} is {value}, but must be from {least} to {MAX_EXTENT}")
        padded, window = self._padded(), self._window()
        if window[0] > padded[0] or window[1] > padded[1]:
            raise ValueError(
                f"weight's window spans {window[0]} x {window[1]} pixels with its dilation, which is larger than x's "
                f"{padded[0]} x {padded[1]} with its padding"
            )

    def _check_epilogue(self) -> None:
        for name, vector in zip(self.names()[_VECTORS], self.vectors(), strict=True):
            if vector is not None:
                check_tensor(name, vector, FLOATS, self.x.device)
                checks.check_shape(name, vector, self.weight.shape[:1], "one value for each filter")
        checks.choice("activation", self.activation, (None, *checks.ACTIVATIONS))
        if self.residual is not None:
            check_tensor("residual", self.residual, FLOATS + BYTES, self.x.device)
            checks.check_broadcasts("residual", self.residual, self.result()[0])
        if self.out_dtype is not None and self.out_dtype not in FLOATS + BYTES:
            raise TypeError(f"out_dtype is {self.out_dtype}, but must be a float, torch.int8 or torch.uint8")

    def check_limits(self) -> None:
        height, width = self._padded()
        width = round_up(width, min(self.stride[1], width))  # as a stem's packed copy is
        check_extent("x", self.x.shape[0] * height * width, "pixels with its padding")
        check_extent("weight", self.weight.shape[0], "filters")
        check_extent("weight", self._depth(), "values in each filter")
        if not self.out_scale > 0:  # the kernels apply it ahead of a ReLU
            raise ValueError(f"out_scale is {self.out_scale}, but must be positive")

    def fallback_reason(self) -> str | None:
        dtype = self.x.dtype
        if self.groups != 1:
            return f"groups is {self.groups}, and the kernels take 1"
        if dtype not in KERNEL_DTYPES + BYTES:  # without naming the integers, which are not for users
            return f"x is {dtype}, and the kernels take {' and '.join(map(str, KERNEL_DTYPES))}"
        if self.result()[1] not in KERNEL_DTYPES + BYTES:
            return f"the result is {self.out_dtype}, and the kernels write 8 or 16 bits"
        if dtype in BYTES and self._depth() * 128 * (128 if dtype.is_signed else 255) >= 2**31:
            return f"a sum of {self._depth()} 8-bit products could overflow 32 bits"
        if not fits_when_padded(self.weight.shape, dtype):
            return f"weight has shape {list(self.weight.shape)}, which the kernels would pad beyond 32-bit indices"
        return None

    def vectors(self) -> tuple[Any, ...]:
        return self.tensors()[_VECTORS]

    def _padded(self) -> list[int]:
        return [self.x.shape[2 + axis] + self.padding[axis] + self.padding[2 + axis] for axis in range(2)]

    def _window(self) -> list[int]:
        return [(self.weight.shape[2 + axis] - 1) * self.dilation[axis] + 1 for axis in range(2)]

    def _depth(self) -> int:
        return math.prod(self.weight.shape[1:])

    def _is_channels_last(self) -> bool:
        """PyTorch's GPU convolutions follow either operand, except in fp64 and from an empty x."""
        if self.channels_last is not None:
            return self.channels_last
        if self.x.dtype is torch.float64 or self.x.numel() == 0:
            return False
        return bool(_looks_channels_last(self.x) or _looks_channels_last(self.weight))

    def result(self) -> tuple[tuple[int, ...], torch.dtype]:
        padded, window = self._padded(), self._window()
        sides = [(padded[axis] - window[axis]) // self.stride[axis] + 1 for axis in range(2)]
        return (self.x.shape[0], self.weight.shape[0], *sides), self.out_dtype or self.x.dtype

    def empty(self, device: str | None = None) -> Tensor:
        shape, dtype = self.result()
        order = torch.channels_last if self._is_channels_last() else torch.contiguous_format
        return torch.empty(shape, dtype=dtype, device=device or self.x.device, memory_format=order)

    def strides(self) -> tuple[int, ...]:
        return self.empty("meta").stride()

    def every_kernel(self, target: Target) -> Iterator[Kernel]:
        return plan_conv2d(self, target, every_size=True).kernels

    def reference(self) -> Tensor:
        return reference.conv2d(self, super().empty())  # made from x, so that vmap batches it

    def node(self) -> Tensor:
        """The result's layout is settled now, since a compiler may change the arguments'."""
        self.channels_last = self._is_channels_last()
        return super().node()

    def launch(self, runner: Runner, addresses: list[int]) -> Tensor:
        if not runner.plan.launches:  # nothing to sum, though there may be a bias to write
            return self.reference()
        return runner.run(addresses, self.numbers(), None)
