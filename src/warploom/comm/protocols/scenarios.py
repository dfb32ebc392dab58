"""What is run for each kernel. These are the bounds of the check."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import combinations

from warploom.comm.kernels.plan import SLICES
from warploom.comm.protocols.kernels import SLOTS
from warploom.comm.protocols.memory import Fault
from warploom.comm.protocols.run import Run, Scenario
from warploom.comm.protocols.world import DIRECT_KERNELS, KERNELS, LAMPORT_SIZE, Call, block_staging

WORLDS = (2, 3)


def _call(kernel: str, ranks: int, blocks: int, pieces: int, direct: tuple[int, ...] = (), root: int = 0) -> Call:
    """Each block takes so many whole pieces, rounds or loops, and the last block one vector more."""
    if kernel == "barrier":
        return Call(kernel, 0, 1)
    staging = block_staging(ranks, blocks)
    piece = {
        "one_shot": LAMPORT_SIZE // blocks,
        "ring": staging // SLOTS * SLICES * ranks,
        "reduce_scatter": staging // ranks,
        "all_to_all": staging // ranks,
    }.get(kernel, staging)
    return Call(
        kernel, blocks * pieces * piece + 1, blocks, direct * (kernel in DIRECT_KERNELS), root * (kernel == "broadcast")
    )


def repeated(kernel: str, ranks: int) -> Iterator[Scenario]:
    counts = range(ranks + 1 if kernel in DIRECT_KERNELS else 1)
    for direct in (chosen for count in counts for chosen in combinations(range(ranks), count)):
        others = tuple(rank for rank in range(ranks) if rank not in direct)
        shapes = (2, 2, direct), (1, 0, direct), (2, 0, others), (1, 1, direct), (2, 1, direct)
        yield Scenario(
            (tuple(_call(kernel, ranks, *shape, root=at % ranks) for at, shape in enumerate(shapes)),) * ranks
        )


def mixed(kernel: str, ranks: int) -> Iterator[Scenario]:
    for other in KERNELS:
        if other != kernel:
            shapes = (kernel, 2, ()), (other, 1, ()), (kernel, 2, (0,)), (other, 2, (1,))
            yield Scenario((tuple(_call(name, ranks, blocks, 1, direct) for name, blocks, direct in shapes),) * ranks)


def disagreeing(kernel: str, ranks: int) -> Iterator[Scenario]:
    usual = _call(kernel, ranks, 2, 0, (0,))
    odd = [_call(other, ranks, 1 + at % 2, 0) for at, other in enumerate(KERNELS) if other != kernel]
    odd += [usual._replace(size=4, blocks=blocks) for blocks in (1, 2) if kernel != "barrier"]
    odd += {"broadcast": [usual._replace(root=1)], "all_to_all": [usual._replace(surplus=1)]}.get(kernel, [])
    for at, call in enumerate(odd):
        yield Scenario(tuple((usual, call if rank == at % ranks else usual, usual) for rank in range(ranks)), doomed=1)
    for skipper in range(ranks):
        yield Scenario(tuple((usual,) * (1 if rank == skipper else 3) for rank in range(ranks)), doomed=1)
    yield Scenario(((usual, odd[0]), *[(usual, usual, odd[0])] * (ranks - 1)), doomed=1)


def stalling(kernel: str, ranks: int) -> Iterator[Scenario]:
    last, everyone = ranks - 1, tuple(range(ranks))
    calls = _call(kernel, ranks, 2 if ranks == 2 else 1, 1, (0,)), _call(kernel, ranks, 2, 0, everyone)
    for first in calls[: 2 if kernel in DIRECT_KERNELS else 1]:
        healthy = Run(Scenario(((first, calls[1]),) * ranks))
        with suppress(Fault):  # which the scenarios below will meet too
            healthy.run()
        for steps in range(healthy.steps[last] + 1):
            yield healthy.scenario._replace(stall=(last, steps))


FAMILIES: dict[Callable[[str, int], Iterator[Scenario]], str] = {
    repeated: "5 calls of up to 3 pieces on grids of 1 and 2 blocks, with each choice of direct ranks",
    mixed: "4 calls in turn with each other kernel, on grids of 1 and 2 blocks",
    disagreeing: "3 calls, of which one rank skips the second or makes a different one",
    stalling: "2 calls, with the last rank stopped at each step of the first until the others time out",
}
