"""One launch of attend.cuh."""

import math
from typing import Any

import torch

from warploom.gemm.wgmma import MMA_ROWS, SLAB, mma_source
from warploom.ops.attention.kernels import records
from warploom.ops.attention.kernels.shapes import Shape, pipeline_of
from warploom.ops.attention.problem import SCALE, SOFTCAP, Dense, Paged, Settled
from warploom.runtime.arguments import Address, Number, Record, TensorMap, view
from warploom.runtime.checks import MAX_EXTENT
from warploom.runtime.integers import ceil_div
from warploom.runtime.layout import Layout
from warploom.runtime.plan import Constants, Launch, Scratch, assemble
from warploom.runtime.target import Target

MOST_PACKED_HEADS = 16  # where whole tiles are dealt, whose rows must hold whole tokens for TMA
MOST_SPLIT_ROWS = 4 * MMA_ROWS  # of a sequence and key head. Each tile of them reads the keys again.
MOST_STEPS = 2**30  # that share.cuh can count
LARGEST_GANG = 8
BAND_BYTES = 12 << 20  # two bands meet in L2, of which an SM reaches half directly
MERGED_ROWS_A_STEP, FEWEST_MERGED_ROWS = 40, 4  # how many rows of parts a block adds up in the time of a step
PART_ROW_PADDING = 4  # floats after the sums in merge.cuh's PartRow


def _tensors(problem: Dense | Paged) -> tuple[Layout, Layout, Layout]:
    if isinstance(problem, Dense):
        return records.by_token(problem.q), records.by_token(problem.k), records.by_token(problem.v)
    return problem.q, problem.k_pages, problem.v_pages


def head_ratio(problem: Dense | Paged) -> int:
    q, k, _ = _tensors(problem)
    return q.shape[-2] // k.shape[-2]


def tma_can_load(problem: Dense) -> bool:
    return all(map(TensorMap.can_address_axes, _tensors(problem)))


def _packed_heads(problem: Dense | Paged, shape: Shape) -> int:
    return head_ratio(problem) if shape.splits else math.gcd(head_ratio(problem), MOST_PACKED_HEADS)


def count_tiles(problem: Dense, shape: Shape) -> int:
    (batch, heads, tokens, _), pack = problem.q.shape, _packed_heads(problem, shape)
    return batch * heads // pack * ceil_div(tokens * pack, shape.rows)


def _dealing(problem: Dense | Paged, shape: Shape, device: Target) -> tuple[int, dict[str, Any]]:
    """The blocks, and the fields for deal.cuh."""
    if isinstance(problem, Paged):
        return device.sms, {}
    batch, key_heads, keys, dim = problem.k.shape
    head_bytes = 2 * max(keys, 1) * dim * problem.k.dtype.itemsize
    even_bands = ceil_div(batch * key_heads, max(1, BAND_BYTES // head_bytes))
    band_heads = ceil_div(batch * key_heads, even_bands)
    band = band_heads * head_ratio(problem) // _packed_heads(problem, shape)
    return min(device.sms, count_tiles(problem, shape)), {
        "band": band,
        "bands": ceil_div(batch * key_heads, band_heads),
    }


def _sharing(problem: Dense | Paged, shape: Shape, device: Target, scratch: Scratch) -> tuple[int, dict[str, Any]]:
    """The blocks, and the fields for share.cuh and merge.cuh."""
    q, k, _ = _tensors(problem)
    key_heads, dim = k.shape[-2:]
    rows = head_ratio(problem) * (q.shape[1] if isinstance(problem, Dense) else 1)
    sequences, most_rows = q.shape[0], rows
    if isinstance(problem, Paged) and problem.query_starts:  # with the two for its padding
        sequences, most_rows = problem.kv_lengths.shape[0] + 2, min(q.shape[0] * rows, MOST_SPLIT_ROWS)
    tile_steps = max(1, ceil_div(records.most_keys(problem), shape.keys))
    steps = sequences * ceil_div(most_rows, shape.rows) * key_heads * tile_steps
    gang = math.gcd(key_heads, LARGEST_GANG)
    if steps // gang > MOST_STEPS:
        raise ValueError(
            f"q against {records.most_keys(problem)} keys a sequence could take {steps // gang} steps, "
            f"above the limit of {MOST_STEPS}: use a smaller batch, or a narrower page_table"
        )
    blocks = max(min(device.sms, steps) // gang, 1) * gang
    merged_rows = max(FEWEST_MERGED_ROWS, min(rows, shape.rows))
    return blocks, {
        "GANG": gang,
        "tallies": Address.of(scratch.take((blocks,), torch.int64)),
        "parts": Address.of(scratch.take((blocks, 2, shape.rows, dim + PART_ROW_PADDING), torch.float32)),
        "part_cost": merged_rows / MERGED_ROWS_A_STEP / (key_heads // gang),
    }


def _sources(problem: Dense | Paged, shape: Shape) -> dict[str, Any]:
    named, pack = dict(zip("qkv", _tensors(problem), strict=True)), _packed_heads(problem, shape)
    if shape.gathers:
        return {name: records.heads(f"{name.upper()}Heads", tensor) for name, tensor in named.items()}
    maps = {name: TensorMap(tensor, 1, SLAB, (1, shape.keys)) for name, tensor in named.items()}
    return maps | {"q": TensorMap(named["q"], pack, SLAB, (1, shape.rows // pack))}


def build(
    problem: Dense | Paged, shape: Shape, device: Target, scratch: Scratch, fresh: Record | None = None
) -> Launch:
    (heads, dim), dtype, scoring = problem.out.shape[-2:], problem.out.dtype, problem.scoring
    ratio, pack = head_ratio(problem), _packed_heads(problem, shape)
    blocks, schedule = _sharing(problem, shape, device, scratch) if shape.splits else _dealing(problem, shape, device)
    dense = problem if isinstance(problem, Dense) else None
    key_range = dense and dense.key_range
    settled = problem.settled if isinstance(problem, Paged) else Settled.NOTHING
    arguments = Record(
        "Arguments",
        SPLITS=shape.splits,
        GATHERS=shape.gathers,
        **_sources(problem, shape),
        batch=records.batch(problem),
        key_range=key_range and records.indices("KeyRanges", key_range),
        sinks=scoring.sinks and view("Sinks", scoring.sinks, general=True),
        fresh=fresh,
        lse=dense and dense.lse and Address.of(dense.lse),
        out=Address.of(problem.out),
        heads=heads,
        groups=heads // pack,
        groups_a_key_head=ratio // pack,
        causal=int(not dense or dense.causal),
        window=min(scoring.window or MAX_EXTENT, MAX_EXTENT),
        most_split_tokens=MOST_SPLIT_ROWS // ratio,
        scale=Number(SCALE),
        softcap=Number(SOFTCAP),
        **schedule,
    )
    constants: Constants = {
        "Element": dtype,
        "DIM": dim,
        "ROWS": shape.rows,
        "KEYS": shape.keys,
        "PACK": pack,
        "PART_ROW_FLOATS": dim + PART_ROW_PADDING,
        "QUERIES_IN_REGISTERS": shape.queries_in_registers,
        "PLANS_EARLY": settled >= Settled.TABLES,
        "LOADS_EARLY": settled >= Settled.CACHE,
        "CAPPED": scoring.capped,
        "POSITIVE_SCALE": scoring.positive_scale,
        "CLEANS_VALUES": bool(key_range) and not shape.gathers,
    }
    plan = pipeline_of(shape)
    scores = mma_source(dtype, shape.keys, None if shape.queries_in_registers else False, False, "mma_scores")
    sums = mma_source(dtype, dim, None, True, "mma_sums")
    header = "ops/attention/kernels/attend.cuh"
    switch = f"#define PREPARES {shape.prepares:d}"  # which decides what buffers there are
    kernel, packed = assemble("attend", header, constants, arguments, switch, plan.source(), scores, sums)
    return Launch(kernel, packed, blocks, plan.threads, plan.shared_bytes, pipeline=plan)
