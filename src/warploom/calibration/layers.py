"""The modules of a calibrated model. Each has settings, which are plain data, and tensors that no cast can spoil."""

from collections.abc import Callable
from functools import reduce
from typing import Any, Self

import torch
from torch import Tensor, nn

from warploom.calibration.patterns import Layer
from warploom.ops.conv.api import ConvCall
from warploom.ops.dispatch import dispatch
from warploom.runtime.precision import exact_dtype

_STEM_CHANNELS = 4  # up to this many, the operator repacks its input whatever the layout
_DTYPES = {name: getattr(torch, name) for name in ("int8", "uint8", "float16", "bfloat16")}


class Stored(nn.Module):
    """Its buffers follow the model from device to device, but keep their dtypes and strides."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def moved(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            intact = result.dtype is tensor.dtype and result.stride() == tensor.stride()
            return result if intact else tensor.to(result.device)

        return super()._apply(moved, recurse)


class Convolution(Stored):
    weight: Tensor  # [filters, height, width, channels]: channels-last, and yet contiguous, as safetensors wants
    scale: Tensor
    bias: Tensor

    def __init__(self, layer: Layer, weight: Tensor, scale: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.window, self.activation = layer.window, layer.activation
        self.register_buffer("weight", weight.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format))
        self.register_buffer("scale", scale)
        self.register_buffer("bias", bias)
        self.out_dtype, self.residual_scale, self.out_scale = weight.dtype, 1.0, 1.0

    def call(self, x: Tensor, residual: Tensor | None = None) -> ConvCall:
        return ConvCall(
            x,
            self.weight.permute(0, 3, 1, 2),
            residual,
            self.scale,
            self.bias,
            **self.window,
            activation=self.activation,
            channels_last=True,
            residual_scale=self.residual_scale,
            out_scale=self.out_scale,
            out_dtype=self.out_dtype,
        )

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return dispatch(self.call(x, residual))

    def settings(self) -> list[Any]:
        return [_name(self.weight.dtype), _name(self.out_dtype), self.residual_scale, self.out_scale]

    def configure(self, weight_dtype: str, out_dtype: str, residual_scale: float, out_scale: float) -> None:
        self.weight, self.out_dtype = self.weight.to(_DTYPES[weight_dtype]), _DTYPES[out_dtype]
        self.residual_scale, self.out_scale = residual_scale, out_scale


class Conversion(Stored):
    """Between a stored tensor and the rest of the model. Inductor makes it part of the work on that side."""

    step: Tensor  # what 1 stands for in each channel of an integer tensor

    def __init__(self, step: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("step", step[:, None, None].clone())
        self.dtype = dtype

    def settings(self) -> list[Any]:
        return [_name(self.dtype)]

    def configure(self, dtype: str) -> None:
        self.dtype = _DTYPES[dtype]


class Entry(Conversion):
    def forward(self, x: Tensor) -> Tensor:
        if not self.dtype.is_floating_point:
            x = (x / self.step).round().clamp(*((-128, 127) if self.dtype.is_signed else (0, 255)))
        x = x.to(self.dtype)
        return x if x.shape[1] <= _STEM_CHANNELS else x.contiguous(memory_format=torch.channels_last)


class Exit(Conversion):
    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return (x if self.dtype.is_floating_point else x * self.step).to(dtype)


class MaxPool(nn.Module):
    """PyTorch's GPU kernel takes no integers, but fp16 holds every byte, and Inductor fuses the casts."""

    def forward(self, x: Tensor, *options: Any) -> Tensor:
        return torch.max_pool2d(x if x.is_floating_point() else x.half(), *options).to(x.dtype)


def finite_images(x: Tensor) -> Tensor:
    """[batch, 1, 1, 1], in one pass: a sum that takes in a NaN or an infinity stays one."""
    return x.detach().sum((1, 2, 3), keepdim=True, dtype=exact_dtype(x.dtype)).isfinite()


def nan_unless(h: Tensor, *finite: Tensor) -> Tensor:
    return h.where(reduce(torch.logical_and, finite), torch.nan)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
