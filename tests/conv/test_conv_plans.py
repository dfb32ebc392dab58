"""What must hold of every convolution's plan, over seeded random layers; and that its kernels compile cleanly."""

import random
from functools import cache
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from conv_oracle import BF, HALF, ORDERS, operator, whole
from gemm.launch_twin import arguments
from test_kernels_compile import assert_clean, empty

import warploom as wl
from warploom.gemm import candidates
from warploom.gemm.im2col import tap_pitch
from warploom.ops.conv import plan as planning
from warploom.ops.conv.api import ConvCall
from warploom.runtime.arguments import TensorMap
from warploom.runtime.checks import MAX_EXTENT
from warploom.runtime.plan import dry_run
from warploom.runtime.target import CARDS, H100, Target

DEVICES = [*CARDS.values(), Target("a slice", 16, 4e11)]
SEEDS = range(300)


def random_call(seed):
    rng = random.Random(seed)

    def pair(*usual, rare):
        first, second = (rare if rng.random() < 0.06 else rng.choice(usual) for _ in range(2))
        return (first, first) if first != rare and rng.random() < 0.5 else (first, second)

    def tensor(*shape, dtype):
        odd = rng.choice([{}] * 6 + [{"shift": 1}, {"pad": 3}, {"pad": 16}, *({"order": name} for name in ORDERS)])
        values = whole("cpu", *shape, dtype=dtype, low=0, high=3, **odd)
        return values.narrow(rng.randrange(4), 0, 1).expand(shape) if rng.random() < 0.1 else values

    window, stride = pair(1, 1, 2, 3, 3, rare=7), pair(1, 1, 2, 3, rare=9)
    dilation, padding = pair(1, 1, 1, 2, rare=130), pair(0, 0, 1, 3, rare=129)
    image = [max(1, (window[i] - 1) * dilation[i] + 1 - 2 * padding[i]) + rng.choice((0, 1, 6)) for i in range(2)]
    if image[0] * image[1] > 4000 or min(padding) > 100:
        return random_call(rng.random())
    channels, filters = rng.choice((1, 3, 4, 5, 8, 16, 24, 32, 64, 72, 128)), rng.choice((1, 7, 16))
    dtype = rng.choice((HALF, BF, torch.uint8))
    x = tensor(rng.randint(1, 3), channels, *image, dtype=dtype)
    weight = tensor(filters, channels, *window, dtype=dtype if dtype.is_floating_point else torch.int8)
    sides = *padding, padding[0] + rng.choice((0, 0, 1)), padding[1] + rng.choice((0, 0, 1))
    call = ConvCall(x, weight, stride=stride, padding=sides, dilation=dilation, channels_last=rng.random() < 0.8)
    call.out_dtype = rng.choice((dtype, dtype, HALF, torch.int8))
    call.residual = rng.choice((None, tensor(*call.result()[0], dtype=call.out_dtype)))
    call.check()
    return call


def plan_of(call, device):
    return call.plan(device)


@cache
def case(seed):
    """A call, its plan, what that packs, and its GEMM."""
    call = random_call(seed)
    with (
        mock.patch.object(planning, "plan_pack", wraps=planning.plan_pack) as pack,
        mock.patch.object(planning, "build", wraps=planning.build) as build,
    ):
        plan = plan_of(call, DEVICES[seed % len(DEVICES)])
    return call, plan, [each.args for each in pack.call_args_list], build.call_args.args[0]


def rows_of(problem, source):
    """x's rows as TMA's im2col mode would give them. The other policies must agree with it."""
    if problem.taps is None:
        return source.flatten(0, -2)
    window, (lower, upper, steps) = problem.taps, problem.taps.traversal(problem.x)
    places = []
    for axis, extent in enumerate(source.shape[1:3]):
        under = torch.arange(lower[axis], extent + upper[axis], steps[axis])[:, None]
        under = under + torch.arange(window.size[axis]) * window.dilation[axis]
        places.append(under.where((under >= 0) & (under < extent), extent))
    zeroed = F.pad(source, (0, tap_pitch(problem.x) - source.shape[-1], 0, 1, 0, 1))
    return zeroed[:, places[0][:, None, :, None], places[1][None, :, None, :]].flatten(3).flatten(0, 2)


def test_the_packed_operands_multiply_to_the_convolution():
    for seed in SEEDS:
        call, plan, packs, problem = case(seed)
        memory = [*call.tensors(), None, torch.full((plan.scratch_bytes,), -1, dtype=torch.int8)]

        def at(layout, memory=memory):
            base = memory[layout.slot].view(layout.dtype)
            start = base.storage_offset() + layout.offset // layout.dtype.itemsize
            return base.as_strided(layout.shape, layout.strides, start)

        for source, out, left in packs:
            right = out.shape[-2] - source.shape[-2] - left
            widened = F.pad(at(source), (0, out.shape[-1] - source.shape[-1], left, max(right, 0)))
            at(out).copy_(widened[..., : out.shape[-2], :])
        rows, matrix = rows_of(problem, at(problem.x).float()), at(problem.weights[0]).float()
        assert abs(rows.shape[1] - problem.depth) < tap_pitch(problem.x), seed
        rows = F.pad(rows, (0, problem.depth - rows.shape[1]))  # TMA reads zeros past the end of either
        top, left, bottom, right = call.padding
        padded = F.pad(call.x.float(), (left, right, top, bottom))
        expected = F.conv2d(padded, call.weight.float(), None, call.stride, 0, call.dilation)
        assert torch.equal(rows @ matrix.T, expected.permute(0, 2, 3, 1).flatten(0, 2)), seed


def assert_encodable(spec):
    """What cuTensorMapEncodeTiled and cuTensorMapEncodeIm2col ask."""
    layout, size = spec.matrix, spec.matrix.dtype.itemsize
    assert (layout.misalignment + layout.offset) % 16 == 0 and (layout.strides[-1] == 1 or layout.shape[-1] == 1)
    assert all(extent == 1 or (0 < stride * size < 2**40 and stride * size % 16 == 0) for extent, stride in spec.axes)
    assert spec.box_rows <= 256 and spec.box_columns * size in (32, 64, 128)
    assert len(spec.axes) == (3 if spec.traversal else 1)
    if spec.traversal:
        lower, upper, steps = spec.traversal
        assert all(-128 <= corner <= 127 for corner in lower + upper) and all(1 <= step <= 8 for step in steps)
        assert all(extent + high - low > 0 for extent, low, high in zip(layout.shape[1:3], lower, upper, strict=True))


def test_launches_keep_within_the_hardwares_limits():
    for seed in SEEDS:
        _, plan, _, problem = case(seed)
        tilings = candidates.tilings(problem, DEVICES[seed % len(DEVICES)])
        for launch in *plan.launches, planning.build(problem, random.Random(seed).choice(tilings)):
            assert launch.threads in range(32, 1025, 32) and launch.shared_bytes <= 227 * 1024
            assert launch.clusters >= 1 and 1 <= launch.cluster_blocks <= 8
            for position, spec in launch.arguments.of_kind(TensorMap):
                assert position % 128 == 0
                assert_encodable(spec)


def test_the_cases_reach_every_path():
    problems = [case(seed)[3] for seed in SEEDS]
    assert {len(case(seed)[2]) for seed in SEEDS} == {0, 1, 2}
    assert {p.a.name for p in problems} == {"DenseA", "Im2colA", "GatheredA", "DirectA"}
    assert {(bool(p.residual), bool(p.operands)) for p in problems} == {(False, False), (True, False), (False, True)}
    assert {p.tma_stores for p in problems} == {False, True}


def image(*shape, dtype=HALF):
    return empty(*shape, dtype=dtype).to(memory_format=torch.channels_last)


def plain_call(x, weight, stride, padding):
    return ConvCall(x, weight, stride=(stride,) * 2, padding=(padding,) * 4)


RESNET = [(3, 224, 64, 7, 2), (64, 56, 64, 3, 1), (64, 56, 256, 1, 1), (256, 56, 512, 1, 2), (512, 7, 512, 3, 1)]


@pytest.mark.parametrize(("channels", "size", "filters", "window", "stride"), RESNET)
def test_one_dry_run_covers_every_batch(channels, size, filters, window, stride):
    def convolve(batch):
        wl.conv2d(image(batch, channels, size, size), weight, None, stride, window // 2, activation="relu")

    weight = image(filters, channels, window, window)
    with dry_run(H100) as known:
        convolve(2)
    with dry_run(H100, every_size=False) as needed:
        for batch in 1, 2, 3, 256, *random.Random(size).sample(range(4, 256), 24):
            convolve(batch)
    assert needed and needed <= known and len(known) <= candidates.MAX_KERNELS


@pytest.mark.parametrize(("channels", "size", "filters", "window", "stride"), RESNET)
def test_no_im2col_matrix_is_built(channels, size, filters, window, stride):
    """Only a stem needs scratch, for a copy of x with a fourth channel and its padding."""
    x, weight = image(64, channels, size, size), image(filters, channels, window, window)
    plan = plan_of(plain_call(x, weight, stride, window // 2), H100)
    assert plan.scratch_bytes <= (1.5 * x.nbytes if channels == 3 else 0)


@pytest.mark.parametrize(("channels", "window"), [(64, 1), (64, 3), (3, 3)])
def test_the_most_pixels_can_be_planned(channels, window):
    batch, size = MAX_EXTENT >> 16, 257 - window
    call = plain_call(image(batch, channels, size, size), image(64, channels, window, window), 1, window // 2)
    call.check_limits()
    assert arguments(plan_of(call, H100).launches[-1]).rows == batch * size**2


def resnet_layer(channels, window, stride=1, dtype=HALF, added=False, order=torch.channels_last, **private):
    x = empty(64, channels, 28, 28, dtype=dtype).to(memory_format=order)
    weight = image(256, channels, window, window, dtype=dtype if dtype.is_floating_point else torch.int8)
    residual, norm = image(64, 256, 28, 28, dtype=dtype) if added else None, (*[empty(256, dtype=HALF)] * 4, 1e-5)
    options = {"batch_norm": norm, "activation": "relu", "residual": residual}
    operator(x, weight, None, stride, window // 2, channels_last=order is torch.channels_last, **options, **private)


LAYERS = {
    "3x3": lambda: resnet_layer(128, 3),
    "1x1 with a residual": lambda: resnet_layer(64, 1, dtype=BF, added=True),
    "contiguous stem": lambda: resnet_layer(3, 7, 2, order=torch.contiguous_format),
    "gathered": lambda: resnet_layer(64, 3, 9),
    "8-bit": lambda: resnet_layer(64, 3, 1, torch.uint8, True, scale=empty(256), out_dtype=torch.uint8),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_kernels_are_clean(name):
    assert_clean(LAYERS[name], every_size=False)
