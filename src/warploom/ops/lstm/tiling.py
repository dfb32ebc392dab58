"""How a layer's recurrence is laid on the GPU, and whether it should stay there at all."""

from typing import NamedTuple

from warploom.runtime.integers import ceil_div, round_up
from warploom.runtime.target import Target

GATES = 4
THREADS = 256
UNITS = 16  # of a block, whose gates then fill wgmma's 64 rows
COLUMNS = (8, 16, 32, 64)
SUMS_PITCH = GATES * UNITS + 4  # floats, so that a warp's accumulators fall in different banks
_GROUPS = 2
_MOST_HELD = 1024  # columns of the weight, which take 128 of a thread's registers


class Sizes(NamedTuple):
    batch: int
    hidden: int
    directions: int


class Tiling(NamedTuple):
    """Of resident.cuh. A job is one direction of `columns` sequences, and a gang of blocks runs it."""

    sizes: Sizes
    columns: int

    @property
    def depth(self) -> int:
        """The hidden size, padded so that each warpgroup has whole wgmmas."""
        return round_up(self.sizes.hidden, _GROUPS * UNITS)

    @property
    def held(self) -> int:
        return min(self.depth, _MOST_HELD)

    @property
    def gang_blocks(self) -> int:
        return self.depth // UNITS

    @property
    def jobs(self) -> int:
        return self.sizes.directions * ceil_div(self.sizes.batch, self.columns)

    @property
    def h_bytes(self) -> int:
        return 2 * self.depth * self.columns

    @property
    def in_flight(self) -> int:
        """Vectors of h that a thread asks for at once, as its registers allow."""
        return 16 if self.columns < COLUMNS[-1] else 8

    @property
    def shared_bytes(self) -> int:
        column_bytes, sums_bytes = 2 * GATES * UNITS, 4 * _GROUPS * self.columns * SUMS_PITCH
        return max(self.held * column_bytes, (self.depth - self.held) * column_bytes + self.h_bytes + sums_bytes)

    def gangs(self, target: Target) -> int:
        """A block has an SM to itself."""
        return min(self.jobs, target.sms // self.gang_blocks)

    def step_microseconds(self, target: Target) -> float:
        """An estimate: the trip through L2, h's bytes, the wgmmas and the cells, for each job of a gang."""
        one = 0.8 + self.h_bytes / 50e3 + self.depth * max(self.columns, 24) / 55e3 + self.columns / 150
        return ceil_div(self.jobs, self.gangs(target)) * one


def _stepwise_microseconds(sizes: Sizes, target: Target) -> float:
    """An estimate: two launches, the GEMM's arithmetic or its weight's bytes, and the cells' traffic."""
    weight, cells = GATES * sizes.hidden**2, sizes.batch * sizes.hidden
    mmas = 2 * weight * sizes.batch / (4.5e6 * target.tensor_rate * target.sms)
    gemm = max(mmas, 2e6 * weight / target.read_bandwidth)
    return sizes.directions * (6 + gemm + cells / (700 * target.sms))


def tilings(sizes: Sizes, target: Target) -> list[Tiling]:
    """Those that fit the GPU."""
    room = target.arch.sm_shared_bytes - target.arch.reserved_shared_bytes
    every = (Tiling(sizes, columns) for columns in COLUMNS)
    return [tiling for tiling in every if tiling.gangs(target) and tiling.shared_bytes <= room]


def choose(sizes: Sizes, target: Target) -> Tiling | None:
    """None for a GEMM and a cell kernel at each step."""
    best = min(tilings(sizes, target), key=lambda tiling: tiling.step_microseconds(target), default=None)
    return best if best and best.step_microseconds(target) < _stepwise_microseconds(sizes, target) else None
