"""INT8 or FP8 values [N, K], times an fp32 scale for each row."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warploom.formats.chunks import check_finite, chunks
from warploom.formats.format import ROWS, Part, Parts, Shape, View
from warploom.formats.quantized import QuantizedFormat, quantize_rows
from warploom.gemm.policies.operand_b import Dequantised, Fp8, Int8
from warploom.runtime.precision import exact_dtype
from warploom.torch_private.tracing import readable


class Rowwise(QuantizedFormat):
    granularity = 1, 1

    def shapes(self, shape: Shape, values: Tensor) -> Sequence[Shape]:
        return shape, shape[:-1]

    def broadcast_scales(self, scales: Tensor, shape: Shape) -> Tensor:
        """From [N, 1], one for each expert, or one for all."""
        given, wanted, experts = tuple(scales.shape), shape[:-1], shape[:-2]
        if given == (*wanted, 1):
            return scales[..., 0]
        if scales.numel() == 1:
            return scales.reshape(()).expand(wanted)
        if experts and given != wanted and given in (experts, (*experts, 1), (*experts, 1, 1)):
            return scales.reshape(*experts, 1).expand(wanted)
        return scales

    def pack(self, weight: Tensor) -> Parts:
        part = self.parts[0]
        assert part.dtype
        data = part.empty(weight.shape, part.dtype, weight.device)
        scales = data.new_empty(weight.shape[:-1], dtype=torch.float32)
        for index in () if weight.is_meta else chunks(weight.shape):
            data[index], scales[index] = quantize_rows(weight[index], data.dtype)
        if readable(weight) and not scales.isfinite().all():
            check_finite("weight", weight)
        return data, scales

    def dequantize(self, parts: Parts, shape: Shape, dtype: torch.dtype) -> Tensor:
        data, scales = parts
        return data.to(dtype).mul_(scales[..., None])

    def narrow(self, parts: Sequence[View], axis: int, start: int, length: int) -> tuple[View, ...]:
        data, scales = parts
        return data.narrow(axis, start, length), scales.narrow(-1, start, length) if axis == ROWS else scales

    def multiply(self, x: Tensor, parts: Parts, shape: Shape) -> Tensor:
        """The scales come last, as in the kernel's epilogue."""
        data, scales = parts
        return self.matmul(x, data.to(exact_dtype(x.dtype))) * scales


class WeightOnlyFp8(Rowwise):
    scheme, version = "w8a16", 2

    @property
    def header(self) -> dict[str, Any]:
        return {"form": self.name}


_INT8 = Part("data", torch.int8, padded_rows=True), Part("scales", torch.float32)
_FP8 = Part("data", torch.float8_e4m3fn, padded_rows=True), Part("scales", torch.float32)
W8A16 = Rowwise("w8a16", _INT8, Dequantised())
W8A16_FP8 = WeightOnlyFp8("w8a16 (e4m3)", _FP8, Dequantised())
W8A8 = Rowwise("w8a8", _INT8, Int8())
FP8 = Rowwise("fp8", _FP8, Fp8(promote=True), fast_policy=Fp8())
