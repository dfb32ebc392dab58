"""Which tiles a block computes."""

from typing import NamedTuple

CLUSTERS = ((1, 1), (2, 1), (1, 2))  # tiles high and wide


class Schedule(NamedTuple):
    name: str  # in C++
    clusters: tuple[tuple[int, int], ...]


PERSISTENT = Schedule("Persistent", CLUSTERS)
GROUPED = Schedule("Grouped", ((1, 1), (1, 2)))  # tiles one above the other may be different experts'
BLOCK_SPARSE = Schedule("BlockSparse", ((1, 1), (2, 1)))  # tiles side by side may skip different blocks
