"""The calls that scripts/compare-kernels compares. Each family yields (name, plans), and names pair the revisions."""

from functools import partial
from itertools import product
from unittest import mock

import test_kernels_compile as gate
import torch
from test_kernels_compile import empty, half, whole

import warploom as wl
from warploom.runtime.plan import Plan, dry_run
from warploom.runtime.target import H100

# M, N and K. Between them, they choose most of the tile shapes that each layer can have, with and without split-K.
SHAPES = [
    *((m, 512, 768) for m in (1, 64, 100, 1000)),
    *((m, 4096, 4096) for m in (16, 100, 200)),
    *((m, 16384, 1024) for m in (32, 200, 4096)),
    *((m, 512, 16384) for m in (1, 128)),
    (200, 6144, 256),
    (40000, 1536, 8192),
]
FLOATS = torch.float16, torch.bfloat16


def plans_of(function, *arguments, **options):
    """A dry run keeps only kernels, so the plans are caught as it asks them for those."""
    plans = []
    with (
        mock.patch.object(Plan, "kernels", property(lambda plan: plans.append(plan) or ())),
        dry_run(H100, every_size=False),
    ):
        function(*arguments, **options)
    return plans


def _over_shapes(calls):
    for (name, call), (m, n, k) in product(calls.items(), SHAPES):
        with mock.patch.multiple(gate, M=m, N=n, K=k):
            plans = plans_of(call)
        yield f"{name}, {m}x{n}x{k}", plans


def _fusions(*, grouped):
    chosen = (pair for pair in gate.PACKED if pair[1].endswith("experts") == grouped)
    return {f"{form}, {fusion}": partial(gate.FUSIONS[fusion], form) for form, fusion in chosen}


def gemm():
    yield from _over_shapes(gate.LAYERS)


def formats():
    yield from _over_shapes(_fusions(grouped=False))


def moe():
    yield from _over_shapes(_fusions(grouped=True))
    for experts, renormalize in (8, True), (128, False):
        yield f"route among {experts}", plans_of(wl.route, empty(300, experts), 2, renormalize=renormalize)


def attention():
    for name, call in gate.ATTENTION.items():
        yield name, plans_of(call)


def conv():
    from conv.test_conv_plans import LAYERS, RESNET, image

    for name, call in LAYERS.items():
        yield name, plans_of(call)
    for (channels, size, filters, window, stride), batch in product(RESNET, (1, 8, 256)):
        x, weight = image(batch, channels, size, size), image(filters, channels, window, window)
        name = f"{batch}x{channels}x{size} to {filters}, window {window}, stride {stride}"
        yield name, plans_of(wl.conv2d, x, weight, None, stride, window // 2, activation="relu")


def voxels():
    from voxels.test_voxels_compile import on_meta

    coordinates = torch.arange(40).view(10, 4)
    yield "submanifold map", plans_of(wl.voxel_map, coordinates, 3)
    yield "strided map", plans_of(wl.voxel_map, coordinates.int(), (2, 3, 4), stride=2, shape=64)
    for count, (channels, filters) in product((100, 100_000), ((3, 16), (64, 64), (72, 264))):
        yield f"{count}x{channels} to {filters}", plans_of(on_meta, count, channels, filters)


def lstm():
    for batch, hidden, dtype in (1, 37, torch.bfloat16), (64, 1024, torch.float16), (8, 4096, torch.bfloat16):
        layer = wl.LSTM.from_torch(torch.nn.LSTM(64, hidden, bidirectional=hidden < 64, device="meta", dtype=dtype))
        yield f"{batch}x{hidden}", plans_of(layer.requires_grad_(False), empty(9, batch, 64, dtype=dtype))


def norm():
    for width in 64, 77, 1024, 5001, 40000:
        wide = empty(width, dtype=torch.float32)
        yield f"rms {width}", plans_of(wl.Norm.rms(half(width), 1e-5), half(300, width))
        yield f"layer {width}", plans_of(wl.Norm.layer(wide, wide, 1e-5), empty(300, width))


def sample():
    from warploom.ops.sample.api import sample, sample_adjusted, score

    for dtype, width in product(FLOATS, (50257, 128256)):
        logits = empty(4, width, dtype=dtype)
        yield f"{dtype} {width}", plans_of(sample, logits, whole(4, 8), empty(4, dtype=torch.uint8), whole(4, 2))
        tables = empty(4, dtype=torch.uint8), whole(4, 2), empty(4, 8, dtype=torch.float32), whole(4, 2)
        yield f"{dtype} {width} adjusted", plans_of(sample_adjusted, logits, whole(4, 14), *tables)
        yield f"{dtype} {width} scored", plans_of(score, logits, whole(4), whole(4), whole(4, 41))


def checksum():
    from warploom.ops.checksum.api import ChecksumCall

    yield "words", [ChecksumCall(()).plan(H100)]


def collectives():
    from warploom.comm.call import ALGORITHMS, COLLECTIVES, Call
    from warploom.comm.kernels import plan
    from warploom.comm.kernels.workspace import DEFAULT_BYTES, Workspace

    calls = {name: Call(name, torch.bfloat16) for name in COLLECTIVES if name != "all_reduce"}
    for algorithm in ALGORITHMS:
        calls[f"{algorithm}, fp32"] = Call("all_reduce", torch.float32, algorithm=algorithm)
        calls[f"{algorithm}, norm"] = Call("all_reduce", torch.bfloat16, algorithm=algorithm, residual=True, width=4096)
    calls["scaled"] = Call("all_reduce", torch.float16, algorithm="two_shot", overflow="scale")
    for (name, call), ranks, nbytes in product(calls.items(), (2, 8), (1 << 13, 1 << 26)):
        context = plan.CommContext(Workspace(DEFAULT_BYTES, ranks), H100.sms, shares_sms=ranks == 2)
        launches = plan.launches(call, plan.count_blocks(call, nbytes, context), plan.Layouts(), context)
        yield f"{name}, {ranks} ranks, {nbytes} bytes", [Plan(tuple(launches))]


def benchmarks():
    from warploom.bench.suite import Random, select

    for entry in select((), ()):
        if entry.suite != "sparse_conv3d":  # its inputs need values, so `voxels` has its shape
            case = entry.build(Random(torch.bfloat16, "meta"), *entry.shape)
            yield f"{entry.suite}, {entry.variant}, {entry.shape}", plans_of(case.ours, *case.inputs())


FAMILIES = {
    family.__name__: family
    for family in (gemm, formats, moe, attention, conv, voxels, lstm, norm, sample, checksum, collectives, benchmarks)
}
