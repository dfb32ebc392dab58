"""`wl.quantize`, `wl.sparsify`, and the public handles that they return."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor

from warploom.formats.block_sparse import BLOCK_SPARSE
from warploom.formats.chunks import check_finite, refuse
from warploom.formats.format import WeightFormat
from warploom.formats.four_bit import FourBit
from warploom.formats.given import DATA_DTYPES, given, group_size
from warploom.formats.packed import PackedWeight
from warploom.formats.quantized import QuantizedFormat
from warploom.formats.registry import QUANTIZED, quantized_format
from warploom.formats.repack import rounded
from warploom.formats.tensor import PackedTensor, dense_of, packed_of
from warploom.formats.two_four import TWO_FOUR
from warploom.runtime.checks import FLOATS, check_axes, check_matrix_extents, check_tensor
from warploom.torch_private.pytree import GetAttrKey, register_pytree_node
from warploom.torch_private.tracing import being_traced, readable

_SCALE_DTYPES = (*FLOATS, torch.float8_e8m0fnu, torch.float8_e4m3fn, torch.float8_e5m2)


class Handle:
    """The documented members of a PackedWeight. It is no tensor, since `.data` must not mean the 8-bit values there."""

    _packed: PackedWeight

    def __init_subclass__(cls) -> None:
        """torch.load then reads one, and torch.export takes one as an argument."""
        torch.serialization.add_safe_globals([cls])
        register_pytree_node(
            cls,
            lambda handle: ([handle._packed], None),
            lambda children, _: wrap(*children),
            serialized_type_name=f"warploom.{cls.__name__}",
            flatten_with_keys_fn=lambda handle: ([(GetAttrKey("_packed"), handle._packed)], None),
        )

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._packed.shape)

    @property
    def device(self) -> torch.device:
        return self._packed.device

    @property
    def nbytes(self) -> int:
        """Of the values, and of their scales or indices."""
        return self._packed.nbytes

    def to(self, device: torch.device | str | int, *, copy: bool = False) -> Self:
        """This weight on a device. It shares its memory if it is there already, unless `copy` is set."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"{type(self).__name__}.to takes a device, not {device!r}")
        return wrap(self._packed.to(device, copy=copy))


def _refuse_four_bit_options(scheme: str, **options: Any) -> None:
    for name, option in options.items():
        if option is not None:
            raise TypeError(f"{name} was given, but is only for the four-bit schemes, and not for {scheme}")


def _eight_bit(format: QuantizedFormat, data: Tensor, scales: Tensor) -> PackedWeight:
    alike = {
        each.parts[0].dtype: each for each in QUANTIZED if (each.scheme, each.block) == (format.scheme, format.block)
    }
    _check_matrices("data", data, tuple(alike))
    check_tensor("scales", scales, _SCALE_DTYPES, data.device, "data")
    format, shape, given = alike[data.dtype], tuple(data.shape), scales.detach()
    scales = format.broadcast_scales(given.float(), shape)
    if scales.shape != (wanted := format.shapes(shape, data)[1]):
        blocks = [each.block for each in QUANTIZED if each.block and each.shapes(shape, data)[1] == given.shape]
        hint = f"; for block scales pass block={blocks[0]}" if blocks else ""
        meaning = f"{format.block[0]} x {format.block[1]} block" if format.block else "row"
        wrong = f"scales has shape {list(given.shape)}, but must be {list(wanted)}"
        raise ValueError(f"{wrong} (one for each {meaning} of data){hint}")
    if being_traced((data, given)):
        return PackedWeight(format, (data.detach(), scales.contiguous()), shape)
    if readable(data) and given.dtype is torch.float64:
        check_finite("scales", given)
        refuse("scales", given, lambda chunk: chunk.float() != chunk, "which fp32 cannot hold; pass scales.float()")
    packed = PackedWeight(format, (data.detach(), scales), shape).validated()
    return packed.to(data.device, copy=given.dtype is not torch.float32)


class QuantizedWeight(Handle):
    """A checkpoint's own values and scales, which stand for `(data - zeros) * scales`. No value is changed.

    data: [N, K] or [experts, N, K]. int8 for "w8a16" and "w8a8"; float8_e4m3fn for "fp8" and "w8a16". For "w4a16" and
        "mxfp4", uint8 from 0 to 15, or int32 [N, K / 8] with eight in each, the lowest bits first.
    scales: after any experts. In 8 bits: [N], [N, 1] or one for each matrix, in a floating-point dtype that fp32 holds
        exactly. "w4a16": [N, groups] in fp16, bf16 or fp32. "mxfp4": [N, ceil(K / 32)] in e8m0, or its bits in uint8.
    scheme: as for `wl.quantize`.
    block: (128, 128), for "fp8" with a scale for each such block: [ceil(N / 128), ceil(K / 128)].
    group: which "w4a16" needs, as for `wl.quantize`.
    zeros: for "w4a16", integers from 0 to 15 in the shape of scales. By default all are 8.
    g_idx: integers [K] or [experts, K], on any device: each column's group, as in GPTQ's activation order.

    Four-bit values are always repacked. Others are shared, with their scales, if data's rows are contiguous and start
    at multiples of 16 bytes, and scales is aligned, contiguous fp32 in its full shape. Otherwise both are copied.
    """

    def __init__(
        self,
        data: Tensor,
        scales: Tensor,
        scheme: str,
        *,
        block: Sequence[int] | None = None,
        group: int | None = None,
        zeros: Tensor | None = None,
        g_idx: Tensor | None = None,
    ) -> None:
        format = quantized_format(scheme, block)
        if isinstance(format, FourBit):
            _check_matrices("data", data, DATA_DTYPES)
            self._packed = PackedWeight.from_source(given(format, data, scales, group, zeros, g_idx))
        else:
            _refuse_four_bit_options(scheme, group=group, zeros=zeros, g_idx=g_idx)
            self._packed = _eight_bit(format, data, scales)

    @property
    def _format(self) -> QuantizedFormat:
        assert isinstance(self._packed.format, QuantizedFormat)
        return self._packed.format

    def _argument(self, name: str) -> Any:
        return self._format.argument(name, self._packed.parts, self._packed.shape)

    @property
    def data(self) -> Tensor:
        """Four-bit values come as a new uint8 tensor, with one in each element."""
        return self._argument("data")

    @property
    def scales(self) -> Tensor:
        """One for each row or block, in fp32, or a new tensor with one for each stored group."""
        return self._argument("scales")

    @property
    def zeros(self) -> Tensor | None:
        return self._argument("zeros")

    @property
    def g_idx(self) -> Tensor | None:
        """Each column's stored group, unless the groups are runs of columns."""
        return self._argument("g_idx")

    @property
    def scheme(self) -> str:
        return self._format.scheme

    @property
    def block(self) -> tuple[int, int] | None:
        return self._format.block

    @property
    def group(self) -> int | None:
        """As stored: 32, 64 or 128. A longer group is several of these, which repeat its scale."""
        return self._format.group if isinstance(self._format, FourBit) else None

    def __repr__(self) -> str:
        kind = f"{self.scheme}, block={self.block}" if self.block else self._format.name
        return f"QuantizedWeight({kind}, shape={list(self.shape)}, device={self.device})"

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """What it stands for, as a new dense tensor of `dtype`."""
        if dtype not in FLOATS:
            raise TypeError(f"dtype is {dtype!r}, but must be {' or '.join(map(str, FLOATS))}")
        return self._packed.dequantize(dtype)


class SparseWeight(Handle):
    """What `wl.sparsify` returns."""

    @property
    def dtype(self) -> torch.dtype:
        return self._packed.parts[0].dtype

    def __repr__(self) -> str:
        name = self._packed.format.name
        return f"SparseWeight({name}, shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def to_dense(self) -> Tensor:
        """The weight with its zeros again, as a new tensor."""
        return self._packed.dequantize(self.dtype)


def wrap(packed: PackedWeight) -> Any:
    handle = object.__new__(QuantizedWeight if isinstance(packed.format, QuantizedFormat) else SparseWeight)
    handle._packed = packed
    return handle


def unwrap(weight: Any) -> Any:
    """The PackedWeight that a caller's argument holds. Anything else is left for the checks to judge."""
    if isinstance(weight, Handle):
        return weight._packed
    return packed_of(weight) if isinstance(weight, PackedTensor) and not weight.transposed else weight


def _check_matrices(name: str, tensor: Any, dtypes: Sequence[Any]) -> None:
    check_tensor(name, tensor, dtypes)
    if tensor.dim() not in (2, 3):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be [N, K] or [experts, N, K]")
    check_matrix_extents(name, tensor)


def _pack(weight: Tensor, format: WeightFormat) -> Any:
    return wrap(PackedWeight(format, format.pack(dense_of(weight.detach())), tuple(weight.shape)))


def quantize(weight: Tensor, scheme: str, *, group: int | None = None) -> QuantizedWeight:
    """A snapshot of a weight in 8 or 4 bits, rounded to the nearest.

    weight: floating-point [N, K] or [experts, N, K], on any device. NaN and infinity are refused.
    scheme: "w8a16" is INT8 weights times 16-bit activations. "w8a8" and "fp8" are INT8 or FP8 (e4m3) weights, and
        activations that each call quantises likewise, row by row. These have an fp32 scale for each row. "w4a16" is
        INT4, with a 16-bit scale and a zero point for each group. "mxfp4" is FP4, with a power of two for each 32.
    group: for "w4a16", the columns that share a scale: 128 by default, any multiple of 32, or -1 for a whole row.
    """
    format = quantized_format(scheme)
    _check_matrices("weight", weight, FLOATS)
    if isinstance(format, FourBit):
        return wrap(PackedWeight.from_source(rounded(dense_of(weight.detach()), format, group_size(format, group))))
    _refuse_four_bit_options(scheme, group=group)
    return _pack(weight, format)


def _sparse_format(pattern: Any, is_bsr: bool) -> WeightFormat:
    if isinstance(pattern, str) and pattern == "2:4":
        return TWO_FOUR
    is_shape = isinstance(pattern, tuple | list) and len(pattern) == 2
    if (pattern is None and is_bsr) or (is_shape and all(isinstance(n, Integral) and int(n) > 0 for n in pattern)):
        return BLOCK_SPARSE
    raise ValueError(f"pattern is {pattern!r}, but must be '2:4' or a block shape such as (128, 128)")


def _check_bsr(weight: Tensor) -> None:
    """PyTorch does not, unless it is asked to."""
    starts, columns, values = weight.crow_indices().cpu(), weight.col_indices().cpu(), weight.values()
    if values.dim() != 3:
        raise ValueError(f"weight's blocks have shape {list(values.shape[1:])}, but must be matrices")
    down, across = (size // max(1, block) for size, block in zip(weight.shape, values.shape[1:], strict=True))
    whole = (down * values.shape[1], across * values.shape[2]) == weight.shape and len(starts) == down + 1
    if not whole or starts[0] != 0 or (starts.diff() < 0).any() or not starts[-1] == len(columns) == len(values):
        raise ValueError(f"weight.crow_indices() does not share out its {len(values)} blocks among its rows")
    refuse("weight.col_indices()", columns, lambda i: (i < 0) | (i >= across), f"but must be from 0 to {across - 1}")


def sparsify(weight: Tensor, pattern: str | Sequence[int] | None = None) -> SparseWeight:
    """A snapshot of a weight without the zeros that are in it. Nothing is pruned.

    weight: [N, K] in the dtype that x will have: dense, or a PyTorch BSR tensor, which needs no pattern.
    pattern: "2:4", for at most two non-zeros in each four along K, or a block shape such as (128, 128). Whatever the
        shape, each tile of 128 rows by 64 columns that holds a non-zero is kept.
    """
    is_bsr = isinstance(weight, Tensor) and weight.layout is torch.sparse_bsr
    check_tensor("weight", weight.values() if is_bsr else weight, FLOATS)
    check_axes("weight", weight, "N", "K")
    check_matrix_extents("weight", weight)
    format = _sparse_format(pattern, is_bsr)
    if is_bsr and not weight.is_meta:
        _check_bsr(weight.detach())
    return _pack(weight, format)
