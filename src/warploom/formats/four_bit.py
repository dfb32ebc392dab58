"""INT4 and MXFP4: what the stored parts mean, and how a weight is rounded to them. repack.py makes the parts.

The parts are data, scales, any zero points and any order, laid out as nibbles.py says. Each stored group is a run of
32, 64 or 128 stored columns. Where a weight's own groups are not such runs, as in GPTQ's activation order, its columns
are stored group by group, and `order` says which each stored column is. Padding is -1 there.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from warploom.formats import nibbles
from warploom.formats.chunks import check_finite, refuse
from warploom.formats.format import ROWS, Part, Parts, Shape, View
from warploom.formats.nibbles import LARGEST, STRIP, UNIT, UNIT_BYTES
from warploom.formats.quantized import QuantizedFormat
from warploom.gemm.policies import operand_b
from warploom.runtime.integers import ceil_div
from warploom.runtime.precision import exact_dtype

GROUPS = 128, 64, 32  # that are stored
SYMMETRIC_ZERO = 8
_E8M0_BIAS, _E8M0_NAN = 127, 255
_E2M1_SIGN = 8


class Rows(NamedTuple):
    """Some of a weight's, as a checkpoint has them."""

    values: Tensor  # uint8 [rows, K]
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None = None  # uint8, likewise


def places_of(order: Tensor, columns: int) -> Tensor:
    """Where each of the weight's columns is stored."""
    stored = torch.arange(order.shape[-1], device=order.device).expand(order.shape)
    return stored.new_zeros(*order.shape[:-1], 1 + columns).scatter(-1, order.long() + 1, stored)[..., 1:]


@dataclass(frozen=True, eq=False, kw_only=True)
class FourBit(QuantizedFormat):
    group: int
    zeros: bool = False
    ordered: bool = False

    version = 2

    @property
    def granularity(self) -> tuple[int, int | None]:  # type: ignore[override]
        return STRIP, None if self.ordered else max(UNIT, self.group)

    @property
    def header(self) -> dict[str, Any]:
        return {"form": self.scheme, "group": self.group, "zeros": self.zeros, "ordered": self.ordered}

    @abstractmethod
    def round(self, groups: Tensor) -> Rows:
        """Finite [rows, groups, size] to the nearest values, which keep that shape."""

    @abstractmethod
    def decode(self, values: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
        """What the values stand for. The others broadcast against them."""

    @abstractmethod
    def check_groups(self, scales: Tensor, zeros: Tensor | None) -> None:
        """In whatever layout."""

    def stored_shapes(self, shape: Shape, depth: int) -> list[Shape]:
        """Of the parts, for so many stored columns."""
        *experts, rows, _ = shape
        strips = *experts, ceil_div(rows, STRIP)
        data, groups = (*strips, ceil_div(depth, UNIT) * UNIT_BYTES), (*strips, ceil_div(depth, self.group) * STRIP)
        return [data, groups, *[groups] * self.zeros, *[(*experts, depth)] * self.ordered]

    def shapes(self, shape: Shape, values: Tensor) -> Sequence[Shape]:
        stored = values.shape[-1] // UNIT_BYTES * UNIT if self.ordered and values.dim() else 0
        return self.stored_shapes(shape, max(stored, shape[-1]))

    def validate(self, parts: Parts, shape: Shape) -> None:
        self.check_groups(parts[1], parts[2] if self.zeros else None)
        if self.ordered:
            order, columns = parts[-1], shape[-1]
            wanted = torch.arange(columns - order.shape[-1], columns, device=order.device).clamp_(min=-1)
            if order.shape[-1] % UNIT or (order.sort().values != wanted).any():
                raise ValueError(f"order must fill whole units, and name each of the {columns} columns once")

    def pack(self, weight: Tensor) -> Parts:
        raise ValueError("the groups decide a four-bit weight's format: see wl.quantize")

    def narrow(self, parts: Sequence[View], axis: int, start: int, length: int) -> tuple[View, ...]:
        if axis == ROWS:
            strips = start // STRIP, ceil_div(length, STRIP)
            cut = len(parts) - self.ordered
            return *(part.narrow(ROWS, *strips) for part in parts[:cut]), *parts[cut:]
        data, *others = parts
        groups = start // self.group * STRIP, ceil_div(length, self.group) * STRIP
        data = data.narrow(-1, start // UNIT * UNIT_BYTES, ceil_div(length, UNIT) * UNIT_BYTES)
        return data, *(part.narrow(-1, *groups) for part in others)

    def stored_rows(self, parts: Sequence[Tensor], rows: slice) -> Rows:
        """In the stored order of their columns, with its padding."""
        data, *groups = parts[: 2 + self.zeros]
        unpacked = nibbles.unpack_values(data), *map(nibbles.unpack_groups, groups)
        return Rows(*(each[..., rows, :] for each in unpacked))

    def own_columns(self, stored: Tensor, parts: Sequence[Tensor], columns: int) -> Tensor:
        """Rows of stored columns, in the weight's order."""
        if not self.ordered:
            return stored[..., :columns]
        return stored.gather(-1, places_of(parts[-1], columns)[..., None, :].expand(*stored.shape[:-1], columns))

    def argument(self, name: str, parts: Parts, shape: Shape) -> Tensor | None:
        if name == "g_idx":
            return places_of(parts[-1], shape[-1]) // self.group if self.ordered else None
        if name == "data":
            stored = self.own_columns(nibbles.unpack_values(parts[0]), parts, shape[-1])
        elif name == "scales" or self.zeros:
            stored = nibbles.unpack_groups(parts[1 if name == "scales" else 2])
        else:
            return None
        return stored[..., : shape[ROWS], :].clone(memory_format=torch.contiguous_format)

    def dequantize(self, parts: Parts, shape: Shape, dtype: torch.dtype) -> Tensor:
        values, scales, zeros = self.stored_rows(parts, slice(shape[ROWS]))
        values = pad(values, (0, scales.shape[-1] * self.group - values.shape[-1])).unflatten(-1, (-1, self.group))
        dense = self.decode(values, scales[..., None], zeros if zeros is None else zeros[..., None], dtype)
        return self.own_columns(dense.flatten(-2), parts, shape[-1])

    def multiply(self, x: Tensor, parts: Parts, shape: Shape) -> Tensor:
        """The weight rounds to x's dtype, as in the kernel's registers."""
        return self.matmul(x, self.unpack(parts, shape, x.dtype).to(exact_dtype(x.dtype)))


class Int4(FourBit):
    """(value - zero) * scale."""

    scheme = "w4a16"

    def round(self, groups: Tensor) -> Rows:
        """The zero point is one of the values, so a group's range takes in 0."""
        least, most = groups.amin(-1).double(), groups.amax(-1).double()
        low, dtype = least.clamp(max=0), groups.dtype if groups.element_size() == 2 else torch.bfloat16
        # By a tensor, because on a GPU PyTorch divides by a number through its reciprocal.
        spaced = (most.clamp(min=0) - low) / most.new_full((), LARGEST)
        scales = _rounded_up(torch.where(least == most, most.abs(), spaced).clamp_(max=torch.finfo(dtype).max), dtype)
        steps = scales.float().masked_fill_(scales == 0, 1)[..., None]
        zeros = (-low[..., None] / steps).round_().float()
        reach = (torch.finfo(dtype).max / steps.double()).floor_().float()  # beyond which a weight would be infinite
        values = (groups.float() / steps).round_().clamp_((-zeros).maximum(-reach), (LARGEST - zeros).minimum(reach))
        return Rows(values.add_(zeros).to(torch.uint8), scales, zeros[..., 0].to(torch.uint8))

    def decode(self, values: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
        return values.to(dtype).sub_(SYMMETRIC_ZERO if zeros is None else zeros).mul_(scales)

    def check_groups(self, scales: Tensor, zeros: Tensor | None) -> None:
        check_finite("scales", scales)
        if zeros is not None:
            check_nibbles("zeros", zeros)


class Mxfp4(FourBit):
    """An e2m1 value times 2 ** (scale - 127)."""

    scheme = "mxfp4"

    def round(self, groups: Tensor) -> Rows:
        """A group's largest magnitude comes to lie from 3.5 to 7, of which the values reach 6."""
        sizes = groups.float().abs()
        fractions, exponents = sizes.amax(-1).frexp()
        highest = math.frexp(min(torch.finfo(groups.dtype).max, torch.finfo(torch.float32).max))[1]
        exponents = (exponents + (fractions >= 7 / 8)).clamp_(max=highest) - 3
        scales = (exponents + _E8M0_BIAS).clamp_(min=0).to(torch.uint8)
        sizes = sizes / _powers(scales)[..., None]
        # The magnitudes step by halves up to 2, by ones up to 4, and then by twos.
        codes = (sizes * 2).round_().minimum(sizes.round() + 2).minimum((sizes / 2).round_() + 4).clamp_(max=7)
        return Rows(codes.to(torch.uint8).add_(groups < 0, alpha=_E2M1_SIGN), scales)

    def decode(self, values: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
        """e2m1's bits are fp16's sign, last two of the exponent and first of the fraction, but for 14 in the bias."""
        halves = (values.short() << 9 & 0x0E00 | values.short() >> 3 << 15).view(torch.float16)
        return halves.to(dtype).mul_(2**14).mul_(_powers(scales))

    def check_groups(self, scales: Tensor, zeros: Tensor | None) -> None:
        refuse("scales", scales, lambda chunk: chunk == _E8M0_NAN, "which is NaN in e8m0")


def check_nibbles(name: str, tensor: Tensor) -> None:
    refuse(name, tensor, lambda chunk: chunk >> 4 != 0, f"but must be from 0 to {LARGEST}")


def _rounded_up(sizes: Tensor, dtype: torch.dtype) -> Tensor:
    """To 16 bits, in which the next number has the next bits."""
    nearest = sizes.to(dtype)
    return (nearest.view(torch.int16) + (nearest < sizes)).view(dtype)


def _powers(scales: Tensor) -> Tensor:
    """e8m0 is fp32's exponent, but that its 0 is a power of two too."""
    return (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)


_DATA, _ZEROS = (Part(name, torch.uint8, padded_rows=True) for name in ("data", "zeros"))
_ORDER = Part("order", torch.int32)


def _int4(group: int, zeros: bool, ordered: bool) -> Int4:
    name = f"w4a16 (group {group}{', zero points' * zeros}{', activation order' * ordered})"
    scales = Part("scales", torch.bfloat16, padded_rows=True, other_dtypes=(torch.float16, torch.float32))
    parts, policy = (_DATA, scales, *[_ZEROS] * zeros, *[_ORDER] * ordered), operand_b.Int4(group=group, zeros=zeros)
    return Int4(name, parts, policy, group=group, zeros=zeros, ordered=ordered)


def _mxfp4(ordered: bool) -> Mxfp4:
    parts = _DATA, Part("scales", torch.uint8, padded_rows=True), *[_ORDER] * ordered
    return Mxfp4(f"mxfp4{' (activation order)' * ordered}", parts, operand_b.Mxfp4(), group=32, ordered=ordered)


# Each scheme's usual format comes first.
FOUR_BIT: list[FourBit] = [
    *(_int4(group, zeros, ordered) for ordered, zeros, group in product((False, True), (True, False), GROUPS)),
    *map(_mxfp4, (False, True)),
]
