"""A tensor's place in memory without the tensor: what plans are made from."""

import math
from typing import NamedTuple

import torch

from warploom.runtime.integers import ceil_div

VECTOR_BYTES = 16  # the widest access of a thread, and the alignment that TMA asks of addresses and strides
VECTOR = 8  # 16-bit elements in one


def row_pitch(width: int, dtype: torch.dtype) -> int:
    """The fewest elements that hold a row and that TMA can step by."""
    whole = VECTOR_BYTES // dtype.itemsize
    return max(1, ceil_div(width, whole)) * whole


class Layout(NamedTuple):
    slot: int  # which of a call's addresses the tensor starts from
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int = 0  # of that address, in bytes past a multiple of VECTOR_BYTES
    offset: int = 0  # bytes from that address

    @classmethod
    def of(cls, tensor: torch.Tensor, slot: int) -> "Layout":
        # Away from the GPU, suppose that the storage would be aligned there, as the CUDA allocator's always is.
        start = tensor.data_ptr() if tensor.is_cuda else int(tensor.storage_offset()) * tensor.element_size()
        return cls(slot, tuple(tensor.shape), tensor.stride(), tensor.dtype, start % VECTOR_BYTES)

    @classmethod
    def dense(cls, slot: int, shape: tuple[int, ...], dtype: torch.dtype) -> "Layout":
        return cls(slot, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def nbytes(self) -> int:
        """Counting a broadcast element once."""
        return self.dtype.itemsize * math.prod(n for n, stride in zip(self.shape, self.strides, strict=True) if stride)

    def narrow(self, axis: int, start: int, length: int) -> "Layout":
        shape = list(self.shape)
        shape[axis] = length
        return self._replace(shape=tuple(shape), offset=self.offset + start * self.strides[axis] * self.dtype.itemsize)

    def view(self, dtype: torch.dtype) -> "Layout":
        """As Tensor.view, in a wider dtype."""
        ratio, (*outer, width) = dtype.itemsize // self.dtype.itemsize, self.shape
        strides = (*(stride // ratio for stride in self.strides[:-1]), 1)
        return self._replace(shape=(*outer, width // ratio), strides=strides, dtype=dtype)

    def transposed(self) -> "Layout":
        """With its last two axes swapped."""
        shape, strides = ((*each[:-2], *each[:-3:-1]) for each in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def expand(self, shape: tuple[int, ...]) -> "Layout":
        kept = tuple(stride if size != 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(kept)) + kept)

    def row_axes(self) -> list[tuple[int, int]]:
        """The (size, stride) of all axes but the last, innermost first, merged where they can be. Never empty."""
        axes: list[tuple[int, int]] = []
        for size, stride in zip(self.shape[-2::-1], self.strides[-2::-1], strict=True):
            if axes and stride == axes[-1][0] * axes[-1][1]:
                axes[-1] = (axes[-1][0] * size, axes[-1][1])
            elif size != 1:
                axes.append((size, stride))
        return axes or [(1, 0)]

    def rows_aligned(self, nbytes: int) -> bool:
        """Whether every row is contiguous and starts at a multiple of nbytes."""
        starts = [self.misalignment + self.offset, *(stride * self.dtype.itemsize for _, stride in self.row_axes())]
        return (self.strides[-1] == 1 or self.shape[-1] == 1) and all(start % nbytes == 0 for start in starts)

    def whole_vectors(self, elements: int) -> bool:
        """Whether rows divide into aligned runs of so many elements."""
        return self.shape[-1] % elements == 0 and self.rows_aligned(min(elements * self.dtype.itemsize, VECTOR_BYTES))
