"""The launches of each attention operator."""

from functools import partial
from typing import Any

from warploom.gemm.wgmma import MMA_ROWS
from warploom.ops.attention.kernels import records, shapes
from warploom.ops.attention.kernels.build import MOST_SPLIT_ROWS, build, count_tiles, head_ratio, tma_can_load
from warploom.ops.attention.problem import Append, Dense, Paged, Rotate
from warploom.pipeline.registers import LANES
from warploom.runtime.arguments import Address, Record, view
from warploom.runtime.integers import ceil_div
from warploom.runtime.layout import Layout
from warploom.runtime.plan import Constants, Launch, Plan, Scratch, assemble
from warploom.runtime.target import Target

FEWEST_SPLIT_KEYS = 512  # below which whole tiles are quicker, even half-empty ones
TALL_TIME = 1.23  # of a tile of three warpgroups, over one of two
HEADS_A_WARP, PREPARING_WARPS = 4, 8


def _dense_shape(problem: Dense, device: Target) -> shapes.Shape:
    (_, _, tokens, dim), keys = problem.q.shape, problem.k.shape[2]
    rows = tokens * head_ratio(problem)

    def time(shape: shapes.Shape) -> float:
        return ceil_div(count_tiles(problem, shape), device.sms) * (TALL_TIME if shape.rows == shapes.TALL_ROWS else 1)

    tiles = shapes.tile_shapes(dim, gathers=not tma_can_load(problem))
    whole = tiles[0] if problem.scoring.capped or problem.lse else min(tiles, key=time)  # tall ones would spill
    wasteful = rows <= MMA_ROWS or (rows <= MOST_SPLIT_ROWS and 2 * count_tiles(problem, whole) <= device.sms)
    splits = tokens == 1 or rows <= shapes.FEW_ROWS or (wasteful and keys >= FEWEST_SPLIT_KEYS)
    return shapes.split_shape(dim, rows) if splits else whole


def plan_dense(problem: Dense, device: Target) -> Plan:
    scratch = Scratch(problem.out.slot + 1)
    return Plan((build(problem, _dense_shape(problem, device), device, scratch),), scratch.nbytes)


def plan_paged(problem: Paged, device: Target) -> Plan:
    (tokens, _, dim), ratio = problem.q.shape, head_ratio(problem)
    scratch, launches = Scratch(problem.out.slot + 1), []
    q, k, v, q_norm, k_norm, rope = problem.q, problem.k, problem.v, problem.q_norm, problem.k_norm, problem.rope
    fresh = partial(records.fresh, k=k, v=v, q_norm=q_norm, k_norm=k_norm, rope=rope)
    if not problem.query_starts:
        shape = shapes.split_shape(dim, ratio, prepares=bool(k))
        return Plan((build(problem, shape, device, scratch, k and fresh()),), scratch.nbytes)
    if k:
        q_out = scratch.take(q.shape, q.dtype) if q_norm or rope else None
        q_in, problem = q_out and q, problem._replace(q=q_out or q)
        launches.append(_prepare(fresh(q=q_in, q_out=q_out), q_in, k, **_pages(problem), batch=records.batch(problem)))
    launches.append(build(problem, shapes.split_shape(dim, MMA_ROWS), device, scratch))
    if tokens * ratio > MOST_SPLIT_ROWS:
        launches.append(build(problem, shapes.tile_shapes(dim, gathers=True)[0], device, scratch))
    return Plan(tuple(launches), scratch.nbytes)


def plan_append(problem: Append) -> Plan:
    pages, page_size = problem.k_pages.shape[:2]
    slots = {
        "slots": records.indices("Slots", problem.slots),
        "alarm": Address.of(problem.alarm),
        "capacity": pages * page_size,
        "page_size": page_size,
    }
    return Plan((_prepare(records.fresh(k=problem.k, v=problem.v), None, problem.k, **_pages(problem), **slots),))


def plan_rotate(problem: Rotate) -> Plan:
    x, positions = problem.x, problem.positions
    column = positions._replace(shape=(*positions.shape, 1), strides=(*positions.strides, 0))
    fresh = records.fresh(
        q=x, q_out=Layout.dense(problem.out.slot, (column.rows, *x.shape[-2:]), x.dtype), rope=problem.rope
    )
    return Plan((_prepare(fresh, x, None, positions=view("Positions", column, general=True)),))


def _pages(problem: Paged | Append) -> dict[str, Record]:
    return {"k": records.heads("KHeads", problem.k_pages), "v": records.heads("VHeads", problem.v_pages)}


def _prepare(fresh: Record, q: Layout | None, new_keys: Layout | None, /, **fields: Any) -> Launch:
    """A launch of prepare.cuh. `fields` say where each token goes."""
    either = q or new_keys
    assert either
    counts = [tensor.shape[-2] if tensor else 0 for tensor in (q, new_keys)]
    first_heads = either._replace(shape=either.shape[:-1], strides=either.strides[:-1])
    arguments = Record(
        "Arguments",
        fresh=fresh,
        **dict.fromkeys(("k", "v", "batch", "slots", "positions")) | fields,
        tokens_of_q=q and view("QTokens", first_heads, general=True),
        tokens=first_heads.rows,
        heads=counts[0],
        key_heads=counts[1],
    )
    threads = PREPARING_WARPS * LANES
    constants: Constants = {
        "Element": either.dtype,
        "DIM": either.shape[-1],
        "HEADS_A_WARP": HEADS_A_WARP,
        "THREADS": threads,
    }
    kernel, packed = assemble("prepare_heads", "ops/attention/kernels/prepare.cuh", constants, arguments)
    warps = first_heads.rows * sum(ceil_div(count, HEADS_A_WARP) for count in counts)
    return Launch(kernel, packed, ceil_div(warps, PREPARING_WARPS), threads)
