"""The argument struct of a product's kernel."""

import torch

from warploom.gemm.im2col import Neighbours, Route, Window, divisor, piece_of, tap_pitch
from warploom.gemm.problem import EPS, OUT_SCALE, RESIDUAL_SCALE, VECTOR, Channels, Problem, Segment
from warploom.gemm.program import NUMBER
from warploom.gemm.tiles import LINE_BYTES, PLACES_BYTES, SLAB, WARP_ROWS, Shape, Tiling
from warploom.runtime.arguments import Address, Long, Number, Record, TensorMap, view
from warploom.runtime.integers import ceil_div
from warploom.runtime.layout import Layout


def element_of(problem: Problem) -> torch.dtype:
    """The kernel's 16-bit type, which is of no account where x is quantised."""
    return torch.bfloat16 if problem.form.activations else problem.x.dtype


def _schedule(tiling: Tiling, grouped: bool) -> Record:
    high, wide, unit_rows, unit_columns = (
        tiling.cluster_rows,
        tiling.cluster_columns,
        tiling.unit_rows,
        tiling.unit_columns,
    )
    return Record(
        "Schedule",
        cluster_rows=divisor(high),
        cluster_columns=divisor(wide),
        sharers=divisor(high * wide),
        splits=divisor(tiling.splits),
        band_units=divisor(tiling.band * unit_columns),
        heights=[divisor(tiling.band), divisor(unit_rows % tiling.band or tiling.band)],
        whole_bands=unit_rows // tiling.band,
        units=unit_columns if grouped else unit_rows * unit_columns,
        steps=tiling.steps,
        column_pattern=(1 << high) - 1,
        row_pattern=sum(1 << column * high for column in range(wide)),
    )


def line_of(layout: Layout) -> int:
    return LINE_BYTES // layout.dtype.itemsize


def _map(matrix: Layout, rows: int, stacked: bool = False) -> TensorMap:
    return TensorMap(matrix, rows, line_of(matrix), (1,) * stacked)


def _edge_maps(matrix: Layout, rows: int, stacked: bool = False) -> list[TensorMap]:
    """For whole boxes of so many rows, and for a last one that is lower. See gemm/loader.cuh."""
    height = matrix.shape[-2] if stacked else matrix.rows
    return [_map(matrix, rows if height >= rows else 0, stacked), _map(matrix, height % rows, stacked)]


def _weight_maps(weight: Layout, tiling: Tiling, problem: Problem) -> list[TensorMap]:
    if problem.transposed:
        return [_map(weight.transposed(), SLAB // tiling.cluster_rows, problem.grouped)]
    return _edge_maps(weight, tiling.variant.tile_columns // tiling.cluster_rows, problem.grouped)


def _x_maps(problem: Problem, tiling: Tiling) -> list[TensorMap]:
    rows = tiling.variant.shape.rows // tiling.cluster_columns
    if isinstance(problem.taps, Window):
        heights, walk = (rows * (problem.rows >= rows), problem.rows % rows), problem.taps.traversal(problem.x)
        return [TensorMap(problem.x, height, piece_of(problem.x), traversal=walk) for height in heights]
    return [_map(problem.x, rows)] if problem.grouped else _edge_maps(problem.x, rows)


def _taps_record(taps: Window | Neighbours, source: Layout) -> Record:
    pieces = divisor(tap_pitch(source) // piece_of(source))
    common = {"count": taps.taps, "channels": source.shape[-1], "pieces": pieces, "sources": source.rows}
    return Record("Taps", **common, **taps.fields(source))


def _channels_record(problem: Problem, channels: Channels) -> Record:
    """They take the scale of an integer result, unless the program applies it."""
    scales = not problem.out.dtype.is_floating_point and (NUMBER, OUT_SCALE) not in problem.program.steps
    return Record(
        "ChannelVectors",
        **{
            name: each and view(f"{name.title()}Vector", each, general=True)
            for name, each in channels._asdict().items()
        },
        eps=Number(EPS),
        residual_scale=Number(RESIDUAL_SCALE),
        out_scale=Number(OUT_SCALE) if scales else None,
    )


def _side_fields(problem: Problem, segment: Segment) -> dict[str, object]:
    """Of a segment: what its weight has beside its values."""
    firsts = [sides[0] for sides in segment.sides if sides]
    if problem.form.kind == "2:4":
        pitches = [Long(side.strides[0] * side.dtype.itemsize // PLACES_BYTES) for side in firsts]
        return {"places": [Address.of(side)._replace(dtype=torch.uint8) for side in firsts], "places_pitch": pitches}
    if problem.form.kind == "blocks":
        return dict(zip(("runs", "depths"), map(Address.of, segment.sides[0]), strict=True))
    return {"scales": list(map(Address.of, firsts))}


def _form_fields(problem: Problem) -> dict[str, object]:
    form, segment = problem.form, problem.segments[0]
    side = segment.sides[0][0] if any(segment.sides) else segment.weights[0]
    return {
        "x_scales": problem.x_scales and Address.of(problem.x_scales),
        "row_tiles": problem.row_tiles and Address.of(problem.row_tiles),
        "expert_stride": Long(segment.weights[0].strides[0]) if problem.grouped and problem.gather else None,
        "expert_scales": Long(side.strides[0]) if problem.grouped and form.quantised else None,
        "scale_pitch": side.shape[-1] if form.block_scales else None,
        "last_slab": side.shape[0] - 1 if form.kind == "2:4" else None,
    }


def _segment_record(problem: Problem, segment: Segment, first_tile: int, gather: bool, pairs: bool) -> Record:
    biases = [bias for bias in problem.biases if bias]
    pairs = pairs and all(bias.whole_vectors(2) for bias in biases)
    absent = Layout(0, (2,), (1,), biases[0].dtype if biases else element_of(problem))
    views = [view("BiasView", bias or absent, vector=2 if pairs else 1, general=True) for bias in segment.biases]
    for record, bias in zip(views, segment.biases, strict=True):
        if not bias:
            record.fields["data"] = Address(absent.dtype)
    matrices = [weight._replace(shape=weight.shape[-2:], strides=weight.strides[-2:]) for weight in segment.weights]
    return Record(
        "Segment",
        first_tile=first_tile,
        column=segment.column,
        width=segment.width,
        biases=views,
        weights=[view("WeightView", matrix, general=True) for matrix in matrices] if gather else None,
        **_side_fields(problem, segment),
    )


def _in_pairs(problem: Problem, shape: Shape) -> bool:
    """Whether a thread's results are pairs of neighbours in a row, none of which a segment's edge divides."""
    return not shape.swapped and all(segment.width % 2 == 0 for segment in problem.segments)


def operand_views(problem: Problem, shape: Shape) -> list[Record]:
    return [
        view(f"Operand{index}", layout, vector=2 if _in_pairs(problem, shape) else 1, general=shape.swapped)
        for index, layout in enumerate(problem.operands)
    ]


def stores_by_tma(problem: Problem, shape: Shape) -> bool:
    return problem.tma_stores and not shape.swapped


def arguments_of(problem: Problem, tiling: Tiling) -> Record:
    variant, shape, x = tiling.variant, tiling.variant.shape, problem.x
    segments, tiles = [], 0
    for segment in problem.segments:
        segments.append(_segment_record(problem, segment, tiles, variant.gather, _in_pairs(problem, shape)))
        tiles += ceil_div(segment.width, variant.tile_columns)
    out_maps = [TensorMap(out, WARP_ROWS, variant.box_columns) for out in problem.outs if stores_by_tma(problem, shape)]
    weight_maps = [[_weight_maps(w, tiling, problem) for w in segment.weights] for segment in problem.segments]
    x_by_tma = variant.route == Route.TMA and not variant.resident_x
    gain = problem.norm and problem.norm.weight
    return Record(
        "Arguments",
        x_maps=_x_maps(problem, tiling) if x_by_tma else None,
        gain_map=TensorMap(gain, 1, SLAB) if gain and variant.scaled_x else None,
        weight_maps=None if variant.gather else weight_maps,
        out_maps=out_maps,
        x=None if x_by_tma else view("XView", x, vector=VECTOR, general=True),
        norm=problem.norm.record() if problem.norm and variant.fused_norm else None,
        taps=problem.taps and _taps_record(problem.taps, x),
        channels=problem.channels and _channels_record(problem, problem.channels),
        residual=problem.residual and view("ResidualView", problem.residual, general=True),
        out=None if out_maps and not problem.grouped else view("OutView", problem.out, general=True),
        segments=segments,
        **{f"operand{index}": record for index, record in enumerate(operand_views(problem, shape))},
        numbers=[Number(slot) for slot in range(len(problem.program.numbers))],
        schedule=_schedule(tiling, problem.grouped),
        row_count=divisor(x.rows) if variant.resident_x else None,
        row_vectors=divisor(max(1, problem.depth // VECTOR)) if variant.resident_x else None,
        rows=problem.rows,
        depth=problem.depth,
        constant_weight=int(problem.constant_weight),
        prefetch_steps=tiling.prefetch_steps,
        weight_read_once=int(tiling.weight_read_once),
        **_form_fields(problem),
    )
