"""What must hold of every plan, over seeded random layers on meta tensors and every GPU."""

import random
from collections import defaultdict
from dataclasses import replace
from functools import cache
from itertools import accumulate

import pytest
import torch
from launch_twin import Block, arguments, config, quotient

import warploom as wl
from warploom.gemm import candidates, cost
from warploom.gemm.shapes import CLUSTERS
from warploom.ops.linear.api import LinearCall
from warploom.ops.linear.plan import describe_problem, plan_linear, plan_tiling
from warploom.runtime.arguments import TensorMap, divisor
from warploom.runtime.checks import MAX_EXTENT
from warploom.runtime.plan import dry_run
from warploom.runtime.target import CARDS, Target

TARGETS = [*CARDS.values(), Target("a slice", 16, 4e11)]
SEEDS = pytest.mark.parametrize("seed", range(20 * len(TARGETS)))
LAYOUTS = ("dense", "dense", "dense", "padded", "transposed", "shifted", "every other")


def matrix(rows, columns, layout, dtype):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype, device="meta")

    return {
        "dense": lambda: empty(rows, columns),
        "padded": lambda: empty(rows, columns + -columns % 8 + 8)[:, :columns],
        "transposed": lambda: empty(columns, rows + -rows % 8)[:, :rows].T,
        "shifted": lambda: empty(rows * columns + 1)[1:].view(rows, columns),
        "every other": lambda: empty(rows, 2 * columns)[:, ::2],
    }[layout]()


def size(rng, most):
    """Spread over the magnitudes, and mostly a whole number of vectors."""
    value, multiple = round(most ** rng.random()), rng.choice((1, 8, 8, 64))
    return value + -value % multiple


def random_call(seed, rows=None):
    """Nothing but the number of rows depends on `rows`."""
    rng = random.Random(seed)
    drawn = rng.choice((rng.randint(1, 16), rng.randint(17, 600), rng.randint(600, 5000)))
    m, k, dtype = rows or drawn, size(rng, 16384), rng.choice((torch.float16, torch.bfloat16))
    widths, gated = [size(rng, 6000) for _ in range(rng.choice((1, 1, 2, 3, 8)))], rng.random() < 0.4
    if len(widths) > 2 and rng.random() < 0.3:
        widths[1] = 0
    widths[-1] += gated and sum(widths) % 2
    n, layout = sum(widths) // (1 + gated), rng.choice(LAYOUTS)

    def vector(length):
        return matrix(1, length, rng.choice(("dense", "dense", "shifted", "every other")), dtype)[0]

    def by_rows(columns):
        return matrix(m, columns, rng.choice([name for name in LAYOUTS if not rows or name != "transposed"]), dtype)

    call = LinearCall(
        x=by_rows(k),
        weights=tuple(matrix(w, k, layout if rng.random() < 0.9 else "dense", dtype) for w in widths),
        biases=rng.choice([(), (vector(sum(widths)),), tuple(rng.choice([None, vector(w)]) for w in widths)]),
        norm=rng.choice([None, None, wl.Norm.rms(vector(k), 1e-5), wl.Norm.layer(vector(k), vector(k), 1e-5)]),
        activation=rng.choice([None, "silu"]),
        gated=gated,
        scale=rng.choice([None, None, vector(n)]),
        residual=rng.choice([None, by_rows(n)]),
        out=(out := rng.choice([None, None, by_rows(n)])),
        out_dtype=rng.choice([None, None, torch.float32]) if out is None else None,
        constant_weight=rng.random() < 0.5,
    )
    if seed % 11 == 0:  # a decoder's layer, which chance alone seldom gives
        k, dtype = k + -k % 8, torch.bfloat16
        x, gain, weight = (matrix(n, k, "dense", dtype) for n in (rows or rng.randint(4, 32), 1, sum(widths)))
        norm = wl.Norm.rms(rng.choice([None, gain[0]]), 1e-5)
        call = replace(call, x=x, weights=(weight,), biases=(), norm=norm, scale=None, residual=None, out=None)
    call.check()
    return call


@cache
def case(seed):
    """A call, its target, and its plans: the chosen one, then some that another cost model could choose."""
    call, target = random_call(seed), TARGETS[seed % len(TARGETS)]
    problem = describe_problem(call)
    tilings = candidates.tilings(problem, target)
    others = random.Random(seed).sample(tilings, min(3, len(tilings)))
    return call, target, [plan_linear(call, target), *(plan_tiling(problem, tiling) for tiling in others)]


def gemms(seed):
    """Each plan's last launch, with its Config and arguments."""
    return [(launch := plan.launches[-1], config(launch.kernel), arguments(launch)) for plan in case(seed)[2]]


@SEEDS
def test_every_tile_and_k_tile_is_covered_exactly_once(seed):
    call = case(seed)[0]
    rows, depth = call.x.shape
    for launch, c, a in gemms(seed):
        wanted = {
            (row, index, column)
            for index, segment in enumerate(a.segments)
            for row in range(0, rows, c.Tile.M)
            for column in range(0, segment.width, c.Tile.N)
        }
        steps = list(range(-(-depth // c.Tile.K)))
        # The driver shrinks a persistent grid to what the card holds at once.
        for clusters in {launch.clusters, -(-launch.clusters // 3) if launch.persistent else launch.clusters}:
            grid, covered = clusters * launch.cluster_blocks, defaultdict(list)
            for block in (Block(a, c, index, grid) for index in range(grid)):
                assert block.k_tiles
                assert len(block.units) == 1 if a.grid.splits.value > 1 else block.units
                for tile in map(block.locate, block.units):
                    if tile[0] < rows and tile[2] < a.segments[tile[1]].width:
                        covered[tile] += block.k_tiles
            assert covered == dict.fromkeys(wanted, steps)


@SEEDS
def test_a_multicast_reaches_exactly_the_blocks_that_need_it(seed):
    for launch, c, a in gemms(seed):
        count, s = launch.cluster_blocks, a.grid
        assert count == s.sharers.value * s.splits.value
        for cluster in {0, launch.clusters - 1}:
            blocks = [Block(a, c, cluster * count + rank, launch.clusters * count) for rank in range(count)]
            assert len({block.units for block in blocks}) == 1
            for unit in blocks[0].units[0], blocks[0].units[-1]:
                x_needs = [(block.locate(unit)[0], block.k_tiles) for block in blocks]
                weight_needs = [(block.locate(unit)[1:], block.k_tiles) for block in blocks]
                for rank, block in enumerate(blocks):
                    x_peers = [i for i in range(count) if x_needs[i] == x_needs[rank]]
                    weight_peers = [i for i in range(count) if weight_needs[i] == weight_needs[rank]]
                    assert block.a_receivers == sum(1 << i for i in x_peers)
                    assert block.b_receivers == sum(1 << i for i in weight_peers)
                    # Between them, the peers fetch each run of the tile's lines once.
                    assert [blocks[i].column_rank for i in x_peers] == list(range(s.cluster_columns.value))
                    assert [blocks[i].row_rank for i in weight_peers] == list(range(s.cluster_rows.value))


def test_the_magic_divisors_are_exact_below_two_to_the_31():
    rng, top = random.Random(0), 2**31 - 1
    near_powers = [2**power + step for power in range(2, 31) for step in (-1, 0, 1)]
    for value in *range(1, 600), *near_powers, *(rng.randint(1, top) for _ in range(500)), top:
        magic = type("Divisor", (), divisor(value).fields)
        # The error grows with n, and shows first just below a multiple.
        last = top // value * value
        for n in 0, value - 1, value, last - 1, last, top, rng.randint(0, top):
            assert quotient(n, magic) == n // value


def assert_addressable(spec):
    layout, width = spec.matrix, spec.box_columns * spec.matrix.dtype.itemsize
    ((rows, stride),) = layout.row_axes()
    pitch = stride * layout.dtype.itemsize
    assert (layout.misalignment + layout.offset) % 16 == 0
    assert layout.strides[-1] == 1 or layout.shape[-1] == 1
    assert rows == 1 or (pitch % 16 == 0 and pitch < 2**40 and stride >= layout.shape[-1])
    assert 1 <= min(rows, layout.shape[-1]) <= max(rows, layout.shape[-1]) <= 2**32
    assert 0 <= spec.box_rows <= 256  # 0 is a map that goes unused
    assert width in (32, 64, 128)


@SEEDS
def test_launches_keep_within_the_hardwares_limits(seed):
    call, target, plans = case(seed)
    rows, depth = call.x.shape
    for plan in plans:
        assert plan.scratch_bytes <= rows * (depth + 7) * 2, "one copy of x, with rows padded to a whole vector"
        assert (plan.scratch_bytes > 0) == (len(plan.launches) == 2)
        for launch in plan.launches:
            assert launch.threads in range(32, 1025, 32)
            assert launch.shared_bytes <= 227 * 1024
            assert 1 <= launch.cluster_blocks <= 8
            assert 1 <= launch.clusters * launch.cluster_blocks < 2**31
            assert len(launch.arguments.data) <= 32764
            for position, spec in launch.arguments.of_kind(TensorMap):
                assert position % 128 == 0
                assert_addressable(spec)
        gemm = plan.launches[-1]
        blocks_an_sm = 228 * 1024 // (gemm.shared_bytes + 1024)
        assert gemm.clusters * gemm.cluster_blocks <= target.sms * blocks_an_sm


def place_of(tensors, first_slot, row):
    """The slot and byte offset of a row of blocks that lie end to end, its block, and how many rows that has left."""
    for slot, (tensor, length) in enumerate(tensors, first_slot):
        if row < length and tensor is None:
            return None, 0, None, length - row
        if row < length:
            return slot, row * tensor.stride(0) * tensor.element_size(), tensor, length - row
        row -= length
    raise AssertionError("past the last block")


@SEEDS
def test_segments_partition_the_columns_and_point_at_their_rows(seed):
    call = case(seed)[0]
    width, weights = call.result()[0][-1], [(weight, len(weight)) for weight in call.weights]
    lengths = [len(weight) for weight in call.weights] if len(call.biases) > 1 else [sum(call.heights)]
    biases = list(zip(call.biases or [None], lengths, strict=True))
    for _, c, a in gemms(seed):
        assert [0, *accumulate(s.width for s in a.segments)] == [*(s.column for s in a.segments), width]
        for index, segment in enumerate(a.segments):
            assert segment.width > 0
            if hasattr(a, "out_maps"):
                out = a.out_maps[index].matrix
                assert (out.offset, out.shape[-1]) == (segment.column * out.dtype.itemsize, segment.width)
            for part in range(1 + call.gated):
                slot, offset, weight, left = place_of(
                    weights, call.layouts().weights[0].slot, segment.column + part * width
                )
                assert segment.width <= left
                if c.B.name == "GatheredB":
                    view = segment.weights[part]
                    assert (view.data.slot, view.data.offset, view.column_stride) == (slot, offset, weight.stride(1))
                    assert segment.width == 1 or view.row_strides == [weight.stride(0)]
                else:
                    mapped = a.weight_maps[index][part][0].matrix
                    mapped = mapped.transposed() if hasattr(c.B, "TRANSPOSED") else mapped
                    assert (mapped.slot, mapped.offset, mapped.strides) == (slot, offset, weight.stride())
                    assert mapped.shape == (segment.width, weight.shape[1])

                slot, offset, bias, _ = place_of(
                    biases, call.layouts().weights[0].slot + len(weights), segment.column + part * width
                )
                view = segment.biases[part]
                assert (view.data.slot, view.data.offset) == (slot, offset)
                assert bias is None or view.column_stride == bias.stride(0)


@pytest.mark.parametrize("seed", range(8 * len(TARGETS)))
def test_one_dry_run_covers_every_row_count_with_twelve_kernels(seed):
    target, rng = TARGETS[seed % len(TARGETS)], random.Random(seed)
    needed = set()
    for rows in 1, 2, 8, 16, 17, 64, 128, 129, 512, 4096, *(rng.randint(1, 4096) for _ in range(6)):
        needed.update(launch.kernel for launch in plan_linear(random_call(seed, rows), target).launches)
    assert len(needed) <= 12
    # Not one row, whose layout cannot show the row strides that more would have.
    for rows in 2, 300:
        call = random_call(seed, rows)
        names = "norm", "activation", "gated", "scale", "residual", "out", "out_dtype", "constant_weight"
        with dry_run(target, every_size=True) as collected:
            wl.linear(call.x, call.weights, call.biases, **{name: getattr(call, name) for name in names})
        assert len(collected) <= 12
        assert not [kernel.name for kernel in needed - collected]


def test_the_cases_reach_every_kind_of_launch():
    launches = [item for seed in SEEDS.args[1] for item in gemms(seed)]
    assert {c.A.name for _, c, _ in launches} == {"DenseA", "ResidentNormA", "StreamedNormA"}
    assert {getattr(c.B, "TRANSPOSED", c.B.name) for _, c, _ in launches} == {"DenseB", True, "GatheredB"}
    stores = {(c.Epilogue.name, hasattr(a, "out_maps")) for _, c, a in launches}
    assert stores == {("DirectStore", False), ("StagedStore", False), ("StagedStore", True)}
    schedules = [a.grid for _, _, a in launches]
    assert {(s.cluster_rows.value, s.cluster_columns.value) for s in schedules} == set(CLUSTERS["Persistent"])
    assert any(s.splits.value > 1 and s.sharers.value > 1 for s in schedules)
    assert any(s.heights[0].value != s.heights[1].value for s in schedules)


@pytest.mark.parametrize("shape", [(MAX_EXTENT, 64, 64), (1, MAX_EXTENT, 64), (1, 64, MAX_EXTENT), (2**17, 2**17, 64)])
def test_the_last_tile_of_the_largest_shapes_is_reached(shape):
    m, n, k = shape
    x, weight = matrix(m, k, "dense", torch.float16), matrix(n, k, "dense", torch.float16)
    call = LinearCall(x, weights=(weight,))
    problem = describe_problem(call)
    (launch,) = plan_tiling(problem, cost.choose(problem, TARGETS[0])).launches
    c, a, count = config(launch.kernel), arguments(launch), launch.cluster_blocks
    block = Block(a, c, count - 1, launch.clusters * count)
    row, _, column = block.locate(a.grid.units - 1)
    assert m <= row + c.Tile.M < 2**31
    assert n <= column + c.Tile.N < 2**31
    assert k <= block.k_tiles.stop * c.Tile.K < 2**31
