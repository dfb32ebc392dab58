"""The forms of argument that wl.conv2d takes and refuses, its result's strides, and its fallback."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conv_oracle import HALF, assert_same, check_exact, layer, operator, stock_conv, whole
from torch._subclasses.fake_tensor import FakeTensorMode
from traps import WITH_JIT_TRACE

import warploom as wl
from warploom.ops import fallback
from warploom.runtime.checks import MAX_EXTENT
from warploom.runtime.plan import dry_run
from warploom.runtime.target import H100


@pytest.mark.parametrize(
    ("stride", "padding", "dilation", "groups"),
    [
        ([2, 1], [0, 1], [1, 2], 1),
        ((2,), [1], (2,), 1),
        (np.int64(2), (np.int32(1), 0), np.int8(1), np.int64(1)),
        (torch.Size([2, 1]), "valid", 1, 1),
    ],
)
def test_numbers_as_pytorch_takes_them(device, stride, padding, dilation, groups):
    check_exact(*layer(device, 2, 64, 9, 10, 40, 3, 3), stride, padding, dilation, groups)


def test_a_modules_own_attributes(device):
    conv = torch.nn.Conv2d(64, 40, 3, padding="same", device=device, dtype=HALF).to(memory_format=torch.channels_last)
    x, conv.weight.data, conv.bias.data = layer(device, 2, 64, 9, 10, 40, 3, 3)
    check_exact(x, conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups)


def laid_out(shape, device, dtype):
    """Each way in which a tensor of this shape commonly comes. Where an axis has size 1, some differ only there."""
    n, c, h, w = shape
    plain = torch.ones(shape, device=device, dtype=dtype)
    yield plain
    yield plain.to(memory_format=torch.channels_last)
    yield plain.new_ones(n, h, w, c).permute(0, 3, 1, 2)
    if c * h * w > 1:  # otherwise PyTorch's choice depends on whether its backend copies the tensor first
        yield plain.new_ones(n, h + 1, w, c + 8).permute(0, 3, 1, 2)[:, :c, :h]
    yield plain.new_ones(n, w, h, c).permute(0, 3, 2, 1)
    yield plain[:1, :1].expand(shape)
    yield plain.new_ones(1, h, w, c).permute(0, 3, 1, 2).expand(shape)


@pytest.mark.parametrize(
    ("image", "window"),
    [((2, 8, 4, 5), 3), ((1, 8, 4, 5), 1), ((2, 1, 4, 5), 3), ((2, 1, 4, 5), 1), ((2, 8, 1, 1), 1), ((2, 1, 1, 1), 3),
     ((2, 8, 1, 5), 3), ((0, 8, 4, 5), 3)],
)  # fmt: skip
def test_strides_are_pytorchs(device, image, window):
    """On meta tensors, which follow the same rule and need no kernels. PyTorch's CPU agrees with its GPU in fp32."""
    dtype, shape = HALF if device == "cuda" else torch.float32, (16, image[1], window, window)
    pairs = (product(laid_out(image, where, dtype), laid_out(shape, where, dtype)) for where in (device, "meta"))
    for (x, weight), (meta_x, meta_weight) in zip(*pairs, strict=True):
        for part in [slice(None), 0] if len(x) else [slice(None)]:
            expected = F.conv2d(x[part], weight, padding=1).stride()
            assert wl.conv2d(meta_x[part], meta_weight, padding=1).stride() == expected, (x.stride(), weight.stride())


@pytest.mark.parametrize("last", list(product([False, True], repeat=2)), ids=str)
def test_the_result_has_the_strides_that_the_compiler_is_told(device, last):
    x, weight, bias = layer(device, 2, 64, 9, 10, 40, 3, 3)
    x, weight = (t.clone() if keep else t.contiguous() for t, keep in zip((x, weight), last, strict=True))
    with FakeTensorMode() as mode:
        declared = wl.conv2d(*map(mode.from_tensor, (x, weight)))
    expected = (2240, 1, 320, 40) if any(last) else (2240, 56, 8, 1)
    assert check_exact(x, weight, bias).stride() == declared.stride() == expected


@pytest.mark.parametrize(
    ("dtype", "groups", "reason"),
    [(torch.float32, 32, "groups is 32"), (HALF, 2, "groups is 2"), (torch.float32, 1, "x is torch.float32")],
)
def test_the_fallback_is_reported_and_keeps_channels_last(device, lenient, recwarn, dtype, groups, reason):
    x, weight = whole(device, 2, 32, 16, 12, dtype=dtype), whole(device, 32, 32 // groups, 5, 5, dtype=dtype)
    options, before = {"padding": 4, "dilation": 2, "groups": groups}, wl.stats()
    got = wl.conv2d(x, weight, **options)
    assert_same(got.round(), stock_conv(torch.float64, x, weight, **options))
    assert got.stride() == F.conv2d(x, weight, **options).stride() == x.stride()
    warned = [str(each.message) for each in recwarn if each.category is wl.FallbackWarning]
    assert len(warned) == wl.stats().fallbacks - before.fallbacks == x.is_cuda
    assert all(reason in message for message in warned)


def test_fp64_is_computed_in_fp64_and_is_contiguous_as_on_a_gpu():
    x, weight = (torch.randn(2, 8, 5, 5).double().to(memory_format=torch.channels_last) / 3 for _ in range(2))
    got = wl.conv2d(x, weight, padding=1)
    torch.testing.assert_close(got, F.conv2d(x, weight, padding=1), rtol=1e-13, atol=1e-13)
    assert got.is_contiguous()


def test_autocast_changes_nothing():
    x, weight = torch.randn(2, 8, 5, 5), torch.randn(4, 8, 3, 3)
    with torch.autocast("cpu"):
        got = wl.conv2d(x, weight)
    assert torch.equal(got, wl.conv2d(x, weight))


def test_vmap_runs_the_reference():
    x, weight = whole("cpu", 3, 8, 5, 5), whole("cpu", 4, 8, 3, 3)
    assert torch.equal(torch.vmap(lambda image: wl.conv2d(image, weight))(x), wl.conv2d(x, weight))


@WITH_JIT_TRACE
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
def test_a_traced_call_falls_back_and_reads_its_next_input(lenient, monkeypatch):
    """A trace would hold no launch. The host's tensors pass for a Hopper card's here."""
    has_kernel, on_card = fallback.has_kernel, SimpleNamespace(device=torch.device("cuda"), dtype=HALF)
    first, second, weight = whole("cpu", 2, 8, 5, 5), whole("cpu", 2, 8, 5, 5), whole("cpu", 4, 8, 3, 3)
    expected = wl.conv2d(second, weight)
    monkeypatch.setattr(fallback, "unsupported", lambda device: None)
    monkeypatch.setattr(fallback, "has_kernel", lambda op, x, plain, **rest: has_kernel(op, on_card, plain, **rest))
    with pytest.warns(wl.FallbackWarning, match="torch.jit.trace cannot record a kernel"):
        traced = torch.jit.trace(lambda x: wl.conv2d(x, weight), first, check_trace=False)
    assert torch.equal(traced(second), expected)


@pytest.mark.gpu
@WITH_JIT_TRACE
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
def test_a_traced_call_falls_back_though_its_kernel_has_run(lenient):
    first, second, weight = whole("cuda", 2, 8, 5, 5), whole("cuda", 2, 8, 5, 5), whole("cuda", 4, 8, 3, 3)
    expected = wl.conv2d(second, weight)
    with pytest.warns(wl.FallbackWarning, match="torch.jit.trace cannot record a kernel"):
        traced = torch.jit.trace(lambda x: wl.conv2d(x, weight), first, check_trace=False)
    assert torch.equal(traced(second), expected)


def meta(*shape, dtype=HALF):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(("dtype", "most"), [(torch.uint8, 65793), (torch.int8, 131071)])
def test_8_bit_sums_that_could_wrap_get_no_kernel(dtype, most):
    for channels in most, most + 1:
        with dry_run(H100, every_size=False) as kernels:
            operator(meta(1, channels, 2, 2, dtype=dtype), meta(8, channels, 1, 1, dtype=torch.int8), out_dtype=HALF)
        assert bool(kernels) == (channels == most)


def vectors(t, count):
    return [t.new_ones(40)] * count


BAD = [
    (TypeError, "x must be a tensor, not ndarray", lambda x, w: {"x": np.ones((2, 64, 9, 10))}),
    (TypeError, "x has dtype torch.uint8", lambda x, w: {"x": x.to(torch.uint8)}),
    (ValueError, r"x has shape \[9, 10\]", lambda x, w: {"x": x[0, 0]}),
    (ValueError, r"x has shape \[1, 2, 64, 9, 10\]", lambda x, w: {"x": x[None]}),
    (ValueError, "x has 63 channels, but weight takes 64$", lambda x, w: {"x": x[:, 1:]}),
    (ValueError, "x has 9 channels, but weight takes 64; permute", lambda x, w: {"x": x.permute(0, 2, 3, 1)}),
    (ValueError, r"takes 128 \(64 in each of 2 groups\)", lambda x, w: {"groups": 2}),
    (ValueError, "39 filters, which do not divide into 2", lambda x, w: {"weight": w[1:, :32], "groups": 2}),
    (ValueError, "groups is 0", lambda x, w: {"groups": 0}),
    (TypeError, "groups must be a whole number, not float", lambda x, w: {"groups": 1.0}),
    (TypeError, "weight must be a tensor, not NoneType", lambda x, w: {"weight": None, "padding": "same"}),
    (TypeError, "weight has dtype torch.float32, but must be torch.float16", lambda x, w: {"weight": w.float()}),
    (ValueError, "weight is on meta", lambda x, w: {"weight": w.to("meta")}),
    (ValueError, r"weight has shape \[64, 3, 3\]", lambda x, w: {"weight": w[0]}),
    (ValueError, "window must be at least 1 x 1", lambda x, w: {"weight": w[:, :, :0]}),
    (ValueError, "spans 3 x 3 pixels .* larger than x's 2 x 10", lambda x, w: {"x": x[:, :, :2]}),
    (ValueError, "spans 3 x 13 pixels .* larger than x's 11 x 12", lambda x, w: {"dilation": (1, 6), "padding": 1}),
    (ValueError, "larger than x's 2 x 10", lambda x, w: {"x": x[:0, :, :2]}),
    (ValueError, "stride is 0", lambda x, w: {"stride": (1, 0)}),
    (ValueError, f"stride is {2**70}", lambda x, w: {"stride": 2**70}),
    (TypeError, "stride must be a whole number, not float", lambda x, w: {"stride": 1.0}),
    (TypeError, "stride must be a whole number, not bool", lambda x, w: {"stride": (True, True)}),
    (ValueError, "stride has 3 values", lambda x, w: {"stride": (1, 1, 1)}),
    (ValueError, "dilation is 0", lambda x, w: {"dilation": 0}),
    (ValueError, "dilation is -1", lambda x, w: {"dilation": -1, "padding": "same"}),
    (ValueError, "padding is -1", lambda x, w: {"padding": -1}),
    (ValueError, "padding has 4 values", lambda x, w: {"padding": (1, 1, 1, 1)}),
    (TypeError, "padding must be a whole number, not NoneType", lambda x, w: {"padding": None}),
    (ValueError, "padding is 'full'", lambda x, w: {"padding": "full"}),
    (ValueError, "padding='same' needs a stride of 1", lambda x, w: {"padding": "same", "stride": 2}),
    (ValueError, r"bias has shape \[39\], but must be \[40\]", lambda x, w: {"bias": x.new_ones(39)}),
    (TypeError, "bias must be a tensor, not bool", lambda x, w: {"bias": True}),
    (TypeError, "batch_norm must be .*, not a BatchNorm2d", lambda x, w: {"batch_norm": torch.nn.BatchNorm2d(40)}),
    (TypeError, "batch_norm must be .*, not 4 values", lambda x, w: {"batch_norm": vectors(x, 4)}),
    (TypeError, "eps must be a number, not Tensor", lambda x, w: {"batch_norm": vectors(x, 5)}),
    (ValueError, "eps must not be negative", lambda x, w: {"batch_norm": (*vectors(x, 4), -1)}),
    (ValueError, "needs both a running mean", lambda x, w: {"batch_norm": (None, None, None, None, 1e-5)}),
    (ValueError, "needs both a running mean", lambda x, w: {"batch_norm": (*vectors(x, 1), None, None, None, 1e-5)}),
    (ValueError, "batch_norm's bias has shape", lambda x, w: {"batch_norm": (*vectors(x, 3), x.new_ones(1), 1e-5)}),
    (ValueError, "activation is 'tanh'", lambda x, w: {"activation": "tanh"}),
    (ValueError, r"activation is \['relu'\]", lambda x, w: {"activation": ["relu"]}),
    (ValueError, r"residual has shape .* the result's \[2, 40, 7, 8\]", lambda x, w: {"residual": x}),
    (TypeError, "residual has dtype torch.int8", lambda x, w: {"residual": x.new_ones(1, dtype=torch.int8)}),
    (TypeError, "residual must be a tensor, not float", lambda x, w: {"residual": 1.0}),
    (ValueError, f"x has {90 << 25} pixels with its padding", lambda x, w: {"x": x[:1].expand(1 << 25, -1, -1, -1)}),
    (ValueError, r"x has \d+ pixels with its padding", lambda x, w: {"padding": 1 << 15}),
    (ValueError, "padding, above the limit", lambda x, w: {"padding": MAX_EXTENT // 2, "stride": MAX_EXTENT}),
    (ValueError, f"weight has {2**31} filters", lambda x, w: {"weight": w[:1].expand(2**31, -1, -1, -1), "bias": None}),
    (
        ValueError,
        f"weight has {2**32} values in each filter",
        lambda x, w: {"weight": w[..., :1, :1].expand(-1, -1, 8192, 8192), "padding": 4096},
    ),
]


@pytest.mark.parametrize(("error", "message", "change"), BAD, ids=[message for _, message, _ in BAD])
def test_bad_input_after_a_good_call_launches_nothing(device, error, message, change):
    x, weight, bias = layer(device, 2, 64, 9, 10, 40, 3, 3)
    good = {"x": x, "weight": weight, "bias": bias}
    expected, before = wl.conv2d(**good), wl.stats()
    with pytest.raises(error, match=message):
        wl.conv2d(**good | change(x, weight))
    assert wl.stats() == before
    assert torch.equal(wl.conv2d(**good), expected)


def test_the_operator_refuses_8_bit_forms_that_it_lacks():
    x, weight = torch.ones(1, 16, 3, 3, dtype=torch.uint8), torch.ones(8, 16, 3, 3, dtype=torch.int8)
    with pytest.raises(TypeError, match=r"x has dtype torch\.uint8"):
        operator(x, weight)
    with pytest.raises(TypeError, match=r"weight has dtype torch\.uint8, but must be torch\.int8"):
        operator(x, weight.to(torch.uint8), out_dtype=HALF)
    with pytest.raises(TypeError, match=r"out_dtype is torch\.int32"):
        operator(x, weight, out_dtype=torch.int32)
