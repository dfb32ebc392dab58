"""The launches of a layer's recurrence: all its steps in one kernel, or one step's cells."""

from collections.abc import Iterator, Sequence

import torch

from warploom.gemm.wgmma import mma_source
from warploom.ops.lstm.tiling import SUMS_PITCH, THREADS, Sizes, Tiling
from warploom.runtime.arguments import Address, Integer, Long, Record
from warploom.runtime.integers import ceil_div
from warploom.runtime.layout import VECTOR, VECTOR_BYTES, Layout
from warploom.runtime.plan import Constants, Launch, Plan, Scratch, assemble
from warploom.runtime.target import Target

MOST_POLLS = 1 << 23  # of L2, after which a wait is given up: some seconds, however long the process is descheduled
# A call's tensors. Then what a resident launch adds, ending with a packed batch's starts; or else what a step does.
GATES, H, C, FORWARD_WEIGHT, BACKWARD_WEIGHT, FORWARD_BIAS, BACKWARD_BIAS, TENSORS = range(8)
LAST_H, LAST_C, STUCK, FIRST_START = range(TENSORS, TENSORS + 4)
SUMS, RUNNING_H, RUNNING_C, DIRECTION, FIRST_ROW, SEQUENCES, STEP_OUT = range(TENSORS, TENSORS + 7)


def _prepare(exchange: Layout, starts: Layout) -> Iterator[Launch]:
    for first in range(0, max(starts.shape[0], 1), THREADS):
        count, vectors = min(THREADS, starts.shape[0] - first), 0 if first else exchange.nbytes // VECTOR_BYTES
        arguments = Record(
            "Arguments",
            exchange=Address.of(exchange),
            vectors=Long(vectors),
            starts=Address.of(starts.narrow(0, first, count)),
            count=count,
            values=[
                Integer(FIRST_START + first + at) if at < count else Long() for at in range(THREADS if count else 1)
            ],
        )
        kernel, packed = assemble("lstm_prepare", "ops/lstm/prepare.cuh", {"THREADS": THREADS}, arguments)
        yield Launch(kernel, packed, clusters=max(1, ceil_div(vectors, THREADS)), threads=THREADS)


def plan_resident(layouts: Sequence[Layout | None], tiling: Tiling, steps: int, packed: bool, target: Target) -> Plan:
    gates, sizes = layouts[GATES], tiling.sizes
    assert gates
    dtype, out = gates.dtype, FIRST_START + packed * (steps + 1)
    scratch = Scratch(out + 1)
    exchange = scratch.take((tiling.jobs, 2, tiling.h_bytes), torch.uint8)
    starts = scratch.take((out - FIRST_START,), torch.int32)
    read = [layout for layout in layouts[:FORWARD_BIAS] if layout]
    alignment = next(n for n in (VECTOR, 2, 1) if sizes.hidden % n == 0 and all(each.whole_vectors(n) for each in read))
    constants: Constants = {
        "Element": dtype,
        "THREADS": THREADS,
        "COLUMNS": tiling.columns,
        "DEPTH": tiling.depth,
        "HELD": tiling.held,
        "IN_FLIGHT": tiling.in_flight,
        "SUMS_PITCH": SUMS_PITCH,
        "SHARED_BYTES": tiling.shared_bytes,
        "ALIGNMENT": alignment,
    }
    arguments = Record(  # the address of a tensor that a call lacks is 0
        "Arguments",
        gates=Address(dtype, GATES),
        h=Address(dtype, H),
        c=Address(dtype, C),
        weights=[Address(dtype, FORWARD_WEIGHT), Address(dtype, BACKWARD_WEIGHT)],
        biases=[Address(dtype, FORWARD_BIAS), Address(dtype, BACKWARD_BIAS)],
        out=Address(dtype, out),
        last_h=Address(dtype, LAST_H),
        last_c=Address(dtype, LAST_C),
        exchange=Address.of(exchange),
        starts=Address.of(starts) if packed else Address(torch.int32),
        stuck=Address(torch.int32, STUCK),
        most_polls=MOST_POLLS,
        steps=steps,
        jobs=tiling.jobs,
        **sizes._asdict(),
    )
    mmas = (
        mma_source(dtype, tiling.columns, False, False),
        mma_source(dtype, tiling.columns, None, False, "mma_held"),
    )
    kernel, data = assemble("lstm_resident", "ops/lstm/resident.cuh", constants, arguments, *mmas)
    blocks = tiling.gangs(target) * tiling.gang_blocks
    recur = Launch(kernel, data, blocks, THREADS, tiling.shared_bytes, cooperative=True)
    return Plan((*_prepare(exchange, starts), recur), scratch.nbytes)


def plan_step(sizes: Sizes, dtype: torch.dtype) -> Plan:
    arguments = Record(
        "Arguments",
        gates=Address(dtype, GATES),
        sums=Address(torch.float32, SUMS),
        h=Address(dtype, RUNNING_H),
        c=Address(torch.float32, RUNNING_C),
        out=Address(dtype, STEP_OUT),
        direction=Integer(DIRECTION),
        first_row=Integer(FIRST_ROW),
        sequences=Integer(SEQUENCES),
        **sizes._asdict(),
    )
    kernel, packed = assemble("lstm_step", "ops/lstm/step.cuh", {"Element": dtype, "THREADS": THREADS}, arguments)
    return Plan((Launch(kernel, packed, clusters=ceil_div(sizes.batch * sizes.hidden, THREADS), threads=THREADS),))
