"""The launches of each attention operator."""

from dataclasses import replace
from typing import Any

from warploom.gemm.wgmma import MMA_ROWS
from warploom.ops.attention.kernels import records, shapes
from warploom.ops.attention.kernels.build import (
    MAX_SPLIT_ROWS,
    build,
    count_tiles,
    gqa_ratio,
    head_of,
    out_slot,
    tma_can_load,
)
from warploom.pipeline.registers import LANES
from warploom.runtime.alarm import WORD
from warploom.runtime.arguments import Address, Record, view
from warploom.runtime.integers import ceil_div
from warploom.runtime.layout import Layout
from warploom.runtime.plan import Constants, Launch, Plan, Scratch, assemble
from warploom.runtime.target import Target

LONG = 1 << 18  # tokens, past which no other kernel is chosen
MIN_SPLIT_KEYS = 512  # below which whole tiles are quicker, even half-empty ones
TALL_TIME = 1.23  # of a tile of three warpgroups, over one of two
HEADS_PER_WARP, PREPARE_WARPS = 4, 8


def _dense_shape(call: Any, target: Target) -> shapes.TileShape:
    tokens, keys, head = call.q.shape[2], call.k.shape[2], head_of(call)
    rows = tokens * gqa_ratio(call)

    def time(shape: shapes.TileShape) -> float:
        waves = ceil_div(count_tiles(call, shape), target.sms)
        return waves * (TALL_TIME if shape.block_m == shapes.TALL_ROWS else 1)

    tiles = shapes.tile_shapes(head, cp_async=not tma_can_load(call))
    whole = tiles[0] if call.softcap or call.returns_lse else min(tiles, key=time)  # tall ones would spill
    wasteful = rows <= MMA_ROWS or (rows <= MAX_SPLIT_ROWS and 2 * count_tiles(call, whole) <= target.sms)
    split_kv = tokens == 1 or rows <= shapes.DECODE_ROWS or (wasteful and keys >= MIN_SPLIT_KEYS)
    return shapes.split_shape(head, rows) if split_kv else whole


def plan_dense(call: Any, target: Target) -> Plan:
    scratch = Scratch(out_slot(call) + 1)
    return Plan((build(call, _dense_shape(call, target), target, scratch),), scratch.nbytes)


def plan_paged(call: Any, target: Target) -> Plan:
    tokens, ratio, head = call.q.shape[0], gqa_ratio(call), head_of(call)
    scratch, launches = Scratch(out_slot(call) + 1), []
    decodes = bool(call.k) and not call.query_starts
    call = call if decodes else replace(call, settled=records.Settled.NOTHING)
    split = shapes.split_shape(head, MMA_ROWS if call.query_starts else ratio, fused_append=decodes)
    if not split.fused_append and (call.k or call.q_norm or call.rope):
        q_out = scratch.take(call.q.shape, call.q.dtype) if call.q_norm or call.rope else None
        q, call = q_out and call.q, replace(call, q=q_out or call.q)
        qkv, early = records.qkv(call, q, q_out), bool(call.settled)
        launches.append(_prepare(qkv, q, call.k and call, early, batch=records.batch(call)))
    launches.append(build(call, split, target, scratch, records.qkv(call) if split.fused_append else None))
    if call.query_starts and tokens * ratio > MAX_SPLIT_ROWS:
        launches.append(build(call, shapes.tile_shapes(head, cp_async=True)[0], target, scratch))
    return Plan(tuple(launches), scratch.nbytes)


def plan_append(call: Any) -> Plan:
    pages, page_size = call.k_pages.shape[:2]
    slots = {
        "slots": records.indices("Slots", call.slots),
        "alarm": Address(WORD, len(call.tensors())),
        "capacity": pages * page_size,
        "page_size": page_size,
    }
    return Plan((_prepare(records.qkv(call), None, call, **slots),))


def plan_rotate(call: Any) -> Plan:
    x, positions = call.x, call.positions.expand(call.x.shape[:-2])
    column = positions._replace(shape=(*positions.shape, 1), strides=(*positions.strides, 0))
    out = Layout.dense(len(call.tensors()), (column.rows, *x.shape[-2:]), x.dtype)
    return Plan((_prepare(records.qkv(call, x, out), x, None, positions=view("Positions", column, general=True)),))


def _prepare(qkv: Record, q: Layout | None, appending: Any, early: bool = False, /, **fields: Any) -> Launch:
    """A launch of prepare_qkv.cuh. appending: the call, if it has new keys. `fields` say where each token goes."""
    k, v = (appending.k, appending.v) if appending else (None, q)
    if appending:
        fields |= {"k": records.heads("KHeads", appending.k_pages), "v": records.heads("VHeads", appending.v_pages)}
    either = q or k
    assert either and v
    counts = [tensor.shape[-2] if tensor else 0 for tensor in (q, k)]
    dim, value_dim = either.shape[-1], v.shape[-1]
    per_warp = [1 if shapes.Head.of(dim, width).wide else HEADS_PER_WARP for width in (dim, value_dim)]
    first_heads = either._replace(shape=either.shape[:-1], strides=either.strides[:-1])
    arguments = Record(
        "Arguments",
        qkv=qkv,
        **dict.fromkeys(("k", "v", "batch", "slots", "positions")) | fields,
        tokens_of_q=q and view("QTokens", first_heads, general=True),
        tokens=first_heads.rows,
        heads=counts[0],
        kv_heads=counts[1],
    )
    threads = PREPARE_WARPS * LANES
    constants: Constants = {
        "Element": either.dtype,
        "HEAD_DIM": dim,
        "VALUE_DIM": value_dim,
        "HEADS_PER_WARP": per_warp[0],
        "KV_HEADS_PER_WARP": per_warp[1],
        "EARLY_SCHEDULE": early,
        "THREADS": threads,
    }
    kernel, packed = assemble("prepare_qkv", "ops/attention/kernels/prepare_qkv.cuh", constants, arguments)
    warps = first_heads.rows * sum(map(ceil_div, counts, per_warp))
    return Launch(kernel, packed, ceil_div(warps, PREPARE_WARPS), threads)
