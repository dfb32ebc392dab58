"""One launch of flash_attention.cuh."""

import math
from typing import Any

import torch

from warploom.gemm.wgmma import MMA_ROWS, SLAB, mma_source
from warploom.ops.attention.kernels import records
from warploom.ops.attention.kernels.shapes import Head, TileShape, pipeline_of
from warploom.runtime.arguments import Address, Number, Record, TensorMap, view
from warploom.runtime.checks import MAX_EXTENT
from warploom.runtime.integers import ceil_div
from warploom.runtime.layout import Layout
from warploom.runtime.plan import Constants, Launch, Scratch, assemble
from warploom.runtime.target import Target

SCALE, SOFTCAP = 0, 1  # the first of a call's numbers
_SMALLEST_NORMAL = torch.finfo(torch.float32).tiny
MAX_PACKED_HEADS = 16  # GQA packing of whole tiles, whose rows must hold whole tokens for TMA
MAX_SPLIT_ROWS = 4 * MMA_ROWS  # of a sequence and KV head. Each tile of them reads the keys again.
MAX_STEPS = 2**30  # that schedules.cuh can count
MAX_WORKER_BLOCKS = 8
SECTION_BYTES = 12 << 20  # two sections meet in L2, of which an SM reaches half directly
COMBINED_ROWS_PER_STEP, MIN_COMBINED_ROWS = 40, 4  # partial rows that a block combines in the time of a step
PARTIAL_ROW_PADDING = 4  # floats after the accumulators in combine.cuh's PartialRow


def is_positive(scale: float | None) -> bool:
    return scale is None or scale >= _SMALLEST_NORMAL


def out_slot(call: Any) -> int:
    """After the tensors' and any log-sum-exp's. The result is dense, with its heads after its tokens."""
    return len(call.tensors()) + call.returns_lse


def _tensors(call: Any) -> tuple[Layout, Layout, Layout]:
    if not call.paged:
        return records.by_token(call.q), records.by_token(call.k), records.by_token(call.v)
    return call.q, call.k_pages, call.v_pages


def gqa_ratio(call: Any) -> int:
    q, k, _ = _tensors(call)
    return q.shape[-2] // k.shape[-2]


def head_of(call: Any) -> Head:
    _, k, v = _tensors(call)
    return Head.of(k.shape[-1], v.shape[-1], bool(call.qv))


def tma_can_load(call: Any) -> bool:
    return all(map(TensorMap.can_address_axes, _tensors(call)))


def _packed_heads(call: Any, shape: TileShape) -> int:
    """Wide heads that fill several tiles count as groups, whose blocks then read the same keys at the same time."""
    ratio = gqa_ratio(call)
    if not shape.split_kv:
        return math.gcd(ratio, MAX_PACKED_HEADS)
    return shape.block_m if shape.head.wide and ratio % shape.block_m == 0 else ratio


def count_tiles(call: Any, shape: TileShape) -> int:
    (batch, heads, tokens, _), pack = call.q.shape, _packed_heads(call, shape)
    return batch * heads // pack * ceil_div(tokens * pack, shape.block_m)


def _whole_tiles(call: Any, shape: TileShape, target: Target) -> tuple[int, dict[str, Any]]:
    """The blocks, and the fields for schedule_whole_tiles."""
    if call.paged:
        return target.sms, {}
    batch, kv_heads, keys, dim = call.k.shape
    head_bytes = max(keys, 1) * (dim + call.v.shape[3]) * call.k.dtype.itemsize
    min_sections = ceil_div(batch * kv_heads, max(1, SECTION_BYTES // head_bytes))
    if call.causal:  # a section that is one round long would give a block the same length of tile in every round
        min_sections = min(min_sections, max(1, round(count_tiles(call, shape) / (2 * target.sms))))
    section_heads = ceil_div(batch * kv_heads, min_sections)
    section = section_heads * gqa_ratio(call) // _packed_heads(call, shape)
    fields = {"section": section, "sections": ceil_div(batch * kv_heads, section_heads)}
    return min(target.sms, count_tiles(call, shape)), fields


def _stream_k(call: Any, shape: TileShape, target: Target, scratch: Scratch) -> tuple[int, dict[str, Any]]:
    """The blocks, and the fields for schedule_stream_k and combine.cuh."""
    (q, _, v), pack = _tensors(call), _packed_heads(call, shape)
    groups, row_floats = q.shape[-2] // pack, v.shape[-1] + PARTIAL_ROW_PADDING
    rows = pack * (1 if call.paged else q.shape[1])
    sequences, max_rows = q.shape[0], rows
    if call.paged and call.query_starts:  # with the two for its padding
        sequences, max_rows = call.kv_lengths.shape[0] + 2, min(q.shape[0] * rows, MAX_SPLIT_ROWS)
    tile_steps = max(1, ceil_div(records.max_keys(call), shape.block_n))
    steps = sequences * ceil_div(max_rows, shape.block_m) * groups * tile_steps
    worker = math.gcd(groups, MAX_WORKER_BLOCKS)
    if steps // worker > MAX_STEPS:
        raise ValueError(
            f"q against {records.max_keys(call)} keys a sequence could take {steps // worker} steps, "
            f"above the limit of {MAX_STEPS}: use a smaller batch, or a narrower page_table"
        )
    blocks = max(min(target.sms, steps) // worker, 1) * worker
    combined_rows = max(MIN_COMBINED_ROWS, min(rows, shape.block_m))
    return blocks, {
        "WORKER_BLOCKS": worker,
        "counters": Address.of(scratch.take((blocks,), torch.int64)),
        "partials": Address.of(scratch.take((blocks, 2, shape.block_m, row_floats), torch.float32)),
        "split_cost": combined_rows / COMBINED_ROWS_PER_STEP / (groups // worker),
    }


def _sources(call: Any, shape: TileShape) -> dict[str, Any]:
    named, pack = dict(zip("qkv", _tensors(call), strict=True)), _packed_heads(call, shape)
    if shape.cp_async:
        return {name: records.heads(f"{name.upper()}Heads", tensor) for name, tensor in named.items()}
    maps = {name: TensorMap(tensor, 1, SLAB, (1, shape.block_n)) for name, tensor in named.items()}
    return maps | {"q": TensorMap(named["q"], pack, SLAB, (1, shape.block_m // pack))}


def build(call: Any, shape: TileShape, target: Target, scratch: Scratch, qkv: Record | None = None) -> Launch:
    heads, dim, dtype = call.q.shape[1], call.q.shape[-1], call.q.dtype
    ratio, pack, value_dim = gqa_ratio(call), _packed_heads(call, shape), _tensors(call)[2].shape[-1]
    wide = shape.head.wide
    acc_columns = shape.head.value_slabs * SLAB // 2 if wide else value_dim
    grid, schedule = _stream_k(call, shape, target, scratch) if shape.split_kv else _whole_tiles(call, shape, target)
    arguments = Record(
        "Arguments",
        SPLIT_KV=shape.split_kv,
        CP_ASYNC=shape.cp_async,
        **_sources(call, shape),
        qv=call.qv and records.heads("QvHeads", call.qv),
        batch=records.batch(call),
        key_range=call.key_range and records.indices("KeyRanges", call.key_range),
        sinks=call.sinks and view("Sinks", call.sinks, general=True),
        qkv=qkv,
        lse=Address(torch.float32, out_slot(call) - 1) if call.returns_lse else None,
        out=Address(dtype, out_slot(call)),
        heads=heads,
        groups=heads // pack,
        groups_per_kv_head=ratio // pack,
        causal=int(call.causal),
        window=min(call.window or MAX_EXTENT, MAX_EXTENT),
        max_split_tokens=MAX_SPLIT_ROWS // ratio,
        scale=Number(SCALE),
        softcap=Number(SOFTCAP),
        **schedule,
    )
    constants: Constants = {
        "Element": dtype,
        "HEAD_DIM": dim,
        "VALUE_DIM": value_dim,
        "WIDE": wide,
        "ACC_COLUMNS": acc_columns,
        "BLOCK_M": shape.block_m,
        "BLOCK_N": shape.block_n,
        "PACK": pack,
        "PARTIAL_ROW_FLOATS": value_dim + PARTIAL_ROW_PADDING,
        "QUERIES_IN_REGISTERS": shape.queries_in_registers,
        "FUSED_APPEND": shape.fused_append,
        "EARLY_SCHEDULE": call.settled >= records.Settled.TABLES,
        "EARLY_LOADS": call.settled >= records.Settled.CACHE and shape.fused_append,
        "SOFTCAP": call.softcap is not None,
        "POSITIVE_SCALE": is_positive(call.scale),
        "ZERO_V_TAIL": bool(call.key_range) and not shape.cp_async,
    }
    plan = pipeline_of(shape)
    qk = mma_source(dtype, shape.block_n, None if shape.queries_in_registers else False, False, "mma_qk")
    pv = mma_source(dtype, acc_columns // (1 + wide), False if wide else None, True, "mma_pv")
    mainloop = f'#include "ops/attention/kernels/{"wide_" * wide}mainloop.cuh"'
    header = "ops/attention/kernels/flash_attention.cuh"
    optional = {"NewKv": shape.fused_append, "MoreValues": wide}  # of the plan's buffers
    absent = " ".join(f"using {name} = Absent;" for name, present in optional.items() if not present)
    kernel, packed = assemble("flash_attention", header, constants, arguments, plan.source(), absent, qk, pv, mainloop)
    return Launch(kernel, packed, grid, plan.threads, plan.shared_bytes, pipeline=plan)
