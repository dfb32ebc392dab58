"""A convolution's window over a grid of voxels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from warploom.runtime.checks import whole
from warploom.runtime.integers import ceil_div

GRID = 2**30  # every coordinate is below this, so that one with padding and a window added is still an int32
MOST_TAPS = 4096
_STEP_LIMIT = 2**16  # of stride and padding

Triple = tuple[int, ...]  # z, y, x


class Window(NamedTuple):
    """Tap t of the output at o lies on the input at o * stride - padding + t, as in conv3d."""

    size: Triple
    stride: Triple
    padding: Triple
    shape: Triple | None

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def strided(self) -> bool:
        return self.stride != (1, 1, 1)

    @property
    def reach(self) -> Triple:
        """The most windows that can hold one voxel."""
        return tuple(ceil_div(size, stride) for size, stride in zip(self.size, self.stride, strict=True))

    @property
    def input_ends(self) -> Triple:
        return self.shape or (GRID,) * 3

    @property
    def output_ends(self) -> Triple:
        """Of a strided convolution."""
        if not self.shape:
            return (GRID + _STEP_LIMIT,) * 3
        axes = zip(self.shape, self.size, self.stride, self.padding, strict=True)
        return tuple((extent + 2 * padding - size) // stride + 1 for extent, size, stride, padding in axes)


def _triple(name: str, value: Any, least: int, below: int) -> Triple:
    if isinstance(value, np.ndarray | Tensor):  # a grid's shape is often worked out from the coordinates
        value = value.tolist()
    values = value if isinstance(value, Sequence) and not isinstance(value, str) else (value,)
    if len(values) not in (1, 3):
        raise ValueError(f"{name} has {len(values)} values, but must be one whole number, or three for z, y and x")
    return tuple(whole(name, item, least, below) for item in values) * (3 // len(values))


def window_of(kernel_size: Any, stride: Any, padding: Any, shape: Any) -> Window:
    """From `wl.voxel_map`'s arguments, checked."""
    size = _triple("kernel_size", kernel_size, 1, MOST_TAPS + 1)
    window = Window(
        size,
        _triple("stride", stride, 1, _STEP_LIMIT),
        tuple((each - 1) // 2 for each in size) if padding is None else _triple("padding", padding, 0, _STEP_LIMIT),
        None if shape is None else _triple("shape", shape, 1, GRID + 1),
    )
    if window.taps > MOST_TAPS:
        raise ValueError(f"kernel_size {list(size)} has {window.taps} taps, above the limit of {MOST_TAPS}")
    if window.strided and min(window.output_ends) < 1:
        grid = f"shape {list(window.input_ends)} with padding {list(window.padding)}"
        raise ValueError(f"kernel_size {list(size)} is larger than {grid}")
    return window
