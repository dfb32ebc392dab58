"""One launch of flash_attention.cuh."""

import math
from typing import Any

import torch

from warploom.gemm.wgmma import MMA_ROWS, SLAB, mma_source
from warploom.ops.attention.kernels import records
from warploom.ops.attention.kernels.shapes import TileShape, pipeline_of
from warploom.ops.attention.problem import SCALE, SOFTCAP, Dense, Paged, Settled
from warploom.runtime.arguments import Address, Number, Record, TensorMap, view
from warploom.runtime.checks import MAX_EXTENT
from warploom.runtime.integers import ceil_div
from warploom.runtime.layout import Layout
from warploom.runtime.plan import Constants, Launch, Scratch, assemble
from warploom.runtime.target import Target

MAX_PACKED_HEADS = 16  # GQA packing of whole tiles, whose rows must hold whole tokens for TMA
MAX_SPLIT_ROWS = 4 * MMA_ROWS  # of a sequence and KV head. Each tile of them reads the keys again.
MAX_STEPS = 2**30  # that schedules.cuh can count
MAX_WORKER_BLOCKS = 8
SECTION_BYTES = 12 << 20  # two sections meet in L2, of which an SM reaches half directly
COMBINED_ROWS_PER_STEP, MIN_COMBINED_ROWS = 40, 4  # partial rows that a block combines in the time of a step
PARTIAL_ROW_PADDING = 4  # floats after the accumulators in combine.cuh's PartialRow


def _tensors(problem: Dense | Paged) -> tuple[Layout, Layout, Layout]:
    if isinstance(problem, Dense):
        return records.by_token(problem.q), records.by_token(problem.k), records.by_token(problem.v)
    return problem.q, problem.k_pages, problem.v_pages


def gqa_ratio(problem: Dense | Paged) -> int:
    q, k, _ = _tensors(problem)
    return q.shape[-2] // k.shape[-2]


def tma_can_load(problem: Dense) -> bool:
    return all(map(TensorMap.can_address_axes, _tensors(problem)))


def _packed_heads(problem: Dense | Paged, shape: TileShape) -> int:
    return gqa_ratio(problem) if shape.split_kv else math.gcd(gqa_ratio(problem), MAX_PACKED_HEADS)


def count_tiles(problem: Dense, shape: TileShape) -> int:
    (batch, heads, tokens, _), pack = problem.q.shape, _packed_heads(problem, shape)
    return batch * heads // pack * ceil_div(tokens * pack, shape.block_m)


def _whole_tiles(problem: Dense | Paged, shape: TileShape, target: Target) -> tuple[int, dict[str, Any]]:
    """The blocks, and the fields for schedule_whole_tiles."""
    if isinstance(problem, Paged):
        return target.sms, {}
    batch, kv_heads, keys, dim = problem.k.shape
    head_bytes = 2 * max(keys, 1) * dim * problem.k.dtype.itemsize
    min_sections = ceil_div(batch * kv_heads, max(1, SECTION_BYTES // head_bytes))
    section_heads = ceil_div(batch * kv_heads, min_sections)
    section = section_heads * gqa_ratio(problem) // _packed_heads(problem, shape)
    fields = {"section": section, "sections": ceil_div(batch * kv_heads, section_heads)}
    return min(target.sms, count_tiles(problem, shape)), fields


def _stream_k(problem: Dense | Paged, shape: TileShape, target: Target, scratch: Scratch) -> tuple[int, dict[str, Any]]:
    """The blocks, and the fields for schedule_stream_k and combine.cuh."""
    q, k, _ = _tensors(problem)
    kv_heads, dim = k.shape[-2:]
    rows = gqa_ratio(problem) * (q.shape[1] if isinstance(problem, Dense) else 1)
    sequences, max_rows = q.shape[0], rows
    if isinstance(problem, Paged) and problem.query_starts:  # with the two for its padding
        sequences, max_rows = problem.kv_lengths.shape[0] + 2, min(q.shape[0] * rows, MAX_SPLIT_ROWS)
    tile_steps = max(1, ceil_div(records.max_keys(problem), shape.block_n))
    steps = sequences * ceil_div(max_rows, shape.block_m) * kv_heads * tile_steps
    worker = math.gcd(kv_heads, MAX_WORKER_BLOCKS)
    if steps // worker > MAX_STEPS:
        raise ValueError(
            f"q against {records.max_keys(problem)} keys a sequence could take {steps // worker} steps, "
            f"above the limit of {MAX_STEPS}: use a smaller batch, or a narrower page_table"
        )
    blocks = max(min(target.sms, steps) // worker, 1) * worker
    combined_rows = max(MIN_COMBINED_ROWS, min(rows, shape.block_m))
    return blocks, {
        "WORKER_BLOCKS": worker,
        "counters": Address.of(scratch.take((blocks,), torch.int64)),
        "partials": Address.of(scratch.take((blocks, 2, shape.block_m, dim + PARTIAL_ROW_PADDING), torch.float32)),
        "split_cost": combined_rows / COMBINED_ROWS_PER_STEP / (kv_heads // worker),
    }


def _sources(problem: Dense | Paged, shape: TileShape) -> dict[str, Any]:
    named, pack = dict(zip("qkv", _tensors(problem), strict=True)), _packed_heads(problem, shape)
    if shape.cp_async:
        return {name: records.heads(f"{name.upper()}Heads", tensor) for name, tensor in named.items()}
    maps = {name: TensorMap(tensor, 1, SLAB, (1, shape.block_n)) for name, tensor in named.items()}
    return maps | {"q": TensorMap(named["q"], pack, SLAB, (1, shape.block_m // pack))}


def build(
    problem: Dense | Paged, shape: TileShape, target: Target, scratch: Scratch, qkv: Record | None = None
) -> Launch:
    (heads, dim), dtype, scoring = problem.out.shape[-2:], problem.out.dtype, problem.scoring
    ratio, pack = gqa_ratio(problem), _packed_heads(problem, shape)
    grid, schedule = (
        _stream_k(problem, shape, target, scratch) if shape.split_kv else _whole_tiles(problem, shape, target)
    )
    dense = problem if isinstance(problem, Dense) else None
    key_range = dense and dense.key_range
    settled = problem.settled if isinstance(problem, Paged) else Settled.NOTHING
    arguments = Record(
        "Arguments",
        SPLIT_KV=shape.split_kv,
        CP_ASYNC=shape.cp_async,
        **_sources(problem, shape),
        batch=records.batch(problem),
        key_range=key_range and records.indices("KeyRanges", key_range),
        sinks=scoring.sinks and view("Sinks", scoring.sinks, general=True),
        qkv=qkv,
        lse=dense and dense.lse and Address.of(dense.lse),
        out=Address.of(problem.out),
        heads=heads,
        groups=heads // pack,
        groups_per_kv_head=ratio // pack,
        causal=int(not dense or dense.causal),
        window=min(scoring.window or MAX_EXTENT, MAX_EXTENT),
        max_split_tokens=MAX_SPLIT_ROWS // ratio,
        scale=Number(SCALE),
        softcap=Number(SOFTCAP),
        **schedule,
    )
    constants: Constants = {
        "Element": dtype,
        "HEAD_DIM": dim,
        "BLOCK_M": shape.block_m,
        "BLOCK_N": shape.block_n,
        "PACK": pack,
        "PARTIAL_ROW_FLOATS": dim + PARTIAL_ROW_PADDING,
        "QUERIES_IN_REGISTERS": shape.queries_in_registers,
        "FUSED_APPEND": shape.fused_append,
        "EARLY_SCHEDULE": settled >= Settled.TABLES,
        "EARLY_LOADS": settled >= Settled.CACHE,
        "SOFTCAP": scoring.capped,
        "POSITIVE_SCALE": scoring.positive_scale,
        "ZERO_V_TAIL": bool(key_range) and not shape.cp_async,
    }
    plan = pipeline_of(shape)
    qk = mma_source(dtype, shape.block_n, None if shape.queries_in_registers else False, False, "mma_qk")
    pv = mma_source(dtype, dim, None, True, "mma_pv")
    header = "ops/attention/kernels/flash_attention.cuh"
    new_kv = "" if shape.fused_append else "using NewKv = Absent;"  # or else it is one of the plan's buffers
    kernel, packed = assemble("flash_attention", header, constants, arguments, plan.source(), new_kv, qk, pv)
    return Launch(kernel, packed, grid, plan.threads, plan.shared_bytes, pipeline=plan)
