"""A call and a rank in miniature. A datum names its call, rank and index, and a sum is the tuple of its terms."""

from functools import cache
from typing import NamedTuple

from warploom.comm.call import ALGORITHMS
from warploom.comm.kernels.plan import SLICES
from warploom.comm.kernels.workspace import HALVES
from warploom.comm.protocols.memory import SENTINEL, Cell, Flag, cells
from warploom.runtime.integers import ceil_div

MAX_BLOCKS = 2
LAMPORT_SIZE = MAX_BLOCKS  # vectors in one half, from one sender
DIRECT_KERNELS = ("two_shot", "reduce_scatter", "all_gather", "all_to_all", "broadcast")  # a rank may skip staging
KERNELS = (*ALGORITHMS, *DIRECT_KERNELS[1:], "barrier")


def block_staging(ranks: int, blocks: int) -> int:
    """On the largest grid, just enough for the ring's slots."""
    return ceil_div(2 * SLICES, ranks) * MAX_BLOCKS // blocks * ranks


def total(*terms: tuple) -> tuple:
    return tuple(sorted(sum(terms, ())))


def spelled(value: tuple) -> str:
    return " + ".join("vector {2} of rank {1} in call {0}".format(*term) if term else "junk" for term in value)


class Call(NamedTuple):
    kernel: str
    size: int  # vectors in the tensor, or in the largest part of it
    blocks: int
    direct: tuple[int, ...] = ()  # the ranks whose tensors peers access with no staging
    root: int = 0
    surplus: int = 0  # that this rank wrongly expects from rank 0, in an all-to-all

    def __str__(self) -> str:
        notes = [f"size {self.size}", f"grid {self.blocks}"]
        notes += [f"{key} {value}" for key in ("direct", "root", "surplus") if (value := getattr(self, key))]
        return f"{self.kernel}({', '.join(notes)})"

    def part(self, sender: int, reader: int) -> range:
        """Of the sender's input. Those of an all-to-all are uneven, and some are empty."""
        if self.kernel == "all_to_all":
            return range(reader * self.size, reader * self.size + self.size * ((sender + 2 * reader) % 3) // 2)
        first = reader * self.size if self.kernel == "reduce_scatter" else 0
        return range(first, first + self.size)


@cache
def result(call: Call, number: int, rank: int, ranks: int) -> list[tuple]:
    """What the rank's output must hold after the call."""
    if call.kernel in (*ALGORITHMS, "reduce_scatter"):
        return [total(*(((number, sender, i),) for sender in range(ranks))) for i in call.part(rank, rank)]
    senders = [call.root] if call.kernel == "broadcast" else range(ranks)
    return [((number, sender, i),) for sender in senders for i in call.part(sender, rank)]


class Flags:
    def __init__(self, owner: str, ranks: int) -> None:
        self.epoch, self.filled, self.freed = 0, Flag(f"{owner} filled"), Flag(f"{owner} freed")
        self.arrived = [Flag(f"{owner} arrived[{peer}]") for peer in range(ranks)]


class Rank:
    """Its workspace, and the tensors and outcome of the call that it is in."""

    input: list[Cell]
    output: list[Cell]
    overflows: frozenset
    poisoned: bool

    def __init__(self, rank: int, ranks: int) -> None:
        self.name = name = f"rank {rank}'s"
        self.flags = [Flags(f"{name} block {block}'s", ranks) for block in range(MAX_BLOCKS)]
        self.messages = cells(f"{name} flag messages", HALVES * MAX_BLOCKS * ranks, SENTINEL)
        self.lamport = cells(f"{name} Lamport buffer", HALVES * ranks * LAMPORT_SIZE, SENTINEL)
        self.staging = cells(f"{name} staging", block_staging(ranks, 1))
        self.calls, self.aborted = 0, False
        self.abort_pending = False  # a peer's store to the abort flag is on its way
