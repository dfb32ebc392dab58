"""`wl.quantize` and `wl.QuantizedWeight`: 8-bit values, times a scale for each row or for each square block."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from warploom.formats.pieces import check_finite, pieces, refuse
from warploom.formats.stored import QUANTISED, Stored, empty_rows
from warploom.gemm.problem import LARGEST, SCALE_BLOCK, Form
from warploom.runtime.checks import FLOATS, check_matrix_extents, check_shape, check_tensor
from warploom.runtime.integers import ceil_div
from warploom.runtime.tracing import being_traced, readable

SCHEMES = tuple(QUANTISED)
_LEAST_SCALE = 2.0**-126
_SCALE_DTYPES = (*FLOATS, torch.float8_e8m0fnu, torch.float8_e4m3fn, torch.float8_e5m2)


def check_scheme(scheme: Any, name: str = "scheme") -> None:
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise ValueError(f"{name} is {scheme!r}, but must be one of {', '.join(SCHEMES)}")


def _check_matrices(name: str, tensor: Any, dtypes: Sequence[torch.dtype]) -> None:
    check_tensor(name, tensor, dtypes)
    if tensor.dim() not in (2, 3):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be [N, K] or [experts, N, K]")
    check_matrix_extents(name, tensor)


def quantize_rows(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Values of `dtype` and an fp32 scale for each row. A row that is not finite gets a scale that is not."""
    rows, largest = rows.float(), LARGEST[dtype]
    peaks = rows.abs().amax(-1) if rows.shape[-1] else rows.new_zeros(rows.shape[:-1])
    # By a tensor, because on a GPU PyTorch divides by a number through its reciprocal.
    scales = (peaks / torch.full_like(peaks, largest)).clamp_(min=_LEAST_SCALE)
    values = (rows / scales[..., None]).nan_to_num_().clamp_(-largest, largest)
    return (values.round_() if dtype is torch.int8 else values).to(dtype), scales


def scales_shape(shape: Sequence[int], block_scales: bool) -> tuple[int, ...]:
    *outer, rows, columns = shape
    return (*outer, ceil_div(rows, SCALE_BLOCK), ceil_div(columns, SCALE_BLOCK)) if block_scales else (*outer, rows)


def _check_block(block: Any, scheme: str) -> None:
    if not isinstance(block, tuple | list) or tuple(block) != (SCALE_BLOCK, SCALE_BLOCK):
        raise ValueError(f"block is {block!r}, but must be None or ({SCALE_BLOCK}, {SCALE_BLOCK})")
    if scheme != "fp8":
        raise ValueError(f"block scales need the scheme fp8, not {scheme}")


def _spread(scales: Tensor, shape: tuple[int, ...], block_scales: bool) -> Tensor:
    """A checkpoint's scales, expanded to the shape that is stored."""
    given, wanted, outer = tuple(scales.shape), scales_shape(shape, block_scales), shape[:-2]
    if given == wanted:
        return scales
    if block_scales:
        reason = f"{list(wanted)} (one for each {SCALE_BLOCK} x {SCALE_BLOCK} block of data)"
    elif given == (*wanted, 1):
        return scales[..., 0]
    elif scales.numel() == 1:
        return scales.reshape(()).expand(wanted)
    elif outer and given in (outer, (*outer, 1), (*outer, 1, 1)):
        return scales.reshape(*outer, 1).expand(wanted)
    else:
        reason = f"{list(wanted)} or {[*wanted, 1]} (one for each row of data), or one for each matrix"
        if given == scales_shape(shape, True):
            reason += f"; for block scales pass block=({SCALE_BLOCK}, {SCALE_BLOCK})"
    raise ValueError(f"scales has shape {list(given)}, but must be {reason}")


def _check_values(data: Tensor, scales: Tensor) -> None:
    check_finite("scales", scales)
    if scales.dtype is torch.float64:
        refuse("scales", scales, lambda piece: piece.float() != piece, "which fp32 cannot hold; pass scales.float()")
    if data.dtype is not torch.int8:
        refuse("data", data, lambda piece: piece.view(torch.uint8) & 0x7F == 0x7F, "but must be finite")


class QuantizedWeight(Stored, exported_as="warploom.QuantizedWeight"):
    """A checkpoint's own 8-bit values and scales, which stand for `data * scales`.

    data: [N, K] or [experts, N, K]; int8 for "w8a16" and "w8a8", float8_e4m3fn for "fp8".
    scales: one for each row, or for each matrix; or with block=(128, 128) one for each such block.
    Both are shared where the kernels can read them as they lie, and otherwise copied. No value is changed.
    """

    def __init__(self, data: Tensor, scales: Tensor, scheme: str, *, block: Sequence[int] | None = None) -> None:
        check_scheme(scheme)
        if block is not None:
            _check_block(block, scheme)
        _check_matrices("data", data, (QUANTISED[scheme],))
        check_tensor("scales", scales, _SCALE_DTYPES, data.device, "data")
        self._form, self._shape = Form(scheme, block is not None), tuple(data.shape)
        self._data = data.detach()
        self._sides = (_spread(scales.detach().float(), self._shape, block is not None).contiguous(),)
        if readable(data):
            _check_values(data, scales)
        if not being_traced((data, scales)):
            vars(self).update(vars(self.to(data.device)))

    @property
    def data(self) -> Tensor:
        return self._data

    @property
    def scales(self) -> Tensor:
        """fp32: one for each row, or for each block."""
        return self._sides[0]

    @property
    def scheme(self) -> str:
        return self._form.kind

    @property
    def block(self) -> tuple[int, int] | None:
        return (SCALE_BLOCK, SCALE_BLOCK) if self._form.block_scales else None

    def __repr__(self) -> str:
        block = f", block={self.block}" if self.block else ""
        return f"QuantizedWeight({self.scheme}{block}, shape={list(self._shape)}, device={self.device})"

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """`data * scales`, as a new dense tensor."""
        if dtype not in FLOATS:
            raise TypeError(f"dtype is {dtype!r}, but must be {' or '.join(map(str, FLOATS))}")
        dense = self._data.new_empty(self._shape, dtype=dtype)
        exact = torch.promote_types(dtype, torch.float32)
        for *matrix, rows in () if dense.is_meta else pieces(self._shape):
            scales = self.scales[*matrix, ...]
            if self.block:
                scales = scales[torch.arange(rows.start, rows.stop, device=self.device) // SCALE_BLOCK]
                scales = scales.repeat_interleave(SCALE_BLOCK, -1)[:, : self._shape[-1]]
            else:
                scales = scales[rows, None]
            dense[*matrix, rows] = self._data[*matrix, rows].to(exact).mul_(scales)
        return dense

    def _verified(self) -> Self:
        check_shape("data", self._data, self._shape, "the weight's")
        return type(self)(self._data, self.scales, self.scheme, block=self.block)

    def _narrow(self, axis: int, start: int, length: int) -> Self:
        """As Tensor.narrow. It shares memory where it can; `.to(device, copy=True)` lets the whole go."""
        data, scales, axis = self._data.narrow(axis, start, length), self.scales, axis % len(self._shape)
        if self.block and axis >= len(self._shape) - 2:
            first, inside = divmod(start, SCALE_BLOCK)
            if inside and inside + length > SCALE_BLOCK:
                raise ValueError(f"a weight with block scales divides only at multiples of {SCALE_BLOCK}, not {start}")
            scales = scales.narrow(axis, first, ceil_div(length, SCALE_BLOCK))
        elif axis < scales.dim():
            scales = scales.narrow(axis, start, length)
        return self._of(self._form, data, [scales], data.shape).to(self.device)


def quantize(weight: Tensor, scheme: str) -> QuantizedWeight:
    """A snapshot of `weight`, [N, K] or [experts, N, K], in 8 bits with a scale for each row.

    "w8a16": INT8 weights times 16-bit activations.
    "w8a8", "fp8": INT8 or FP8 (e4m3) weights, and activations that each call quantises likewise, row by row.
    """
    check_scheme(scheme)
    _check_matrices("weight", weight, FLOATS)
    weight = weight.detach()
    data = empty_rows(weight.shape, QUANTISED[scheme], weight.device)
    scales = weight.new_empty(weight.shape[:-1], dtype=torch.float32)
    for index in () if weight.is_meta else pieces(weight.shape):
        data[index], scales[index] = quantize_rows(weight[index], data.dtype)
    if readable(weight) and not scales.isfinite().all():
        check_finite("weight", weight)
    return QuantizedWeight._of(Form(scheme), data, [scales], weight.shape)
