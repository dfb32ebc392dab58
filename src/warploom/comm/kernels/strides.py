"""A tensor's strides as tensor.cuh follows them."""

from typing import NamedTuple

import torch

from warploom.runtime.arguments import Address, Long, Record
from warploom.runtime.layout import Layout

MAX_AXES = 6


class Strides(NamedTuple):
    run: int = 0  # bytes that lie together
    axes: tuple[tuple[int, int], ...] = ()  # of such runs: (size, stride in bytes), innermost first; none if contiguous

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Strides":
        if tensor.is_contiguous():
            return CONTIGUOUS
        size = tensor.element_size()
        axes = Layout(0, (*tensor.shape, 1), (*tensor.stride(), 1), tensor.dtype).row_axes()
        run = axes.pop(0)[0] if axes[0][1] == 1 else 1
        return cls(run * size, tuple((count, stride * size) for count, stride in axes))

    def record(self, slot: int | None) -> Record:
        padded = self.axes + ((1, 0),) * (MAX_AXES - len(self.axes))
        return Record(
            "Tensor",
            data=Address(torch.uint8, slot),
            axes=len(self.axes),
            run=Long(self.run),
            sizes=[Long(count) for count, _ in padded],
            strides=[Long(stride) for _, stride in padded],
        )


CONTIGUOUS = Strides()
