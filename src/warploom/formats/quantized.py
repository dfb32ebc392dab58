"""What the quantised formats share: values times scales, and activations that a call may quantise too."""

from abc import abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from warploom.formats.chunks import check_finite, chunks, refuse
from warploom.formats.format import ROWS, Parts, Shape, WeightFormat
from warploom.gemm.policies.operand_b import LARGEST
from warploom.runtime.precision import exact_dtype
from warploom.torch_private.tracing import being_traced

_LEAST_SCALE = 2.0**-126
_E4M3_NAN = 0x7F  # all the bits but the sign


def quantize_rows(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Values of `dtype` and an fp32 scale for each row. A row that is not finite gets a scale that is not."""
    rows, largest = rows.float(), LARGEST[dtype]
    peaks = rows.abs().amax(-1) if rows.shape[-1] else rows.new_zeros(rows.shape[:-1])
    # By a tensor, because on a GPU PyTorch divides by a number through its reciprocal.
    scales = (peaks / torch.full_like(peaks, largest)).clamp_(min=_LEAST_SCALE)
    values = (rows / scales[..., None]).nan_to_num_().clamp_(-largest, largest)
    return (values.round_() if dtype is torch.int8 else values).to(dtype), scales


class QuantizedFormat(WeightFormat):
    """Its parts begin with the values and the scales. In each, the rows come first, after any experts."""

    stacks = True
    granularity: ClassVar[tuple[int, int]]
    block: ClassVar[tuple[int, int] | None] = None  # as wl.QuantizedWeight takes it

    @property
    def scheme(self) -> str:
        return self.name

    @property
    def header(self) -> dict[str, Any]:
        return {"form": self.scheme, "block_scales": self.block is not None}

    @abstractmethod
    def dequantize(self, parts: Parts, shape: Shape, dtype: torch.dtype) -> Tensor:
        """All at once, in fp32 or fp64."""

    def broadcast_scales(self, scales: Tensor, shape: Shape) -> Tensor:
        """A view of a checkpoint's scales in the shape that is stored, if they may come in another."""
        return scales

    def argument(self, name: str, parts: Parts, shape: Shape) -> Tensor | None:
        """The tensor of that name from which wl.QuantizedWeight would make these parts."""
        return dict(zip(("data", "scales"), parts, strict=False)).get(name)

    def validate(self, parts: Parts, shape: Shape) -> None:
        check_finite("scales", parts[1])
        if parts[0].dtype is torch.float8_e4m3fn:
            refuse(
                "data", parts[0], lambda chunk: chunk.view(torch.uint8) & _E4M3_NAN == _E4M3_NAN, "but must be finite"
            )

    def unpack(self, parts: Parts, shape: Shape, dtype: torch.dtype) -> Tensor:
        exact = torch.promote_types(dtype, torch.float32)
        if parts[0].is_meta or being_traced(parts):
            return self.dequantize(parts, shape, exact).to(dtype).contiguous()
        dense = parts[0].new_empty(shape, dtype=dtype)
        for *expert, rows in chunks(shape, self.granularity[ROWS]):
            height = rows.stop - rows.start
            chunk = self.narrow([part[*expert, ...] for part in parts], ROWS, rows.start, height)
            dense[*expert, rows] = self.dequantize(chunk, (height, shape[-1]), exact)
        return dense

    def multiply(self, x: Tensor, parts: Parts, shape: Shape) -> Tensor:
        return self.matmul(x, self.unpack(parts, shape, exact_dtype(x.dtype)))

    def matmul(self, x: Tensor, matrix: Tensor) -> Tensor:
        """x @ matrix.T in the matrix's dtype, with x quantised first if the policy does that."""
        if self.policy.activations is None:
            return x.to(matrix.dtype) @ matrix.T
        values, scales = quantize_rows(x, self.policy.activations)
        return values.to(matrix.dtype) @ matrix.T * scales[..., None]
