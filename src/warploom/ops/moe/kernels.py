"""The launches of the small kernels around the grouped GEMMs."""

from typing import Any

import torch

from warploom.formats.packed import WeightLayout, policy_of, rows_of
from warploom.gemm.program import Program
from warploom.gemm.wgmma import WARP_ROWS
from warploom.ops.moe.routing import LEAST_TOTAL
from warploom.ops.norm.plan import MAX_ROW_WARPS, norm_layout, row_arguments
from warploom.pipeline.registers import LANES
from warploom.runtime.arguments import Address, Long, Number, Record, TensorMap, view
from warploom.runtime.integers import ceil_div
from warploom.runtime.layout import VECTOR, VECTOR_BYTES, Layout
from warploom.runtime.plan import Constants, Launch, assemble
from warploom.runtime.target import Target

MOST_THREADS = MAX_EXPERTS = 1024  # a block has a thread for each expert
ROUTING_WARPS = 4
PAIRS_IN_FLIGHT, MOST_CLUSTER_BLOCKS = 4, 8
ZEROED_BYTES = 1 << 16  # of the result, for each block that may have to clear it
COMBINING_THREADS, ROWS_IN_FLIGHT = 128, 8
GATING_THREADS = 256
# Of a router that is computed in registers: the columns of a span, of which each warp has a part, and how many fit.
SPAN, MOST_SPANS, PROJECTED_TOKENS = MAX_ROW_WARPS * 4 * VECTOR, 6, 8
# A dispatching block leaves registers for two of a GEMM's up to so many spans and experts, and else for one.
FEW_SPANS, FEW_EXPERTS, FEW_REGISTERS, MOST_REGISTERS = 4, 128, 64, 104
# What the memory delivers between the choice of experts and the first GEMM's own loads, and the least for one row.
PREFETCHED_BYTES, LEAST_PREFETCH, PREFETCHING_BLOCKS = 12 << 20, 256, 30
_NO_ROW: Constants = {"SKIPPED": -1, "UNKNOWN": -2}  # the place of a pair whose id is negative, or past the last expert


def experts_fallback_reason(experts: int) -> str | None:
    return f"there are {experts} experts, and the kernels take up to {MAX_EXPERTS}" if experts > MAX_EXPERTS else None


def _whole_warps(threads: int) -> int:
    return min(MOST_THREADS, max(1, ceil_div(threads, LANES)) * LANES)


def _routing(routing: Any, experts: int, held: range) -> Record:
    """For routing.cuh, from the layouts of a Routing."""
    return Record(
        "Routing",
        EXPERTS_A_LANE=ceil_div(experts, LANES),
        SIGMOID=routing.score == "sigmoid",
        RENORMALIZE=routing.renormalize,
        BY_LOGIT=routing.ranks_by_logit,
        GROUPS=routing.groups if routing.top_groups < routing.groups else 1,
        bias=routing.bias and view("SelectionBias", routing.bias, general=True),
        experts=experts,
        top_k=routing.top_k,
        top_groups=routing.top_groups,
        group_top=routing.group_top,
        scale=routing.scale,
        least_total=LEAST_TOTAL,
        first_held=held.start,
        held=len(held),
    )


def route(logits: Layout, routing: Any, held: range, ids: Layout, weights: Layout) -> Launch:
    arguments = Record(
        "Arguments",
        logits=view("Logits", logits, general=True),
        routing=_routing(routing, logits.shape[-1], held),
        ids=Address.of(ids),
        weights=Address.of(weights),
        tokens=logits.rows,
    )
    kernel, packed = assemble("route_tokens", "ops/moe/route.cuh", {"WARPS": ROUTING_WARPS} | _NO_ROW, arguments)
    return Launch(kernel, packed, ceil_div(logits.rows, ROUTING_WARPS), ROUTING_WARPS * LANES)


def _tiles(table: Layout, experts: int, tile_rows: int) -> dict[str, Any]:
    """The fields that tiles.cuh reads."""
    return {"table": Address.of(table), "experts": experts, "tile_rows": tile_rows}


def arrange(ids: Layout, experts: int, tile_rows: int, table: Layout, places: Layout, target: Target) -> Launch:
    """Sort the (token, id) pairs by expert: each pair's row or one of _NO_ROW, and the table of tiles."""
    pairs, blocks, most = places.shape[0], 1, min(MOST_CLUSTER_BLOCKS, target.grain or target.sms)
    while blocks * MOST_THREADS * PAIRS_IN_FLIGHT < pairs and 2 * blocks <= most:
        blocks *= 2
    arguments = Record(
        "Arguments",
        ids=view("Ids", ids, general=True),
        places=Address.of(places),
        **_tiles(table, experts, tile_rows),
        pairs=pairs,
        top_k=ids.shape[-1],
    )
    constants: Constants = {"MOST_THREADS": MOST_THREADS, "BATCH": PAIRS_IN_FLIGHT, "MOST_BLOCKS": MOST_CLUSTER_BLOCKS}
    kernel, packed = assemble("arrange_pairs", "ops/moe/arrange.cuh", constants | _NO_ROW, arguments)
    return Launch(kernel, packed, 1, _whole_warps(max(experts, pairs)), cluster_blocks=blocks)


def can_dispatch(tokens: int, experts: int, top_k: int) -> bool:
    """A word has a bit for each token, and a block a thread for each expert and pair."""
    return tokens <= LANES and max(experts, tokens * top_k) <= MAX_ROW_WARPS * LANES


def can_project(x: Layout, router: Layout, top_k: int) -> bool:
    """Whether the dispatching kernel can also compute the logits: see projection.cuh."""
    experts, width = router.shape
    fits = x.rows <= PROJECTED_TOKENS and experts <= MOST_CLUSTER_BLOCKS * WARP_ROWS and width <= MOST_SPANS * SPAN
    vectors = router.dtype == x.dtype and x.whole_vectors(VECTOR) and router.whole_vectors(VECTOR)
    return fits and vectors and can_dispatch(x.rows, experts, top_k)


def _first_bytes(experts: WeightLayout, pairs: int) -> Record:
    """The part of the chosen experts that is prefetched. A GEMM that dequantises could not catch up with it."""
    matrices = rows_of(experts, 0, experts.shape[1])[0]
    (_, rows, columns), size = matrices.shape, matrices.dtype.itemsize
    pays = TensorMap.can_address_axes(matrices) and not policy_of(experts).dequantises
    return Record(
        "FirstBytes",
        data=Address.of(matrices)._replace(dtype=torch.uint8),
        expert_pitch=Long(matrices.strides[0] * size),
        pitch=Long(matrices.strides[1] * size),
        rows=rows,
        bytes=min(columns * size, PREFETCHED_BYTES // (pairs * rows)) // LEAST_PREFETCH * LEAST_PREFETCH * pays,
    )


def dispatch(
    call: Any, held: range, weights: Layout, out: Layout, tile_rows: int, table: Layout, **rows: Any
) -> Launch:
    """`route`, `arrange` and `plan_norm` as one launch, for the layouts of a call. rows: the last one's options."""
    constants, fields = row_arguments(call.x, norm_layout(call.norm), out, warps=MAX_ROW_WARPS, **rows)
    spans, cluster = (ceil_div(call.x.shape[-1], SPAN), ceil_div(call.count, WARP_ROWS)) if call.router else (0, 1)
    constants["REGISTERS"] = FEW_REGISTERS if spans <= FEW_SPANS and call.count <= FEW_EXPERTS else MOST_REGISTERS
    arguments = Record(
        "Arguments",
        WARP_SPANS=spans,
        **fields | _tiles(table, len(held), tile_rows),
        logits=call.logits and view("Logits", call.logits, general=True),
        router=call.router and view("RouterWeight", call.router, vector=VECTOR, general=True),
        router_bias=call.router_bias and view("RouterBias", call.router_bias, general=True),
        routing=_routing(call.routing, call.count, held),
        weights=Address.of(weights),
        first=(first := _first_bytes(call.gate_up, out.rows)),
    )
    kernel, packed = assemble("dispatch_tokens", "ops/moe/dispatch.cuh", constants | _NO_ROW, arguments)
    blocks = 1 + call.x.rows + PREFETCHING_BLOCKS * bool(first.fields["bytes"])
    return Launch(kernel, packed, ceil_div(blocks, cluster), MAX_ROW_WARPS * LANES, cluster_blocks=cluster)


def gate(pairs: Layout, program: Program, out: Layout) -> Launch:
    """Both are dense, and in whole vectors."""
    vectors, numbers = out.nbytes // VECTOR_BYTES, [Number(slot) for slot in range(len(program.numbers))]
    arguments = Record(
        "Arguments", pairs=Address.of(pairs), out=Address.of(out), vectors=Long(vectors), numbers=numbers
    )
    constants: Constants = {"Element": out.dtype, "THREADS": GATING_THREADS}
    kernel, packed = assemble("gate_pairs", "ops/moe/gate.cuh", constants, arguments, program.source(0))
    return Launch(kernel, packed, ceil_div(vectors, GATING_THREADS), GATING_THREADS)


def arrange_groups(ends: Layout, tile_rows: int, table: Layout, out: Layout, target: Target) -> Launch:
    """The table of tiles for rows that are sorted already, and zeros in the rows of `out` that it leaves out."""
    experts, blocks = ends.shape[0], min(target.sms, ceil_div(out.nbytes, ZEROED_BYTES))
    arguments = Record(
        "Arguments",
        ends=Address.of(ends),
        stride=Long(ends.strides[0]),
        out=Address.of(out),
        **_tiles(table, experts, tile_rows),
        rows=out.shape[0],
        width=out.shape[1],
    )
    constants: Constants = {"Element": out.dtype, "MOST_THREADS": MOST_THREADS}
    kernel, packed = assemble("arrange_groups", "ops/moe/groups.cuh", constants, arguments)
    return Launch(kernel, packed, blocks, _whole_warps(max(experts, 8 * LANES)))


def combine(
    call: Any, rows: Layout, places: Layout, weights: Layout, out: Layout, target: Target, settled: bool = False
) -> Launch:
    """Each token's sum of weights times the rows at its places. An unknown expert's row is NaN, if it counts.

    call: the layouts of what else is added. settled: all but the rows were complete before this can start.
    """
    top_k, vectors = weights.shape[-1], ceil_div(out.shape[-1], VECTOR)
    threads = min(_whole_warps(vectors), COMBINING_THREADS if out.rows >= target.sms else LANES)
    batch = max(1, min(top_k, ROWS_IN_FLIGHT if rows.whole_vectors(VECTOR) else ROWS_IN_FLIGHT // 4))
    constants: Constants = {"Element": out.dtype, "MOST_THREADS": COMBINING_THREADS, "BATCH": batch}
    arguments = Record(
        "Arguments",
        rows=view("Rows", rows, vector=VECTOR, general=True),
        weights=view("Weights", weights, general=True),
        places=Address.of(places),
        residual=call.residual and view("Residual", call.residual, vector=VECTOR, general=True),
        shared=call.shared and view("Shared", call.shared, vector=VECTOR, general=True),
        shared_logits=call.shared_logits and view("SharedLogits", call.shared_logits, general=True),
        out=view("Out", out, vector=VECTOR, general=True),
        settled=int(settled),
        top_k=top_k,
        width=out.shape[-1],
        token_blocks=ceil_div(vectors, threads),
    )
    kernel, packed = assemble("combine_rows", "ops/moe/combine.cuh", constants | _NO_ROW, arguments)
    return Launch(kernel, packed, out.rows * arguments.fields["token_blocks"], threads)
