"""The launches of a collective call. Grids depend only on what all the ranks share."""

import math
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import torch

from warploom.comm.call import MAX_RANKS, OPS, OVERFLOWS, REDUCIBLE, Call
from warploom.comm.faults import FAULTS
from warploom.comm.kernels import workspace
from warploom.comm.kernels.workspace import MAX_BLOCKS, Workspace
from warploom.runtime.arguments import Address, Integer, Long, Number, Record
from warploom.runtime.integers import ceil_div
from warploom.runtime.layout import VECTOR_BYTES, Layout
from warploom.runtime.plan import Constants, Launch, assemble

MAX_AXES = 6  # of a strided tensor
SLICES = 2  # of each of the ring's chunks
THREADS = {"barrier": 32, "ring": 512, None: 256}  # 256 take half an SM's registers, and leave room for the next kernel
GRAIN = 512  # bytes: a warp's worth
MULTIMEM = '#include "comm/kernels/multimem.cuh"'
# Bytes of the message that are worth a block of their own.
BLOCK_BYTES = {"one_shot": 2 << 10, "two_shot": 16 << 10, "nvls": 16 << 10, "ring": 64 << 10, None: 16 << 10}
_ROWS_BYTES = 2 << 10  # with a norm, whose rows a block takes in turn
_STRETCH = 4  # how much more a block takes on, if that saves a pre-barrier
_GATHERS = ("all_gather", "all_to_all")
_COPY_KERNELS = ("gather", "broadcast", "barrier")
_WORKSPACE_CONSTANTS = ("MAX_BLOCKS", "FLAGS_BYTES", "MESSAGE_BYTES", "MESSAGES_AT", "LAMPORT_AT")


class Slot(IntEnum):
    """Of the addresses and integers that each call supplies."""

    OUTPUT, INPUT, RESIDUAL, NORMED, WEIGHT, BIAS, OUTCOME, BYTES, OUTPUT_BYTES = range(9)
    DIRECT_AT = 9
    OUTPUT_OFFSETS = DIRECT_AT + MAX_RANKS
    INPUT_OFFSETS = OUTPUT_OFFSETS + MAX_RANKS + 1


class CommContext(NamedTuple):
    """What a communicator fixes for all its launches."""

    workspace: Workspace
    sms: int  # that each rank has, or that they all share
    shares_sms: bool = False
    rank: int = 0
    seconds: float = 1.0
    workspaces: tuple[int, ...] = (0,) * MAX_RANKS  # addresses, as are the next two
    multicast: int = 0
    report: int = 0

    @property
    def max_blocks(self) -> int:
        """Every rank's blocks must run at once, and each may need an SM to itself."""
        return max(1, min(MAX_BLOCKS, self.sms // self.workspace.ranks if self.shares_sms else self.sms))

    @property
    def max_blocks_at_once(self) -> int:
        """Without a pre-barrier. Early ranks must leave half the SMs free, for whatever a late rank has yet to run."""
        return max(1, self.sms // 2 // (self.workspace.ranks - 1)) if self.shares_sms else MAX_BLOCKS


class Strides(NamedTuple):
    """Of a tensor, as tensor.cuh follows them."""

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


class Layouts(NamedTuple):
    """All about this rank's tensors that a launch holds fixed."""

    strides: tuple[Strides | None, ...] = (CONTIGUOUS,)  # by slot
    direct: bool = False  # peers access the tensor in place, with no staging
    centre: bool = False
    fp32: tuple[bool, bool] = (False, False)  # whether the norm's weight and bias are in fp32


def grain(call: Call) -> int:
    """Blocks divide the message in multiples of this, so that each has whole rows and whole vectors."""
    return math.lcm(call.width * call.dtype.itemsize, VECTOR_BYTES) if call.width else GRAIN


def count_blocks(call: Call, nbytes: int, context: CommContext) -> int:
    if call.collective == "all_to_all":  # no rank knows what all the others send
        return context.max_blocks
    wanted = max(1, ceil_div(nbytes, max(grain(call), _ROWS_BYTES) if call.width else BLOCK_BYTES[call.algorithm]))
    at_once = context.max_blocks_at_once
    return min(wanted, context.max_blocks, at_once if wanted <= _STRETCH * at_once else wanted)


def launches(call: Call, blocks: int, layouts: Layouts, context: CommContext) -> Iterator[Launch]:
    if blocks > context.max_blocks_at_once:
        yield _launch("barrier", call._replace(pre_barrier=True), 1, layouts, context)
    if call.overflow == "scale":
        yield _launch("amax", call, blocks, layouts, context)
    name = call.algorithm or ("gather" if call.collective in _GATHERS else call.collective)
    yield _launch(name, call, blocks, layouts, context)


def every_launch(context: CommContext, algorithms: tuple[str, ...]) -> list[Launch]:
    """One for each kernel that a communicator can need."""
    reducing = [(name, dtype) for name in (*algorithms, "reduce_scatter", "amax") for dtype in REDUCIBLE]
    copying = [(name, torch.uint8) for name in _COPY_KERNELS]
    return [_launch(name, Call("barrier", dtype), 1, Layouts(), context) for name, dtype in reducing + copying]


def _launch(name: str, call: Call, blocks: int, layouts: Layouts, context: CommContext) -> Launch:
    ranks, gathers = context.workspace.ranks, name == "gather"
    threads = THREADS.get(name, THREADS[None])
    constants: Constants = {
        "Element": torch.uint8 if name in _COPY_KERNELS else call.dtype,
        "WORLD": ranks,
        "THREADS": threads,
        "SLICES": SLICES,
        "MAX_RANKS": MAX_RANKS,
        **{key: getattr(workspace, key) for key in _WORKSPACE_CONSTANTS},
        **{word.upper(): index for words in (OPS, OVERFLOWS) for index, word in enumerate(words)},
        **FAULTS,
    }
    tensors = {
        slot.name.lower(): (strides or CONTIGUOUS).record(strides and slot)
        for slot, strides in zip(list(Slot)[: Slot.OUTCOME], (*layouts.strides, *[None] * Slot.OUTCOME), strict=False)
    }
    arguments = Record(
        "Arguments",
        call=Long(call.code()),
        bytes=Integer(Slot.BYTES),
        output_bytes=Integer(Slot.OUTPUT_BYTES),
        grain=Long(grain(call)),
        timeout_ns=Long(context.seconds * 1e9),
        staging_at=Long(context.workspace.staging_at),
        outcome=Address(torch.int32, Slot.OUTCOME if call.collective == "all_reduce" else None),
        rank=context.rank,
        early_pdl=int(not context.shares_sms),
        op=OPS.index(call.op),
        overflow=OVERFLOWS.index(call.overflow),
        lamport_vectors=context.workspace.lamport_vectors,
        block_lamport=context.workspace.block_lamport(blocks),
        block_staging=context.workspace.block_staging(blocks),
        root=call.root,
        workspaces=[Address(torch.uint8, offset=address) for address in context.workspaces[:ranks]],
        direct_at=[Address(torch.uint8, Slot.DIRECT_AT + rank if layouts.direct else None) for rank in range(ranks)],
        multicast=Address(torch.uint8, offset=context.multicast),
        report=Address(torch.int64, offset=context.report),
        width=call.width,
        centre=int(layouts.centre),
        fp32_weight=int(layouts.fp32[0]),
        fp32_bias=int(layouts.fp32[1]),
        eps=Number(0),
        offset=Number(1),
        same_part=int(call.collective == "all_gather"),
        output_offsets=[Integer(Slot.OUTPUT_OFFSETS + at) for at in range((ranks + 1) * gathers)],
        input_offsets=[Integer(Slot.INPUT_OFFSETS + at) for at in range((ranks + 1) * gathers)],
        **tensors,
    )
    kernel, packed = assemble(name, f"comm/kernels/{name}.cuh", constants, arguments, *[MULTIMEM] * (name == "nvls"))
    return Launch(kernel, packed, clusters=blocks, threads=threads)
