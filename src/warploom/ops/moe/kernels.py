"""The launches of the small kernels around the grouped GEMMs."""

from typing import Any

from warploom.ops.moe.routing import LEAST_TOTAL
from warploom.pipeline.registers import LANES
from warploom.runtime.arguments import Address, Long, Record, view
from warploom.runtime.integers import ceil_div
from warploom.runtime.layout import VECTOR, Layout
from warploom.runtime.plan import Constants, Launch, assemble
from warploom.runtime.target import Target

MOST_THREADS = MAX_EXPERTS = 1024  # a block has a thread for each expert
ROUTING_WARPS = 4
PAIRS_IN_FLIGHT, MOST_SORTING_BLOCKS = 4, 8
ZEROED_BYTES = 1 << 16  # of the result, for each block that may have to clear it
COMBINING_THREADS, ROWS_IN_FLIGHT = 128, 8
_NO_ROW: Constants = {"SKIPPED": -1, "UNKNOWN": -2}  # the place of a pair whose id is negative, or past the last expert


def experts_fallback_reason(experts: int) -> str | None:
    return f"there are {experts} experts, and the kernels take up to {MAX_EXPERTS}" if experts > MAX_EXPERTS else None


def _whole_warps(threads: int) -> int:
    return min(MOST_THREADS, max(1, ceil_div(threads, LANES)) * LANES)


def _routing(routing: Any, experts: int) -> Record:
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
    )


def route(logits: Layout, routing: Any, ids: Layout, weights: Layout) -> Launch:
    arguments = Record(
        "Arguments",
        logits=view("Logits", logits, general=True),
        routing=_routing(routing, logits.shape[-1]),
        ids=Address.of(ids),
        weights=Address.of(weights),
        tokens=logits.rows,
    )
    kernel, packed = assemble("route_tokens", "ops/moe/route.cuh", {"WARPS": ROUTING_WARPS}, arguments)
    return Launch(kernel, packed, ceil_div(logits.rows, ROUTING_WARPS), ROUTING_WARPS * LANES)


def _tiles(table: Layout, experts: int, tile_rows: int) -> dict[str, Any]:
    """The fields that tiles.cuh reads."""
    return {"table": Address.of(table), "experts": experts, "tile_rows": tile_rows}


def arrange(ids: Layout, experts: int, tile_rows: int, table: Layout, places: Layout, target: Target) -> Launch:
    """Sort the (token, id) pairs by expert: each pair's row or one of _NO_ROW, and the table of tiles."""
    pairs, blocks, most = places.shape[0], 1, min(MOST_SORTING_BLOCKS, target.grain or target.sms)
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
    constants: Constants = {"MOST_THREADS": MOST_THREADS, "BATCH": PAIRS_IN_FLIGHT, "MOST_BLOCKS": MOST_SORTING_BLOCKS}
    kernel, packed = assemble("arrange_pairs", "ops/moe/arrange.cuh", constants | _NO_ROW, arguments)
    return Launch(kernel, packed, 1, _whole_warps(max(experts, pairs)), cluster_blocks=blocks)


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


def combine(rows: Layout, places: Layout, weights: Layout, out: Layout, target: Target) -> Launch:
    """Each token's sum of weights times the rows at its places. An unknown expert's row is NaN, if it counts."""
    top_k, vectors = weights.shape[-1], ceil_div(out.shape[-1], VECTOR)
    threads = min(_whole_warps(vectors), COMBINING_THREADS if out.rows >= target.sms else LANES)
    batch = max(1, min(top_k, ROWS_IN_FLIGHT if rows.whole_vectors(VECTOR) else ROWS_IN_FLIGHT // 4))
    constants: Constants = {"Element": out.dtype, "MOST_THREADS": COMBINING_THREADS, "BATCH": batch}
    arguments = Record(
        "Arguments",
        rows=view("Rows", rows, vector=VECTOR, general=True),
        weights=view("Weights", weights, general=True),
        places=Address.of(places),
        out=Address.of(out),
        top_k=top_k,
        width=out.shape[-1],
        token_blocks=ceil_div(vectors, threads),
    )
    kernel, packed = assemble("combine_rows", "ops/moe/combine.cuh", constants | _NO_ROW, arguments)
    return Launch(kernel, packed, out.rows * arguments.fields["token_blocks"], threads)
