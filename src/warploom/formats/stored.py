"""What quantised and sparse weights have in common: a form, its tensors, and the shape that they stand for."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils import _pytree

from warploom.gemm.problem import Form
from warploom.runtime.layout import VECTOR_BYTES, row_pitch

QUANTISED = {"w8a16": torch.int8, "w8a8": torch.int8, "fp8": torch.float8_e4m3fn}
_LEAVES = "_data", "_first_side", "_second_side"  # torch.export reaches each tensor by one attribute


def empty_rows(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """8-bit rows that each start where TMA can read."""
    pitch = row_pitch(shape[-1], dtype)
    make = torch.empty if pitch == shape[-1] else torch.zeros
    return make(*shape[:-1], pitch, dtype=torch.int8, device=device).view(dtype)[..., : shape[-1]]


def addressable(tensor: Tensor, padded_rows: bool = False) -> bool:
    """Whether a kernel can read it as it lies."""
    if (tensor.storage_offset() * tensor.element_size() if tensor.is_meta else tensor.data_ptr()) % VECTOR_BYTES:
        return False
    if not padded_rows:
        return tensor.is_contiguous()
    *outer, last = tensor.stride()
    least = tensor.shape[-1] if tensor.numel() else 0
    return last == 1 and all(stride >= least and stride % VECTOR_BYTES == 0 for stride in outer)


def _placed(tensor: Tensor, padded_rows: bool, device: torch.device, copy: bool) -> Tensor:
    if not copy and tensor.device == device and addressable(tensor, padded_rows):
        return tensor
    if padded_rows:
        return empty_rows(tensor.shape, tensor.dtype, device).copy_(tensor)
    return tensor.to(device, memory_format=torch.contiguous_format, copy=True)


class Stored:
    _form: Form
    _data: Tensor
    _sides: tuple[Tensor, ...]
    _shape: tuple[int, ...]

    def __init_subclass__(cls, *, exported_as: str | None = None) -> None:
        if exported_as:  # torch.export then takes one as an argument, and torch.load reads one
            torch.serialization.add_safe_globals([cls])
            _pytree.register_pytree_node(
                cls,
                cls._flatten,
                cls._unflatten,
                serialized_type_name=exported_as,
                flatten_with_keys_fn=cls._flatten_with_keys,
            )

    @classmethod
    def _of(cls, form: Form, data: Tensor, sides: Sequence[Tensor], shape: Sequence[int]) -> Self:
        """From parts that are known to be right."""
        weight = object.__new__(cls)
        weight._form, weight._data, weight._sides, weight._shape = form, data, tuple(sides), tuple(shape)
        return weight

    def _verified(self) -> Self:
        """Raises TypeError or ValueError unless the parts agree. Kernels trust them, so a file's are all checked."""
        raise NotImplementedError

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._shape)

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def nbytes(self) -> int:
        """Of the values, and of their scales or indices."""
        return sum(tensor.nbytes for tensor in (self._data, *self._sides))

    def to(self, device: torch.device | str | int, *, copy: bool = False) -> Self:
        """This weight on a device. It shares its memory if it is there already, unless `copy` is set."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"{type(self).__name__}.to takes a device, not {device!r}")
        device = torch.empty(0, device=device).device  # "cuda" has no index yet
        data = _placed(self._data, self._form.kind in QUANTISED, device, copy)
        return self._of(self._form, data, [_placed(side, False, device, copy) for side in self._sides], self._shape)

    def _flatten(self) -> tuple[list[Tensor], Any]:
        return [self._data, *self._sides], [self._form.kind, self._form.block_scales, *self._shape]

    def _flatten_with_keys(self) -> tuple[list[tuple[Any, Tensor]], Any]:
        tensors, context = self._flatten()
        return [(_pytree.GetAttrKey(name), tensor) for name, tensor in zip(_LEAVES, tensors, strict=False)], context

    @classmethod
    def _unflatten(cls, tensors: Any, context: Any) -> Self:
        (data, *sides), (kind, block_scales, *shape) = tensors, context
        return cls._of(Form(kind, block_scales), data, sides, shape)

    @property
    def _first_side(self) -> Tensor:
        return self._sides[0]

    @property
    def _second_side(self) -> Tensor:
        return self._sides[1]

    def __deepcopy__(self, memo: Any) -> Self:
        return self.to(self.device, copy=True)

    def __getstate__(self) -> Any:
        """Plain pickle cannot read a float8 tensor back."""
        (data, *sides), context = self._flatten()
        return context, data.view(torch.int8) if self._form.kind in QUANTISED else data, *sides

    def __setstate__(self, state: Any) -> None:
        context, data, *sides = state
        weight = self._unflatten([data.view(QUANTISED.get(context[0], data.dtype)), *sides], context)
        vars(self).update(vars(weight._verified()))
