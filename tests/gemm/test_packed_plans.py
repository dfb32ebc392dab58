"""What must hold of the plans for quantised, sparse and grouped weights, over seeded random layers."""

import random
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache
from itertools import product

import pytest
import torch
from four_bit_oracle import KINDS, four_bit
from launch_twin import Block, arguments, config

import warploom as wl
from warploom import catalog
from warploom.formats.api import unwrap
from warploom.formats.packed import PackedWeight, policy_of
from warploom.formats.registry import FORMATS
from warploom.gemm import candidates, cost
from warploom.gemm.build import build
from warploom.gemm.policies.operand_b import LONGEST_EXACT
from warploom.gemm.problem import most_row_tiles
from warploom.gemm.tiles import pipeline_of
from warploom.ops.linear.plan import describe_problem, plan_tiling, record_calls
from warploom.ops.moe.gate import Gate
from warploom.ops.moe.plan import grouped_problem
from warploom.runtime.layout import Layout
from warploom.runtime.plan import dry_run
from warploom.runtime.target import CARDS, H100

TARGETS = list(CARDS.values())
FORMS = ("w8a16", "w8a8", "fp8", "fp8 blocks", "2:4", "blocks", "int4", "int4_32", "mxfp4")
BAND = 16


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def weight_of(form, n, k, seed=0):
    if form == "fp8 blocks":
        scales = meta(-(-n // 128), -(-k // 128), dtype=torch.float32)
        return wl.QuantizedWeight(meta(n, k, dtype=torch.float8_e4m3fn), scales, "fp8", block=(128, 128))
    if form in KINDS:
        return four_bit(form, (n, k), "meta")[0]
    if form not in ("2:4", "blocks"):
        return wl.quantize(meta(n, k), form)
    values = torch.zeros(n, k, dtype=torch.bfloat16)
    corners = values[::128, ::64]
    corners.copy_(torch.rand(corners.shape, generator=torch.Generator().manual_seed(seed)) < 0.3)
    return wl.sparsify(values, "2:4" if form == "2:4" else (128, 128))


def planned(rows, weights, target, **options):
    """The call's problem, and the kernels that it needs with these rows."""
    with record_calls() as calls, dry_run(target, every_size=False) as kernels:
        wl.linear(meta(rows, weights[0].shape[1]), [weight.to("meta") for weight in weights], **options)
    return describe_problem(calls[0]), kernels


def blocks_of(launch):
    c, a = config(launch.kernel), arguments(launch)
    for clusters in {launch.clusters, -(-launch.clusters // 3) if launch.persistent else launch.clusters}:
        grid = clusters * launch.cluster_blocks
        yield c, a, [Block(a, c, index, grid) for index in range(grid)]


def some_tilings(tilings, rng):
    return rng.sample(tilings, min(3, len(tilings)))


@pytest.mark.parametrize("seed", range(6 * len(FORMS)))
def test_every_stored_k_tile_is_taken_once_for_every_tile_of_rows(seed):
    rng, form, target = random.Random(seed), FORMS[seed % len(FORMS)], TARGETS[seed // len(FORMS) % len(TARGETS)]
    rows, k = rng.choice((rng.randint(1, 32), rng.randint(33, 3000))), 4 * rng.randint(1, 400)
    weights = [weight_of(form, rng.randint(1, 2000), k, seed) for _ in range(rng.choice((1, 3)))]
    problem, _ = planned(rows, weights, target)
    for tiling in some_tilings(candidates.tilings(problem, target), rng):
        assert form != "blocks" or tiling.cluster_columns == 1
        for c, a, blocks in blocks_of(plan_tiling(problem, tiling).launches[-1]):
            covered, wanted = defaultdict(list), {}
            runs = [unwrap(weight).parts[1].tolist() for weight in weights] if form == "blocks" else None
            for block in blocks:
                dense = ((*block.locate(unit), block.k_tiles) for unit in block.units)
                for row, segment, column, steps in block.sparse_tiles(runs) if runs else dense:
                    if row < rows and column < a.segments[segment].width:
                        covered[row, segment, column] += steps
            for row in range(0, rows, c.Tile.M):
                for at, weight in enumerate(weights):
                    every = [(column, 0, -(-k // c.Tile.K), 0) for column in range(0, weight.shape[0], c.Tile.N)]
                    for column, first, count, _ in runs[at] if runs else every:
                        wanted[row, at, column] = list(range(first, first + count))
            assert {tile: sorted(steps) for tile, steps in covered.items()} == wanted


def test_uneven_block_rows_are_dealt_evenly():
    weight = weight_of("blocks", 8192, 4096)
    problem, _ = planned(4096, [weight], H100)
    tiling = next(t for t in candidates.tilings(problem, H100) if t.cluster_blocks == 1)
    launch = plan_tiling(problem, tiling).launches[-1]
    blocks = max((blocks for *_, blocks in blocks_of(launch)), key=len)
    loads = [
        sum(len(steps) for *_, steps in block.sparse_tiles([unwrap(weight).parts[1].tolist()])) for block in blocks
    ]
    assert max(loads) <= 1.12 * sum(loads) / len(loads)


@pytest.mark.parametrize("seed", range(24))
def test_every_tile_of_every_group_is_taken_once_however_the_rows_fall(seed):
    rng, target = random.Random(seed), TARGETS[seed % len(TARGETS)]
    experts, rows, n = rng.choice((1, 4, 60)), round(6000 ** rng.random()), 8 * rng.randint(1, 200)
    x, out = Layout.dense(0, (rows, 512), torch.bfloat16), Layout.dense(2, (rows, n), torch.bfloat16)
    weight = Layout.dense(1, (experts, n, 512), x.dtype)
    problem = grouped_problem(x, None, weight, out, None)
    counts = Counter(rng.choices(range(experts), [rng.random() ** 8 for _ in range(experts)], k=rows))
    offered = candidates.tilings_of(problem, candidates.variants(problem), target)
    for tiling in some_tilings(offered, rng):
        height, table = tiling.variant.shape.rows, []
        for expert, count in sorted(counts.items()):
            tiles = -(-count // height)
            table += [(expert, tile, (tile % BAND, min(BAND, tiles - tile // BAND * BAND))) for tile in range(tiles)]
        assert len(table) <= most_row_tiles(rows, experts, height) and tiling.cluster_rows == 1
        for c, _, blocks in blocks_of(build(replace(problem, row_tiles=Layout.dense(3, (1, 4), torch.int32)), tiling)):
            taken = [list(block.grouped_tiles(table)) for block in blocks]
            assert tiling.splits == 1 or max(map(len, taken)) <= 1
            found = Counter(tile for tiles in taken for tile in tiles if tile[1] < n)
            assert found == {(entry, at): tiling.splits for entry in table for at in range(0, n, c.Tile.N)}


@cache
def verified():
    return {catalog._structure(pipeline.plan()) for pipeline in catalog.pipelines()}


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_one_dry_run_covers_every_row_count_and_verify_covers_its_pipelines(form, gated):
    weight, options = weight_of(form, 1024, 512), {"gated": gated, "norm": wl.Norm.rms(meta(512), 1e-5)}
    with dry_run(H100) as collected:
        wl.linear(meta(2, 512), weight.to("meta"), **options)
    for rows in 1, 8, 16, 17, 33, 128, 700, 9000:
        problem, needed = planned(rows, [weight], H100, **options)
        assert needed <= collected
    assert {catalog._structure(pipeline_of(variant)[0]) for variant in candidates.variants(problem)} <= verified()


@pytest.mark.parametrize(
    ("heights", "gated", "kernels"),
    [
        ((256,), True, "gather gemm"),
        ((200,), True, "gather gemm gemm"),  # whose up half starts inside a strip
        ((128, 128), True, "gather gemm gather gemm"),
        ((128, 64, 64), False, "gather gemm gather gemm gather gemm"),
    ],
)
def test_each_block_in_activation_order_costs_one_gather(heights, gated, kernels):
    weights = [weight_of("int4_ordered", height, 512) for height in heights]
    with record_calls() as calls, dry_run(H100) as collected:
        wl.linear(meta(2, 512), weights, gated=gated, norm=wl.Norm.rms(meta(512), 1e-5))
    names = [kernel.name.split("_")[0] for kernel in calls[0].plan(H100).kernels]
    assert names == ["normalise", *kernels.split()]
    for rows in 1, 17, 700:
        assert planned(rows, weights, H100, gated=gated, norm=wl.Norm.rms(meta(512), 1e-5))[1] <= collected


def test_integer_sums_are_promoted_before_they_could_wrap():
    def promoted(k):
        problem, _ = planned(1, [weight_of("w8a8", 8, k)], H100)
        return {variant.b.promote for variant in candidates.variants(problem)}

    assert LONGEST_EXACT * 128 * 128 < 2**31
    assert (promoted(LONGEST_EXACT), promoted(LONGEST_EXACT + 1)) == ({False}, {True})


@pytest.mark.parametrize("target", [H100, H100._replace(sms=8, grain=8), H100._replace(sms=24, grain=8)])
def test_any_two_kinds_of_experts_share_a_height_in_clusters_that_fit(target):
    def problem(kind, rows, gated):
        format, shape = FORMATS.get(kind), (8, 512, 256)
        data = Layout.dense(1, shape, torch.bfloat16)
        data = data._replace(strides=(512 * 256, 1, 512)) if "transposed" in kind else data
        data = data._replace(misalignment=2 * ("gathered" in kind))
        parts = zip(format.shapes(shape, None), format.parts, strict=True) if format else ()
        parts = tuple(Layout.dense(1, sizes, part.dtype) for sizes, part in parts)
        experts = PackedWeight(format, parts, shape) if format else data
        dtype = policy_of(experts).activations
        x, row_scales = Layout.dense(0, (rows, 256), dtype or torch.bfloat16), Layout.dense(3, (rows,), torch.float32)
        out = Layout.dense(4, (rows, 512 // (1 + gated)), torch.bfloat16)
        return grouped_problem(x, dtype and row_scales, experts, out, Gate("silu").program() if gated else None)

    kinds = "dense", "dense transposed", "dense gathered", "w8a16", "w8a8", "fp8", "fp8 with block scales", "mxfp4"
    assert problem(kinds[1], 1, True).b.transposed and not problem(kinds[2], 1, True).b.by_tma
    for first, second, rows in product(kinds, kinds, (1, 140, 9000)):
        tilings = cost.choose_together([problem(first, rows, True), problem(second, rows, False)], target)
        assert len({tiling.variant.shape.rows for tiling in tilings}) == 1
        for tiling in tilings:
            assert (
                0
                < tiling.clusters
                <= target.resident_clusters(tiling.cluster_blocks, tiling.variant.shape.blocks_per_sm)
            )
