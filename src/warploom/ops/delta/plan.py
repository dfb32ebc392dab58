"""Gated DeltaNet's launches: the recurrent kernel, after two chunked ones if a sequence can have several tokens."""

from typing import Any

import torch

from warploom.pipeline.registers import LANES
from warploom.runtime.arguments import Address, Long, Number, Record, view
from warploom.runtime.layout import VECTOR, VECTOR_BYTES, Layout
from warploom.runtime.plan import Constants, Launch, Plan, Scratch, assemble
from warploom.runtime.target import Target

HEAD_SIZES, WIDTHS, LARGEST_GROUP = (16, 32, 64, 128), (2, 3, 4), 8
CHUNK, SIDE = 32, 16  # tokens, and the side of a warp's MMA
SLICE_WARPS, COPYING_WARPS, STAGES = 4, 4, 4
PREPARE_THREADS, PREPARE_BLOCKS = 256, 2  # so many blocks fit on an SM
STEP_THREADS = 512  # and one block an SM: the states that more would prefetch evict each other from L2


def _heads(layout: Layout, group: int, head_axes: int) -> Record:
    """Value heads lie on one axis, or on two, of which the first goes with the key heads."""
    token, *heads = layout.strides[: 1 + head_axes]
    head, member = heads if head_axes == 2 else (heads[0] * group, heads[0])
    strides = {"token_stride": Long(token), "head_stride": Long(head), "member_stride": Long(member)}
    return Record("Heads", data=Address.of(layout), **strides)


def _list(name: str, layout: Layout) -> Record:
    """As a matrix of one column."""
    return view(name, layout._replace(shape=(*layout.shape, 1), strides=(*layout.strides, 1)), general=True)


def plan_delta(call: Any, out: Layout, target: Target) -> Plan:
    """call: a DeltaCall's layouts."""
    (tokens, key_heads, key_dim), (capacity, value_heads, value_dim, _) = call.q.shape, call.state.shape
    group, head_axes, sequences = value_heads // key_heads, len(call.a.shape) - 1, call.slots.shape[0]
    ragged, itemsize, slice_warps = bool(call.query_starts), out.dtype.itemsize, min(SLICE_WARPS, value_dim // SIDE)
    key_row, effect_row = (columns * itemsize + VECTOR_BYTES for columns in (2 * key_dim, key_dim + CHUNK))
    stage = CHUNK * (key_row + effect_row + (slice_warps + 1) * SIDE * itemsize)
    scratch = Scratch(out.slot + 1)
    arguments = Record(
        "Arguments",
        inputs=[_heads(call.q, 1, 1), _heads(call.k, 1, 1), _heads(call.v, group, head_axes)],
        **{name: _heads(getattr(call, name), group, head_axes) for name in ("gate", "a", "b")},
        conv_weights=[Address.of(weight) for weight in call.conv_weights],
        a_log=_list("Rates", call.a_log),
        dt_bias=_list("Biases", call.dt_bias),
        norm_weight=view("Gains", call.norm_weight, vector=VECTOR),
        eps=Number(call.eps.slot),
        conv_state=Address.of(call.conv_state),
        conv_stride=Long(call.conv_state.strides[0]),
        state=Address.of(call.state),
        state_stride=Long(call.state.strides[0]),
        slots=_list("Slots", call.slots),
        sources=_list("Sources", call.sources),
        starts=_list("Starts", call.query_starts) if ragged else None,
        out=Address.of(out),
        keys=Address.of(scratch.take((key_heads, tokens, key_row), torch.uint8)) if ragged else None,
        effects=Address.of(scratch.take((value_heads, tokens, effect_row), torch.uint8)) if ragged else None,
        tokens=tokens,
        sequences=sequences,
        capacity=capacity,
        key_heads=key_heads,
    )
    shape: Constants = {"Element": out.dtype, "KEY_DIM": key_dim, "VALUE_DIM": value_dim, "GROUP": group}
    shape |= {"WIDTH": call.conv_weights[0].shape[1], "KEY_ROW_BYTES": key_row, "EFFECT_ROW_BYTES": effect_row}

    def launch(name: str, items: int, threads: int, per_sm: int, shared_bytes: int = 0, **constants: int) -> Launch:
        """In a ragged batch only the device knows how many items there are, and the blocks loop over them."""
        own = shape | constants | {"THREADS": threads, "BLOCKS_PER_SM": per_sm, "RAGGED": ragged}
        kernel, packed = assemble(f"delta_{name}", f"ops/delta/{name}.cuh", own, arguments)
        return Launch(kernel, packed, min(items, per_sm * target.sms) if ragged else items, threads, shared_bytes)

    items = tokens * key_heads
    step = launch("step", items, STEP_THREADS, 1)
    if not ragged:
        return Plan((step,))
    prepare = launch("prepare", items, PREPARE_THREADS, PREPARE_BLOCKS)
    pipeline = {"SLICE_WARPS": slice_warps, "STAGES": STAGES, "STAGE_BYTES": stage}
    scan = launch("scan", target.sms, (slice_warps + COPYING_WARPS) * LANES, 1, STAGES * stage, **pipeline)
    return Plan((prepare, scan, step), scratch.nbytes)
