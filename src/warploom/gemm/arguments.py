"""The argument struct of a GEMM's kernel."""

import torch

from warploom.gemm.im2col import Window, piece_of
from warploom.gemm.policies.operand_b import Segment, box_heights
from warploom.gemm.problem import EPS, OUT_SCALE, RESIDUAL_SCALE, Channels, Problem
from warploom.gemm.program import NUMBER
from warploom.gemm.shapes import Shape
from warploom.gemm.tiles import Tiling
from warploom.gemm.wgmma import LINE_BYTES, WARP_ROWS
from warploom.runtime.arguments import Address, Number, Record, TensorMap, divisor, view
from warploom.runtime.integers import ceil_div
from warploom.runtime.layout import VECTOR, Layout


def _grid(tiling: Tiling, grouped: bool) -> Record:
    high, wide, band = tiling.cluster_rows, tiling.cluster_columns, tiling.band
    return Record(
        "Grid",
        cluster_rows=divisor(high),
        cluster_columns=divisor(wide),
        sharers=divisor(high * wide),
        splits=divisor(tiling.splits),
        band_units=divisor(band * tiling.unit_columns),
        heights=[divisor(band), divisor(tiling.unit_rows % band or band)],
        whole_bands=tiling.unit_rows // band,
        units=tiling.unit_columns * (1 if grouped else tiling.unit_rows),
        k_tiles=tiling.k_tiles,
        column_pattern=(1 << high) - 1,
        row_pattern=sum(1 << column * high for column in range(wide)),
    )


def _x_maps(problem: Problem, tiling: Tiling) -> list[TensorMap]:
    x, rows = problem.x, tiling.variant.shape.rows // tiling.cluster_columns
    heights = (rows,) if problem.grouped else box_heights(problem.rows, rows)
    if isinstance(problem.taps, Window):
        return [TensorMap(x, height, piece_of(x), traversal=problem.taps.traversal(x)) for height in heights]
    return [TensorMap(x, height, LINE_BYTES // x.dtype.itemsize, (1,) * problem.batched) for height in heights]


def _channels(problem: Problem, channels: Channels) -> Record:
    """The scale of an integer result is folded into them, unless the program applies it."""
    scales = not problem.out.dtype.is_floating_point and (NUMBER, OUT_SCALE) not in problem.program.steps
    vectors = channels._asdict().items()
    return Record(
        "ChannelVectors",
        **{name: vector and view(f"{name.title()}Vector", vector, general=True) for name, vector in vectors},
        eps=Number(EPS),
        residual_scale=Number(RESIDUAL_SCALE),
        out_scale=Number(OUT_SCALE) if scales else None,
    )


def _in_pairs(problem: Problem, shape: Shape) -> bool:
    """Whether a thread's results are pairs of neighbours in a row, none of which a segment's edge divides."""
    return (problem.b.dequantises or not shape.swap_ab) and all(segment.width % 2 == 0 for segment in problem.segments)


def _segment(problem: Problem, segment: Segment, first_tile: int, shape: Shape) -> Record:
    given = [bias for bias in problem.biases if bias]
    pairs = _in_pairs(problem, shape) and all(bias.whole_vectors(2) for bias in given)
    stand_in = Layout(0, (2,), (1,), given[0].dtype if given else torch.bfloat16)
    views = [view("BiasView", bias or stand_in, vector=2 if pairs else 1, general=True) for bias in segment.biases]
    for record, bias in zip(views, segment.biases, strict=True):
        if not bias:
            record.fields["data"] = Address(stand_in.dtype)
    return Record(
        "Segment",
        ANY_BIAS=bool(given),
        EVERY_BIAS=all(problem.biases),
        first_tile=first_tile,
        column=segment.column,
        width=segment.width,
        biases=views,
        **problem.b.segment_fields(segment),
    )


def operand_views(problem: Problem, shape: Shape) -> list[Record]:
    return [
        view(f"Operand{index}", layout, vector=2 if _in_pairs(problem, shape) else 1, general=shape.swap_ab)
        for index, layout in enumerate(problem.operands)
    ]


def arguments_of(problem: Problem, tiling: Tiling) -> Record:
    variant, x, grouped = tiling.variant, problem.x, problem.grouped
    shape, a, b = variant.shape, variant.a, variant.b
    segments, tiles = [], 0
    for segment in problem.segments:
        segments.append(_segment(problem, segment, tiles, shape))
        tiles += ceil_div(segment.width, variant.tile_columns)
    tma_stores = problem.tma_stores and not shape.swap_ab
    boxes = shape, variant.tile_columns, tiling.cluster_rows
    weight_maps = [[b.maps(part, *boxes) for part in segment.parts] for segment in problem.segments]
    out = view("OutView", problem.out, vector=2 if shape.swap_ab and _in_pairs(problem, shape) else 1, general=True)
    fields = {  # A's policy fills in those that are only None here, which keeps the struct's order
        "x_maps": _x_maps(problem, tiling) if a.by_tma else None,
        "gain_map": None,
        "weight_maps": weight_maps if b.by_tma else None,
        "out_maps": [TensorMap(out, WARP_ROWS, variant.box_columns) for out in problem.outs if tma_stores],
        "x": None if a.by_tma else view("XView", x, vector=VECTOR, general=True),
        "norm": problem.norm.record() if problem.norm and a.fused_norm else None,
        "taps": problem.taps and problem.taps.record(x),
        "channels": problem.channels and _channels(problem, problem.channels),
        "residual": problem.residual and view("ResidualView", problem.residual, general=True),
        "out": None if tma_stores and not grouped else out,
        "segments": segments,
        **{f"operand{index}": record for index, record in enumerate(operand_views(problem, shape))},
        "numbers": [Number(slot) for slot in range(len(problem.program.numbers))],
        "grid": _grid(tiling, problem.routed),
        "batches": divisor(problem.experts) if problem.batched else None,
        "row_count": None,
        "row_vectors": None,
        "rows": problem.rows,
        "depth": problem.depth,
        "constant_weight": int(problem.constant_weight),
        "prefetch_k_tiles": tiling.prefetch_k_tiles,
        "weight_read_once": int(tiling.weight_read_once),
        "x_scales": problem.x_scales and Address.of(problem.x_scales),
        "row_tiles": problem.row_tiles and Address.of(problem.row_tiles),
    }
    return Record("Arguments", **fields | a.fields(x, problem.norm) | b.fields(*problem.segments[0].parts[0]))
