"""What wl.conv2d computes. Most cases share one epilogue, so that they need few kernels."""

import math

import pytest
import torch
import torch.nn.functional as F
from conv_oracle import (
    BF,
    HALF,
    assert_same,
    check_accurate,
    check_exact,
    layer,
    normal,
    operator,
    placed,
    run,
    statistics,
    stock_conv,
    sums,
    whole,
)
from traps import fenced

import warploom as wl

INT8, UINT8 = torch.int8, torch.uint8


@pytest.mark.parametrize("channels", [1, 3, 4, 5, 8, 24, 32, 64, 72, 128, 200])
def test_channels(device, channels):
    check_exact(*layer(device, 3, channels, 11, 13, 40, 3, 3), padding=1)


@pytest.mark.parametrize("filters", [1, 7, 8, 65, 136, 264])
def test_filters(device, filters):
    check_exact(*layer(device, 2, 64, 9, 10, filters, 3, 3), padding=1)


GEOMETRIES = {  # image, window, stride, padding, dilation
    "one pixel": ((1, 1), (3, 3), 1, 1, 1),
    "one row": ((1, 150), (1, 5), 1, (0, 2), 1),
    "one column": ((150, 1), (5, 1), 1, (2, 0), 1),
    "window fills the image": ((5, 7), (5, 7), 1, 0, 1),
    "window fills the padded image": ((3, 3), (7, 5), 1, (2, 1), 1),
    "no padding": ((12, 15), (3, 3), 1, 0, 1),
    "even window": ((12, 15), (2, 4), 1, 1, 1),
    "stride 2, odd image": ((13, 15), (3, 3), 2, 1, 1),
    "stride 2, even image": ((14, 16), (3, 3), 2, 1, 1),
    "stride leaves a rest": ((13, 18), (3, 3), (3, 4), 0, 1),
    "stride skips pixels": ((19, 23), (2, 2), (5, 8), 1, 1),
    "dilated": ((13, 15), (3, 3), 1, 2, 2),
    "all differ": ((17, 22), (2, 3), (2, 3), (1, 4), (3, 2)),
    "all differ, turned": ((22, 17), (3, 2), (3, 2), (4, 1), (2, 3)),
    "padding past the window": ((5, 6), (3, 3), 1, (4, 7), 1),
    "padding past the window, strided": ((5, 6), (2, 2), 3, 5, 1),
    "same": ((9, 10), (3, 5), 1, "same", (2, 1)),
    "same, lopsided": ((9, 10), (2, 4), 1, "same", (1, 3)),
    "valid": ((9, 10), (3, 2), 2, "valid", 1),
    "1x1": ((11, 13), (1, 1), 1, 0, 1),
    "1x1, dilated": ((11, 13), (1, 1), 1, 0, 300),
    "1x1, stride 2": ((11, 14), (1, 1), 2, 0, 1),
    "1x1, padded": ((11, 13), (1, 1), 1, (1, 2), 1),
    "1x1, padded back to its size": ((3, 3), (1, 1), 2, 1, 1),
    # TMA steps by at most 8, has corners from -128 to 127, and offsets up to 255.
    "stride 8": ((20, 30), (3, 3), 8, 1, 1),
    "stride 9": ((20, 30), (3, 3), 9, 1, 1),
    "stride 17 down": ((40, 9), (3, 3), (17, 1), 1, 1),
    "stride past the image": ((5, 5), (3, 3), 1000, 1, 1),
    "padding 127": ((3, 4), (1, 3), 1, (0, 127), 1),
    "padding 128": ((4, 3), (3, 1), 1, (128, 0), 1),
    "padding 129": ((3, 4), (1, 3), 1, (0, 129), 1),
    "padding 130": ((4, 4), (3, 3), 7, 130, 1),
    "reach 128": ((2, 140), (1, 2), 1, 0, (1, 128)),
    "reach 129": ((140, 2), (2, 1), 1, 0, (129, 1)),
    "reach 254, padded": ((2, 40), (1, 3), 1, (0, 127), (1, 127)),
    "reach 256, padded": ((2, 40), (1, 3), 1, (0, 128), (1, 128)),
    "reach 300": ((310, 3), (4, 2), 1, 1, (100, 1)),
    "window of 260": ((2, 270), (1, 260), 1, 0, 1),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("channels", [3, 64])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_geometry(device, name, channels):
    image, window, *geometry = GEOMETRIES[name]
    check_exact(*layer(device, 3, channels, *image, 40, *window), *geometry)


@pytest.mark.parametrize("order", ["nhwc", "nchw"])
@pytest.mark.parametrize(("window", "stride", "padding"), [(7, 2, 3), (3, 1, 1), (3, 2, 1), (16, 16, 0), (11, 4, 2)])
@pytest.mark.parametrize("image", [(32, 48), (37, 35)])
def test_stems(device, image, window, stride, padding, order):
    x, weight, bias = layer(device, 2, 3, *image, 64, window, window, order=order)
    check_exact(x, placed(weight, order), bias, stride, padding)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize(
    ("channels", "window", "stride", "dilation"),
    [(3, 7, 2, 1), (3, 3, 1, 1), (3, 3, 2, 2), (4, 3, 2, 1), (1, 5, 3, 1), (5, 3, 1, 1), (24, 3, 2, 1), (72, 1, 1, 1),
     (72, 3, 1, 2), (64, 3, 9, 1)],
)  # fmt: skip
def test_a_bad_pixel_reaches_only_the_windows_that_hold_it(device, channels, window, stride, dilation, poison):
    """A kernel that widens the window or the channels with zero weights would spread it further."""
    x, weight, bias = layer(device, 3, channels, 20, 21, 40, window, window)
    geometry = stride, window // 2, dilation
    clean, marks = stock_conv(torch.float64, x, weight, bias, *geometry), torch.zeros_like(x)
    for place in (0, 0, 9, 9), (0, -1, 19, 20), (2, 0, 0, 0), (2, -1, 12, 4), (2, 0, 5, 20):
        x[place], marks[place] = poison, 1
    reached = sums(torch.float64, marks, torch.ones_like(weight), *geometry) > 0
    got = run(wl.conv2d, x, weight, bias, *geometry)
    assert reached.any() and torch.equal(~got.isfinite(), reached)
    assert_same(got[~reached], clean[~reached])


VIEWS = {
    "contiguous": lambda t: placed(t, "nchw"),
    "reversed axes": lambda t: placed(t, "whcn"),
    "misaligned": lambda t: placed(t, shift=1),
    "some channels": lambda t: placed(t, pad=8),
    "odd pitch": lambda t: placed(t, pad=3),
    "cropped": lambda t: placed(F.pad(t, (1, 2, 2, 1), value=math.nan))[:, :, 2:-1, 1:-2],
    "every other pixel": lambda t: placed(t.repeat_interleave(2, 2).repeat_interleave(2, 3))[:, :, ::2, ::2],
    "every other image": lambda t: placed(t.repeat_interleave(2, 0))[::2],
    "transposed": lambda t: placed(t.mT).mT,
    "one image expanded": lambda t: t[:1].expand_as(t),
    "one channel expanded": lambda t: t[:, :1].expand_as(t),
    "one row expanded": lambda t: t[:, :, :1].expand_as(t),
}


@pytest.mark.parametrize(("channels", "window"), [(64, 3), (64, 1), (3, 3)])
@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view, channels, window):
    x, weight, bias = layer(device, 3, channels, 9, 10, 40, window, window)
    for operands in (x, weight), (VIEWS[view](x), weight), (x, VIEWS[view](weight)):  # a plan is remembered first
        kept = [t.clone() for t in operands]
        check_exact(*operands, bias, padding=window // 2)
        assert all(map(torch.equal, operands, kept))


@pytest.mark.parametrize(("filters", "window"), [(40, 3), (7, 3), (40, 1)])
def test_all_contiguous(device, filters, window):
    x, weight, bias = layer(device, 3, 24, 9, 11, filters, window, window, order="nchw")
    assert check_exact(x, placed(weight, "nchw"), bias).is_contiguous()


def test_unbatched(device):
    x, weight, bias = layer(device, 1, 64, 9, 10, 40, 3, 3)
    assert check_exact(x[0], weight, bias, padding=1).shape == (40, 9, 10)


@pytest.mark.parametrize(
    ("channels", "size", "filters", "window", "stride"),
    [(64, 57, 72, 3, 1), (64, 57, 264, 1, 1), (128, 59, 128, 3, 2), (3, 115, 64, 7, 2)],
)
def test_more_tiles_than_sms(device, channels, size, filters, window, stride):
    batch = 41 if device == "cuda" else 1
    check_exact(*layer(device, batch, channels, size, size, filters, window, window), stride, window // 2)


@pytest.mark.parametrize(("channels", "size", "window"), [(512, 7, 3), (1096, 3, 3), (2048, 7, 1), (4104, 1, 1)])
def test_few_pixels_with_long_sums(device, channels, size, window):
    check_exact(*layer(device, 1, channels, size, size, 136, window, window), padding=window // 2)


def test_sums_and_the_epilogue_stay_in_fp32(device):
    """The sums are far past fp16's largest number, and the bias brings them back."""
    x, weight, _ = layer(device, 1, 64, 5, 5, 40, 3, 3)
    bias = torch.full((40,), 0.5 - 576 * 64 * 64, device=device)
    assert run(wl.conv2d, x.fill_(64), weight.fill_(64), bias).eq(0.5).all()


def real_layer(device, channels=64, window=3, dtype=HALF, filters=72):
    weight = normal(device, filters, channels, window, window, dtype=dtype, scale=channels**-0.5 / window)
    return normal(device, 2, channels, 9, 11, dtype=dtype), weight


def test_no_epilogue(device):
    check_accurate(*real_layer(device, dtype=BF))


@pytest.mark.parametrize(
    ("channels", "window", "dtype", "activation"),
    [(64, 3, HALF, "relu"), (64, 1, HALF, "relu"), (3, 7, HALF, "relu"), (64, 3, BF, "gelu"), (64, 1, BF, "gelu_tanh"),
     (3, 3, BF, "silu")],
)  # fmt: skip
def test_the_whole_epilogue(device, channels, window, dtype, activation):
    check_accurate(
        *real_layer(device, channels, window, dtype),
        fenced(72, dtype=dtype, device=device),
        padding=window // 2,
        batch_norm=statistics(device, 72),
        activation=activation,
        residual=normal(device, 2, 72, 9, 11, dtype=dtype),
    )


NORMS = {
    "half": lambda mean, var, gain, shift: (mean.half(), var.half(), gain.half(), shift.half()),
    "no weight or bias": lambda mean, var, gain, shift: (mean, var, None, None),
    "mixed, no weight": lambda mean, var, gain, shift: (mean.double(), var.bfloat16(), None, shift.half()),
    "strided, no bias": lambda mean, var, gain, shift: (
        mean.repeat_interleave(3)[::3],
        var[:1].expand_as(var),
        torch.cat([gain, gain])[1 : len(gain) + 1],
        None,
    ),
}


@pytest.mark.parametrize("name", NORMS)
def test_batch_norms(device, name):
    *vectors, eps = statistics(device, 72)
    for each in eps, 3:  # the second call finds the first one's plan
        check_accurate(*real_layer(device), batch_norm=(*NORMS[name](*vectors), each))


def test_relu_keeps_nan(device):
    x, weight, bias = layer(device, 2, 64, 9, 10, 40, 3, 3)
    bias[3] = math.nan
    got = check_exact(x, weight, bias, activation="relu", residual=whole(device, 2, 40, 7, 8))
    assert got[:, 3].isnan().all()


RESIDUALS = {
    "channels-last": lambda t: t,
    **{name: VIEWS[name] for name in ("contiguous", "misaligned", "some channels", "cropped", "one image expanded")},
    "fp32": lambda t: placed(t.float()),
    "by channel": lambda t: t[0, :, :1, :1],
    "by column": lambda t: t[0, 0, 0],
    "scalar": lambda t: t.max(),
}


@pytest.mark.parametrize("name", RESIDUALS)
def test_residuals(device, name):
    residual = RESIDUALS[name](whole(device, 2, 40, 7, 8, low=-99, high=99))
    got = check_exact(*layer(device, 2, 64, 9, 10, 40, 3, 3), activation="relu", residual=residual)
    assert got.is_contiguous(memory_format=torch.channels_last)


def test_a_channels_last_residual_on_a_contiguous_result(device):
    x, weight, bias = layer(device, 2, 64, 9, 10, 7, 3, 3, order="nchw")
    assert check_exact(x, placed(weight, "nchw"), bias, residual=whole(device, 2, 7, 7, 8)).is_contiguous()


def test_x_may_be_the_residual(device):
    x, weight, bias = layer(device, 2, 64, 9, 10, 64, 3, 3)
    check_exact(x, weight, bias, padding=1, activation="relu", residual=x)


@pytest.mark.parametrize(("batch", "filters"), [(0, 40), (2, 0), (0, 0)])
def test_empty_results(device, batch, filters):
    x, weight = (torch.ones(size, 64, 3, 3, dtype=HALF, device=device) for size in (batch, filters))
    before = wl.stats()
    got = wl.conv2d(x, weight, weight.new_ones(filters), padding=2, batch_norm=statistics(device, filters))
    assert (got.shape, got.dtype, got.device) == ((batch, filters, 5, 5), HALF, x.device)
    assert wl.stats() == before


@pytest.mark.parametrize(("channels", "height"), [(0, 3), (8, 0)])
def test_an_empty_sum_is_zero(device, channels, height):
    x = torch.ones(2, channels, height, 4, dtype=HALF, device=device)
    bias, residual = x.new_tensor([-3, 0, 5]), whole(device, 2, 3, height + 2, 6)
    got = run(wl.conv2d, x, x.new_ones(3, channels, 3, 3), bias, padding=2, activation="relu", residual=residual)
    assert_same(got, (bias[:, None, None] + residual).relu())


def anything(device, *shape, dtype, **where):
    """Over the whole range of an 8-bit dtype."""
    low, high = (0, 255) if dtype is UINT8 else (-128, 127)
    return whole(device, *shape, dtype=dtype, low=low, high=high, **where)


def saturated(h, dtype):
    return h if dtype.is_floating_point else h.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)


@pytest.mark.parametrize(
    ("source", "channels", "filters", "window", "stride", "added", "result"),
    [
        (UINT8, 64, 64, 3, 1, None, UINT8),
        (UINT8, 128, 80, 3, 2, None, UINT8),
        (UINT8, 64, 144, 1, 1, INT8, UINT8),
        (INT8, 128, 64, 3, 1, INT8, INT8),
        (INT8, 128, 64, 1, 2, UINT8, HALF),
        (INT8, 21, 7, 3, 1, HALF, INT8),
        (UINT8, 3, 64, 3, 1, None, BF),
        (HALF, 64, 64, 3, 1, UINT8, UINT8),
        (HALF, 3, 64, 7, 2, None, INT8),
    ],
    ids=str,
)
def test_8_bit_forms_are_exact(device, source, channels, filters, window, stride, added, result):
    """Scales are powers of two and sums are below 2^24, so nothing rounds until the end, where ties abound."""
    if source is HALF:
        x, weight, step = *layer(device, 3, channels, 9, 11, filters, window, window)[:2], 1
    else:
        x, step = anything(device, 3, channels, 9, 11, dtype=source), 2**-7
        weight = whole(device, filters, channels, window, window, dtype=INT8, low=-8, high=8)
    scale = step * 2.0 ** torch.randint(-1, 3, (filters,), device=device)
    bias = fenced(filters, dtype=torch.float32, device=device, scale=20).round_()
    h = sums(torch.float64, x, weight, stride, window // 2) * scale[:, None, None] + bias[:, None, None]
    residual = None if added is None else anything(device, *h.shape, dtype=added)
    h = h if added is None else h + residual.double() * (1 if added is HALF else 0.25)
    options = {"scale": scale, "residual": residual, "residual_scale": 0.25, "out_dtype": result}
    for out_scale in 0.5, 4.0:
        got = run(operator, x, weight, bias, stride, window // 2, out_scale=out_scale, **options)
        assert got.dtype == result and got.is_contiguous(memory_format=torch.channels_last)
        assert_same(got, h if result.is_floating_point else saturated((h * out_scale).round(), result))
    assert result.is_floating_point or (got.min(), got.max()) == (torch.iinfo(result).min, torch.iinfo(result).max)


@pytest.mark.parametrize(
    ("activation", "added", "result"),
    [("relu", True, UINT8), ("relu", False, UINT8), ("relu", False, INT8), ("silu", False, INT8)],
    ids=str,
)
def test_8_bit_forms_with_the_whole_epilogue(device, activation, added, result):
    x, residual = anything(device, 2, 128, 9, 11, dtype=UINT8), anything(device, 2, 80, 9, 11, dtype=UINT8)
    weight, norm = anything(device, 80, 128, 3, 3, dtype=INT8), statistics(device, 80)
    scale = (torch.rand(80, device=device) + 0.5) / 4e5
    options = {"padding": 1, "batch_norm": norm, "activation": activation}
    private = {"scale": scale, "residual_scale": 0.01, "out_scale": 37.0, "out_dtype": result}
    got = run(operator, x, weight, residual=residual if added else None, **options, **private)
    scaled = weight.double() * scale[:, None, None, None]
    exact = stock_conv(torch.float64, x, scaled, residual=residual.double() * 0.01 * added, **options)
    assert (got - saturated(exact * 37, result)).abs().max() <= 0.501


def test_8_bit_sums_are_exact_past_2_to_the_24(device):
    """The partial sums reach 7e7, where fp32 steps by 8, and then cancel."""
    x, weight = anything(device, 1, 4096, 1, 1, dtype=UINT8).fill_(255), anything(device, 64, 4096, 1, 1, dtype=INT8)
    weight[:, :2048], weight[:, 2048:], weight[:, 0, 0, 0] = 127, -127, 127 - torch.arange(64, device=device)
    got = run(operator, x, weight, out_scale=1 / 255, out_dtype=INT8)
    assert got.flatten().tolist() == list(range(0, -64, -1))


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize(("channels", "window"), [(64, 3), (64, 1), (3, 3)])
def test_past_2_to_the_31_elements(channels, window):
    x, weight, bias = layer("cuda", 3, channels, 128, 128, 64, window, window)
    many = torch.empty(683, *x.permute(0, 2, 3, 1).shape, dtype=HALF, device="cuda").copy_(x.permute(0, 2, 3, 1))
    got = wl.conv2d(many.flatten(0, 1).permute(0, 3, 1, 2), weight, bias, padding=window // 2)
    expected = stock_conv(torch.float64, x, weight, bias, padding=window // 2).half()
    assert got.numel() > 2**31
    assert all(part.eq(expected).all() for part in got.unflatten(0, (683, 3)).split(64))
