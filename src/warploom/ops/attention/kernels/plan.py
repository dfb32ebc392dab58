"""The launches of each attention operator."""

from functools import partial
from typing import Any

from warploom.gemm.wgmma import MMA_ROWS
from warploom.ops.attention.kernels import records, shapes
from warploom.ops.attention.kernels.build import MAX_SPLIT_ROWS, build, count_tiles, gqa_ratio, tma_can_load
from warploom.ops.attention.problem import Append, Dense, Paged, Rotate
from warploom.pipeline.registers import LANES
from warploom.runtime.arguments import Address, Record, view
from warploom.runtime.integers import ceil_div
from warploom.runtime.layout import Layout
from warploom.runtime.plan import Constants, Launch, Plan, Scratch, assemble
from warploom.runtime.target import Target

MIN_SPLIT_KEYS = 512  # below which whole tiles are quicker, even half-empty ones
TALL_TIME = 1.23  # of a tile of three warpgroups, over one of two
HEADS_PER_WARP, PREPARE_WARPS = 4, 8


def _dense_shape(problem: Dense, target: Target) -> shapes.TileShape:
    (_, _, tokens, dim), keys = problem.q.shape, problem.k.shape[2]
    rows = tokens * gqa_ratio(problem)

    def time(shape: shapes.TileShape) -> float:
        return ceil_div(count_tiles(problem, shape), target.sms) * (
            TALL_TIME if shape.block_m == shapes.TALL_ROWS else 1
        )

    tiles = shapes.tile_shapes(dim, cp_async=not tma_can_load(problem))
    whole = tiles[0] if problem.scoring.capped or problem.lse else min(tiles, key=time)  # tall ones would spill
    wasteful = rows <= MMA_ROWS or (rows <= MAX_SPLIT_ROWS and 2 * count_tiles(problem, whole) <= target.sms)
    split_kv = tokens == 1 or rows <= shapes.DECODE_ROWS or (wasteful and keys >= MIN_SPLIT_KEYS)
    return shapes.split_shape(dim, rows) if split_kv else whole


def plan_dense(problem: Dense, target: Target) -> Plan:
    scratch = Scratch(problem.out.slot + 1)
    return Plan((build(problem, _dense_shape(problem, target), target, scratch),), scratch.nbytes)


def plan_paged(problem: Paged, target: Target) -> Plan:
    (tokens, _, dim), ratio = problem.q.shape, gqa_ratio(problem)
    scratch, launches = Scratch(problem.out.slot + 1), []
    q, k, v, q_norm, k_norm, rope = problem.q, problem.k, problem.v, problem.q_norm, problem.k_norm, problem.rope
    qkv = partial(records.qkv, k=k, v=v, q_norm=q_norm, k_norm=k_norm, rope=rope)
    if not problem.query_starts:
        shape = shapes.split_shape(dim, ratio, fused_append=bool(k))
        return Plan((build(problem, shape, target, scratch, k and qkv()),), scratch.nbytes)
    if k:
        q_out = scratch.take(q.shape, q.dtype) if q_norm or rope else None
        q_in, problem = q_out and q, problem._replace(q=q_out or q)
        launches.append(_prepare(qkv(q=q_in, q_out=q_out), q_in, k, **_pages(problem), batch=records.batch(problem)))
    launches.append(build(problem, shapes.split_shape(dim, MMA_ROWS), target, scratch))
    if tokens * ratio > MAX_SPLIT_ROWS:
        launches.append(build(problem, shapes.tile_shapes(dim, cp_async=True)[0], target, scratch))
    return Plan(tuple(launches), scratch.nbytes)


def plan_append(problem: Append) -> Plan:
    pages, page_size = problem.k_pages.shape[:2]
    slots = {
        "slots": records.indices("Slots", problem.slots),
        "alarm": Address.of(problem.alarm),
        "capacity": pages * page_size,
        "page_size": page_size,
    }
    return Plan((_prepare(records.qkv(k=problem.k, v=problem.v), None, problem.k, **_pages(problem), **slots),))


def plan_rotate(problem: Rotate) -> Plan:
    x, positions = problem.x, problem.positions
    column = positions._replace(shape=(*positions.shape, 1), strides=(*positions.strides, 0))
    qkv = records.qkv(
        q=x, q_out=Layout.dense(problem.out.slot, (column.rows, *x.shape[-2:]), x.dtype), rope=problem.rope
    )
    return Plan((_prepare(qkv, x, None, positions=view("Positions", column, general=True)),))


def _pages(problem: Paged | Append) -> dict[str, Record]:
    return {"k": records.heads("KHeads", problem.k_pages), "v": records.heads("VHeads", problem.v_pages)}


def _prepare(qkv: Record, q: Layout | None, new_keys: Layout | None, /, **fields: Any) -> Launch:
    """A launch of prepare_qkv.cuh. `fields` say where each token goes."""
    either = q or new_keys
    assert either
    counts = [tensor.shape[-2] if tensor else 0 for tensor in (q, new_keys)]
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
        "HEAD_DIM": either.shape[-1],
        "HEADS_PER_WARP": HEADS_PER_WARP,
        "THREADS": threads,
    }
    kernel, packed = assemble("prepare_qkv", "ops/attention/kernels/prepare_qkv.cuh", constants, arguments)
    warps = first_heads.rows * sum(ceil_div(count, HEADS_PER_WARP) for count in counts)
    return Launch(kernel, packed, ceil_div(warps, PREPARE_WARPS), threads)
