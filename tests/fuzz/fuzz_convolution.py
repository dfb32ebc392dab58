"""wl.conv2d, its 8-bit forms, wl.voxel_map and wl.sparse_conv3d."""

import math

import torch
import torch.nn.functional as F
from conv_oracle import ORDERS, sums
from fuzz_bounds import STEP, Ball, product
from fuzz_case import ACTIVATIONS, FLOAT, SPECIALS
from voxels_oracle import brute_map, cloud

import warploom as wl
from warploom.ops.conv.api import ConvCall
from warploom.ops.conv.reference import BatchNorm

BYTES = torch.int8, torch.uint8
PLANES = (ORDERS["nhwc"],) * 4 + (ORDERS["nchw"], ORDERS["whcn"])


def _geometry(case):
    """The window, stride, padding, dilation and image."""
    window = case.option("window", (1, 1), (1, 1), (3, 3), (3, 3), (3, 3), (2, 3), (1, 5), (5, 2), (7, 7))
    stride = (1, 1) if case.large else case.option("stride", (1, 1), (1, 1), (1, 1), (2, 2), (2, 2), (2, 3), (1, 9))
    dilation = case.option("dilation", (1, 1), (1, 1), (1, 1), (2, 2), (3, 1))
    padding = [case.random.randint(1, side // 2 + 1) for side in window] if case.chance("padded", 0.7) else [0, 0]
    image = [
        (case.size(name, *(60, 80) if case.large else (3, 20)) - 1) * step
        + (side - 1) * gap
        + 1
        + case.random.randrange(step)
        for name, step, side, gap in zip(("height", "width"), stride, window, dilation, strict=True)
    ]
    return window, stride, case.note("padding", padding), dilation, image


def conv2d(case, eight_bits=False):
    window, stride, padding, dilation, image = _geometry(case)
    batch, filters = case.size("batch", *(5, 8) if case.large else (1, 3)), case.size("filters", 4, 200, 16)
    channels = case.size("channels", *case.option("depth", (1, 8), (9, 100)), case.option("grain", 1, 8, 32, 32))
    source = case.option("source", *BYTES, *BYTES, case.dtype) if eight_bits else case.dtype
    result = case.option("result", *BYTES, *BYTES, case.dtype) if eight_bits else case.dtype
    depth, order = channels * math.prod(window), case.option("order", *PLANES)
    x = case.fresh("x", batch, channels, *image, dtype=source, order=order, specials=() if eight_bits else SPECIALS)
    weight = case.weight(
        "weight",
        filters,
        channels,
        *window,
        depth=depth,
        dtype=BYTES[0] if source in BYTES else None,
        order=case.option("weight order", *PLANES),
    )

    def convolve(images, kernel):
        return sums(torch.float64, images.flatten(0, 1), kernel, stride, padding, dilation).unflatten(
            0, images.shape[:2]
        )

    def column(vector):
        return vector.double()[:, None, None]

    h, scale = product(x, weight, source, depth, convolve), None
    if source in BYTES:
        scale = case.shared("scale", (case.normal(filters).abs() + 0.5) / (8000 * depth**0.5))
        h = h * column(scale)
    bias, norm = case.parameter("bias", case.normal(filters), 0.6), None
    h = h if bias is None else h + column(bias)
    if case.chance("batch_norm"):
        mean, var = case.parameter("mean", case.normal(filters)), case.parameter("var", case.normal(filters).abs())
        gain, shift = (case.parameter(name, case.normal(filters), 0.8) for name in ("gain", "shift"))
        norm = mean, var, gain, shift, case.vary("eps", 1e-5, 0.25)
        spread = (column(var) + norm[-1]).rsqrt()
        h = (h + -column(mean)) * Ball.of(spread, STEP * spread)
        h = h if gain is None else h * column(gain)
        h = h if shift is None else h + column(shift)
    residual, residual_scale, out_scale = None, case.random.uniform(0.005, 0.02), case.random.uniform(10, 60)
    if case.chance("residual"):
        dtype = case.option("residual dtype", result, result, result, *BYTES if eight_bits else (FLOAT,))
        extent = (1, filters, 1, 1) if case.chance("broadcast", 0.15) else h.value.shape[1:]
        residual = case.fresh("residual", *extent, dtype=dtype, order=order)
        h = h + Ball.of(residual) * (residual_scale if dtype in BYTES else 1.0)
    activation = case.option("activation", None, "relu", *ACTIVATIONS)
    h = h.activated(activation) * (out_scale if result in BYTES else 1.0)

    def call(i):
        added = None if residual is None else residual[i]
        if not eight_bits:
            return wl.conv2d(
                x[i], weight, bias, stride, padding, dilation, batch_norm=norm, activation=activation, residual=added
            )
        call = ConvCall(
            x[i], weight, added, scale, bias, norm and BatchNorm(*norm), stride, padding * 2, dilation, 1, activation,
            order == ORDERS["nhwc"], residual_scale, out_scale, result,
        )  # fmt: skip
        return call.overload(*call.flatten())

    case.expect("result", case.run("conv2d, 8-bit" if eight_bits else "conv2d", call), h, result)


def sparse_conv3d(case):
    size = case.option("kernel_size", (3, 3, 3), (3, 3, 3), (2, 2, 2), (1, 3, 2), (1, 1, 1), (5, 1, 3))
    stride = (1, 1, 1) if case.large else case.option("stride", (1, 1, 1), (1, 1, 1), (2, 2, 2), (1, 2, 3))
    stride = case.note("stride", tuple(map(min, stride, size)))  # so that some window holds each voxel
    count = case.size("voxels", *(1200, 2000) if case.large else (2, 200))
    side, far = math.ceil((count * case.vary("room", 1, 2, 8)) ** (1 / 3)), case.vary("far", 0, 0, 2**30 - 64)
    sites = cloud("cpu", count, (side,) * 3) + far
    options = {"stride": stride, "padding": case.vary("padding", None, None, 1, (0, 2, 1))}
    options["shape"] = case.vary("shape", None, far + side + 5)
    coordinates = case.shared("coordinates", sites.to(case.index_dtype("coordinates")))
    (voxels,) = case.run("voxel_map", lambda _: wl.voxel_map(coordinates, size, **options), 1)
    outputs, neighbours = brute_map(sites.tolist(), size, **options)
    if (voxels.coordinates.tolist(), voxels._neighbours.tolist()) != (outputs, neighbours):
        return case.demand(False, "the map differs from the one found by brute force")

    channels, filters = (
        case.size("channels", 3, 140, 8),
        case.size("filters", *(1100, 1400) if case.large else (4, 150), 8),
    )
    depth, order = channels * math.prod(size), case.option("weight order", None, (0, 2, 3, 4, 1))
    features = case.fresh("features", count, channels, specials=SPECIALS)
    weight, bias = (
        case.weight("weight", filters, channels, *size, depth=depth, order=order),
        case.parameter("bias", case.normal(filters), 0.6),
    )

    def convolve(rows, kernel):
        windows = F.pad(rows, (0, 0, 0, 1))[:, voxels._neighbours.T.long()]  # row -1 holds zeros
        return windows.flatten(2) @ kernel.movedim(1, -1).flatten(1).T

    results = case.run("sparse_conv3d", lambda i: wl.sparse_conv3d(features[i], voxels, weight, bias))
    h = product(features, weight, case.dtype, depth, convolve)
    case.expect("result", results, h if bias is None else h + bias)
