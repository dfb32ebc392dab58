"""FP8 values [N, K], times an fp32 scale for each 128 x 128 block, as in DeepSeek's checkpoints."""

from collections.abc import Sequence

import torch
from torch import Tensor

from warploom.formats.format import COLUMNS, ROWS, Part, Parts, Shape, View
from warploom.formats.quantized import QuantizedFormat
from warploom.gemm.policies.operand_b import SCALE_BLOCK, BlockScaledFp8
from warploom.runtime.integers import ceil_div


class Blockwise(QuantizedFormat):
    scheme = "fp8"
    granularity = block = SCALE_BLOCK, SCALE_BLOCK

    def shapes(self, shape: Shape, values: Tensor) -> Sequence[Shape]:
        *experts, rows, columns = shape
        return shape, (*experts, ceil_div(rows, SCALE_BLOCK), ceil_div(columns, SCALE_BLOCK))

    def pack(self, weight: Tensor) -> Parts:
        raise ValueError("block scales come only from a checkpoint: see wl.QuantizedWeight")

    def dequantize(self, parts: Parts, shape: Shape, dtype: torch.dtype) -> Tensor:
        data, scales = parts
        for axis in ROWS, COLUMNS:
            scales = scales.repeat_interleave(SCALE_BLOCK, axis).narrow(axis, 0, data.shape[axis])
        return data.to(dtype).mul_(scales)

    def narrow(self, parts: Sequence[View], axis: int, start: int, length: int) -> tuple[View, ...]:
        data, scales = parts
        blocks = start // SCALE_BLOCK, ceil_div(length, SCALE_BLOCK)
        return data.narrow(axis, start, length), scales.narrow(axis, *blocks)


_PARTS = Part("data", torch.float8_e4m3fn, padded_rows=True), Part("scales", torch.float32)
FP8_BLOCKWISE = Blockwise("fp8 with block scales", _PARTS, BlockScaledFp8())
