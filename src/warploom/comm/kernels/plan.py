"""The launches of a collective call. Grids depend only on what all the ranks share."""

import math
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import torch

from warploom.comm.call import MOST_RANKS, OPS, OVERFLOWS, SUMMED, Call
from warploom.comm.faults import FAULTS
from warploom.comm.kernels import workspace
from warploom.comm.kernels.strides import CONTIGUOUS, Strides
from warploom.comm.kernels.workspace import MOST_BLOCKS, Workspace
from warploom.runtime.arguments import Address, Integer, Long, Number, Record
from warploom.runtime.integers import ceil_div
from warploom.runtime.layout import VECTOR_BYTES
from warploom.runtime.plan import Constants, Launch, assemble

STRANDS = 2
THREADS = {"barrier": 32, "ring": 512, None: 256}  # 256 take half an SM's registers, and leave room for the next kernel
GRAIN = 512  # bytes: a warp's worth
MULTIMEM = '#include "comm/kernels/multimem.cuh"'
# Bytes of the message that are worth a block of their own.
BLOCK_BYTES = {"one_shot": 2 << 10, "two_shot": 16 << 10, "nvls": 16 << 10, "ring": 64 << 10, None: 16 << 10}
_ROWS_BYTES = 2 << 10  # with a norm, whose rows a block takes in turn
_STRETCH = 4  # how much more a block takes on, if that saves a gate
_GATHERS = ("all_gather", "all_to_all")


class Slot(IntEnum):
    """Of what each call supplies."""

    OUTPUT, INPUT, RESIDUAL, NORMED, WEIGHT, BIAS, OUTCOME, BYTES, OUTPUT_BYTES = range(9)
    SEEN_AT = 9
    OUTPUT_EDGES = SEEN_AT + MOST_RANKS
    INPUT_EDGES = OUTPUT_EDGES + MOST_RANKS + 1


class Site(NamedTuple):
    """Where the ranks run."""

    workspace: Workspace
    sms: int  # that each rank has, or that they all share
    crowded: bool = False  # the ranks share those SMs
    rank: int = 0
    seconds: float = 1.0
    workspaces: tuple[int, ...] = (0,) * MOST_RANKS  # addresses, as are the next two
    multicast: int = 0
    report: int = 0

    @property
    def most_blocks(self) -> int:
        """Every rank's blocks must run at once, and each may need an SM to itself."""
        return max(1, min(MOST_BLOCKS, self.sms // self.workspace.ranks if self.crowded else self.sms))

    @property
    def most_ungated(self) -> int:
        """Ranks that are early must leave half the SMs free, for whatever a late rank has yet to run."""
        return max(1, self.sms // 2 // (self.workspace.ranks - 1)) if self.crowded else MOST_BLOCKS


class Form(NamedTuple):
    """All about this rank's tensors that a launch holds fixed."""

    strides: tuple[Strides | None, ...] = (CONTIGUOUS,)  # by slot
    direct: bool = False  # peers reach the offered tensor where it lies
    centre: bool = False
    wide: tuple[bool, bool] = (False, False)  # whether the norm's weight and bias are in fp32


def grain(call: Call) -> int:
    """Blocks divide the message in multiples of this, so that each has whole rows and whole vectors."""
    return math.lcm(call.width * call.dtype.itemsize, VECTOR_BYTES) if call.width else GRAIN


def count_blocks(call: Call, nbytes: int, site: Site) -> int:
    if call.collective == "all_to_all":  # no rank knows what all the others send
        return site.most_blocks
    wanted = max(1, ceil_div(nbytes, max(grain(call), _ROWS_BYTES) if call.width else BLOCK_BYTES[call.algorithm]))
    return min(wanted, site.most_blocks, site.most_ungated if wanted <= _STRETCH * site.most_ungated else wanted)


def launches(call: Call, blocks: int, form: Form, site: Site) -> Iterator[Launch]:
    if blocks > site.most_ungated:
        yield _launch("barrier", call._replace(gate=True), 1, form, site)
    if call.overflow == "scale":
        yield _launch("peaks", call, blocks, form, site)
    yield _launch(
        call.algorithm or ("gather" if call.collective in _GATHERS else call.collective), call, blocks, form, site
    )


def every_launch(site: Site, algorithms: tuple[str, ...]) -> list[Launch]:
    """One for each kernel that a communicator can need."""
    summing = [(name, dtype) for name in (*algorithms, "reduce_scatter", "peaks") for dtype in SUMMED]
    moving = [(name, torch.uint8) for name in ("gather", "broadcast", "barrier")]
    return [_launch(name, Call("barrier", dtype), 1, Form(), site) for name, dtype in summing + moving]


def _pointer(address: int, dtype: torch.dtype = torch.uint8) -> Address:
    return Address(dtype, offset=address)


def _launch(name: str, call: Call, blocks: int, form: Form, site: Site) -> Launch:
    ranks, gathers = site.workspace.ranks, name == "gather"
    threads = THREADS.get(name, THREADS[None])
    constants: Constants = {
        "Element": torch.uint8 if name in ("gather", "broadcast", "barrier") else call.dtype,
        "WORLD": ranks,
        "THREADS": threads,
        "STRANDS": STRANDS,
        "MOST_RANKS": MOST_RANKS,
        **{
            key: getattr(workspace, key)
            for key in ("MOST_BLOCKS", "FLAGS_BYTES", "LETTER_BYTES", "LETTERS_AT", "MAIL_AT")
        },
        **{word.upper(): index for words in (OPS, OVERFLOWS) for index, word in enumerate(words)},
        **FAULTS,
    }
    tensors = {
        slot.name.lower(): (strides or CONTIGUOUS).record(strides and slot)
        for slot, strides in zip(list(Slot)[: Slot.OUTCOME], (*form.strides, *[None] * Slot.OUTCOME), strict=False)
    }
    arguments = Record(
        "Arguments",
        call=Long(call.code()),
        bytes=Integer(Slot.BYTES),
        output_bytes=Integer(Slot.OUTPUT_BYTES),
        grain=Long(grain(call)),
        patience=Long(site.seconds * 1e9),
        staging_at=Long(site.workspace.staging_at),
        outcome=Address(torch.int32, Slot.OUTCOME if call.collective == "all_reduce" else None),
        rank=site.rank,
        early=int(not site.crowded),
        op=OPS.index(call.op),
        overflow=OVERFLOWS.index(call.overflow),
        mailbox=site.workspace.mailbox,
        block_mail=site.workspace.block_mail(blocks),
        block_staging=site.workspace.block_staging(blocks),
        root=call.root,
        workspaces=[_pointer(address) for address in site.workspaces[:ranks]],
        seen_at=[Address(torch.uint8, Slot.SEEN_AT + rank if form.direct else None) for rank in range(ranks)],
        multicast=_pointer(site.multicast),
        report=_pointer(site.report, torch.int64),
        width=call.width,
        centre=int(form.centre),
        wide_weight=int(form.wide[0]),
        wide_bias=int(form.wide[1]),
        eps=Number(0),
        offset=Number(1),
        common=int(call.collective == "all_gather"),
        output_edges=[Integer(Slot.OUTPUT_EDGES + at) for at in range((ranks + 1) * gathers)],
        input_edges=[Integer(Slot.INPUT_EDGES + at) for at in range((ranks + 1) * gathers)],
        **tensors,
    )
    kernel, packed = assemble(name, f"comm/kernels/{name}.cuh", constants, arguments, *[MULTIMEM] * (name == "nvls"))
    return Launch(kernel, packed, clusters=blocks, threads=threads)
