"""One call of the convolution operator: its checks, its result and its plan."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from warploom.gemm.problem import Channels
from warploom.ops.call import Call
from warploom.ops.conv import reference
from warploom.ops.conv.plan import fits_when_padded, plan_conv2d
from warploom.ops.fallback import KERNEL_DTYPES
from warploom.runtime import checks
from warploom.runtime.checks import FLOATS, MAX_EXTENT, check_extent, check_tensor
from warploom.runtime.compiler import Kernel
from warploom.runtime.integers import round_up
from warploom.runtime.launch import Runner
from warploom.runtime.layout import Layout
from warploom.runtime.plan import Plan
from warploom.runtime.precision import exact_dtype
from warploom.runtime.target import Target

BYTES = (torch.int8, torch.uint8)
_VECTORS = slice(3, None)  # of `tensors()`: those with one value for each filter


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


@dataclass
class ConvCall(Call):
    """In fp32, and for each filter:

        h = (conv(x, weight) * scale + bias - mean) * rsqrt(var + eps) * gain + shift
        h = activation(h + residual * residual_scale) * out_scale

    The last four fields serve wl.calibrate, whose x, residual and result may be 8-bit integers. residual_scale and
    out_scale apply only to integers.
    """

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: Sequence[int]
    padding: Sequence[int]  # top, left, bottom, right
    dilation: Sequence[int]
    groups: int
    mean: Tensor | None
    var: Tensor | None
    gain: Tensor | None
    shift: Tensor | None
    eps: float
    activation: str | None
    residual: Tensor | None
    channels_last: bool | None  # of the result. None is as PyTorch would choose, which a warm call need not work out
    scale: Tensor | None = None
    residual_scale: float = 1.0
    out_scale: float = 1.0
    out_dtype: torch.dtype | None = None

    operator = "conv2d"
    names = ("x", "weight", "residual", "scale", "bias", "batch_norm's mean", "batch_norm's var", "batch_norm's weight",
             "batch_norm's bias")  # fmt: skip
    kernel_dtypes = (*KERNEL_DTYPES, *BYTES)

    def tensors(self) -> tuple[Any, ...]:
        return self.x, self.weight, self.residual, self.scale, self.bias, self.mean, self.var, self.gain, self.shift

    def options(self) -> list[Any]:
        return [self.operator, tuple(self.stride), tuple(self.padding), tuple(self.dilation), self.groups,
                self.activation, self.channels_last, self.out_dtype, self.out_scale > 0]  # fmt: skip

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
        for name, vector in zip(self.names[_VECTORS], self.tensors()[_VECTORS], strict=True):
            if vector is not None:
                check_tensor(name, vector, FLOATS, self.x.device)
                checks.check_shape(name, vector, self.weight.shape[:1], "one value for each filter")
        if (self.mean is None or self.var is None) and any(
            vector is not None for vector in (self.mean, self.var, self.gain, self.shift)
        ):
            raise ValueError("batch_norm needs both a running mean and a running var")
        checks.check_activation(self.activation)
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
        if dtype not in self.kernel_dtypes:  # without naming the integers, which are not for users
            return f"x is {dtype}, and the kernels take {' and '.join(map(str, KERNEL_DTYPES))}"
        if self.result()[1] not in self.kernel_dtypes:
            return f"the result is {self.out_dtype}, and the kernels write 8 or 16 bits"
        if dtype in BYTES and self._depth() * 128 * (128 if dtype.is_signed else 255) >= 2**31:
            return f"a sum of {self._depth()} 8-bit products could overflow 32 bits"
        if not fits_when_padded(self.weight.shape, dtype):
            return f"weight has shape {list(self.weight.shape)}, which the kernels would pad beyond 32-bit indices"
        return None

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

    def plan(self, layouts: list[Any], device: Target, every_size: bool = False) -> Plan:
        if self.x.numel() == 0:
            return Plan(())
        (x, weight, residual, *vectors), (shape, dtype) = layouts, self.result()
        return plan_conv2d(
            x,
            weight,
            Layout(len(layouts), shape, self.strides(), dtype),
            stride=(self.stride[0], self.stride[1]),
            padding=(self.padding[0], self.padding[1]),
            dilation=(self.dilation[0], self.dilation[1]),
            channels=Channels(*vectors),
            activation=self.activation,
            residual=residual,
            target=device,
            every_size=every_size,
        )

    def every_kernel(self, layouts: list[Any], device: Target) -> Iterator[Kernel]:
        return self.plan(layouts, device, every_size=True).kernels

    def reference(self) -> Tensor:
        x, (shape, dtype) = self.x, self.result()
        out = x.new_empty_strided(shape, self.strides(), dtype=dtype)  # from x, so that vmap batches it
        if x.numel() and out.numel():
            h = reference.convolve(x, self.weight, self.stride, self.padding, self.dilation, self.groups)
        else:
            h = torch.zeros_like(out, dtype=exact_dtype(x.dtype))
        h = reference.by_channel(h, self.tensors()[_VECTORS], self.eps)
        h = reference.activate(h, self.residual, self.residual_scale, self.activation)
        return reference.store(out, h, self.out_scale)

    def node(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return torch.ops.warploom.conv2d, (
            self.x, self.weight, self.bias, list(self.stride), list(self.padding), list(self.dilation), self.groups,
            self.mean, self.var, self.gain, self.shift, self.eps, self.activation, self.residual,
            self._is_channels_last(), self.scale, self.residual_scale, self.out_scale, self.out_dtype,
        )  # fmt: skip

    def launch(self, runner: Runner, addresses: list[int]) -> Tensor:
        if not runner.plan.launches:  # nothing to sum, though there may be a bias to write
            return self.reference()
        return runner(addresses, (self.eps, self.residual_scale, self.out_scale), None)
