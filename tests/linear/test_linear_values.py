"""Every argument of wl.linear and wl.Norm, through the public API, with few rows and with many."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from oracle import ACTIVATIONS, check_linear, stock_linear, stock_norm
from traps import assert_accurate, fenced

import warploom as wl
from warploom.ops.norm.api import add_norm

HALF, BF = torch.float16, torch.bfloat16
ROWS = pytest.mark.parametrize("m", [3, 150])
DTYPES = pytest.mark.parametrize("dtype", [HALF, BF], ids=["fp16", "bf16"])


@pytest.fixture
def make(device):
    return partial(fenced, device=device)


@DTYPES
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 1, 1), (1, 8, 8), (2, 7, 5), (8, 64, 64), (17, 200, 136), (33, 129, 72), (65, 65, 65), (257, 264, 520)],
)
def test_ragged_sizes(make, dtype, m, n, k):
    check_linear(make(m, k, dtype=dtype), make(n, k, dtype=dtype, scale=k**-0.5), make(n, dtype=dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 50257, 768), (300, 50257, 64), (16, 128, 16384), (4100, 4104, 328), (40000, 72, 72)]
)
def test_large_sizes(m, n, k):
    check_linear(fenced(m, k), fenced(n, k, scale=k**-0.5))


@pytest.mark.parametrize(("m", "n"), [(0, 8), (5, 0), (0, 0)])
def test_an_empty_result_needs_no_kernel(make, m, n):
    before = wl.stats()
    assert wl.linear(make(m, 16), make(n, 16), norm=wl.Norm.rms(make(16), 1e-5)).shape == (m, n)
    assert wl.Norm.rms(make(n), 1e-5)(make(m, n)).shape == (m, n)
    assert wl.stats() == before


@ROWS
def test_no_depth_gives_the_epilogue_of_zeros(make, m):
    bias, residual = make(24), make(m, 24)
    got = wl.linear(
        make(m, 0), make(24, 0), bias, norm=wl.Norm.rms(make(0), 1e-5), activation="relu", residual=residual
    )
    assert torch.equal(got, bias.relu() + residual)


@ROWS
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(make, m, activation, gated):
    x, weight, bias = make(m, 136, dtype=HALF), make(400, 136, dtype=HALF, scale=0.2), make(400, dtype=HALF)
    check_linear(x, weight, bias, activation=activation, gated=gated)


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations_keep_fp32_accuracy_and_nan(device, activation):
    h = torch.cat([torch.linspace(-12, 12, 8189), torch.tensor([-1e30, 1e30, math.nan])]).to(device)
    zeros = partial(torch.zeros, dtype=BF, device=device)
    got = wl.linear(zeros(1, 8), zeros(len(h), 8), h, activation=activation, out_dtype=torch.float32)[0]
    torch.testing.assert_close(got.double(), ACTIVATIONS[activation](h.double()), atol=1e-6, rtol=5e-7, equal_nan=True)


@ROWS
@DTYPES
@pytest.mark.parametrize("kind", ["rms", "gemma", "layer", "bare", "fp32"])
@pytest.mark.parametrize("k", [328, 77])
def test_norms(make, m, dtype, kind, k):
    gain, shift = (make(k, dtype=torch.float32 if kind == "fp32" else dtype) for _ in range(2))
    norm = {
        "rms": wl.Norm.rms(gain, 1e-5),
        "gemma": wl.Norm.rms(gain, 0.5, offset=1.0),
        "bare": wl.Norm.layer(None, None, 1e-5),
    }.get(kind, wl.Norm.layer(gain, shift, 1e-5))
    x = make(m, k, dtype=dtype, scale=3).add_(1)
    check_linear(x, make(136, k, dtype=dtype, scale=k**-0.5), norm=norm)
    check_norm(norm, x)


def check_norm(norm, x):
    arguments = x, "layer" if norm._centre else "rms", norm.weight, norm.bias, norm.eps, norm.offset
    got = norm(x)
    assert got.dtype == x.dtype
    assert got.is_contiguous()
    assert_accurate(got, stock_norm(*arguments, x.dtype), stock_norm(*arguments, torch.float64))


@pytest.mark.parametrize(
    "shape", [(1,), (5, 8), (2, 3, 1024), (3, 4096), (2, 20001), (2, 5000), (3, 40000), (700, 768)]
)
def test_norm_widths_and_views(make, shape):
    width = shape[-1]
    for norm in wl.Norm.rms(make(width), 1e-6), wl.Norm.layer(make(width, shift=1), make(2 * width)[::2], 1e-5):
        check_norm(norm, make(*shape))
        check_norm(norm, make(*shape[::-1]).permute(*reversed(range(len(shape)))))


@pytest.mark.parametrize(("shape", "scale"), [((700, 3840), None), ((5, 3, 77), 0.7), ((2, 20008), 0.7)])
@pytest.mark.parametrize("normed", [False, True])
def test_a_norm_is_added_in_place(make, shape, scale, normed):
    x, total, gain, next_gain = make(*shape, pad=8), make(*shape), make(shape[-1]), make(shape[-1])
    dtypes, factor = (BF, torch.float64), scale and torch.tensor([scale], device=x.device)
    sums = [(total.to(dtype) + stock_norm(x, "rms", gain, None, 1e-6, 1.0, dtype)) * (scale or 1) for dtype in dtypes]
    norms = wl.Norm.rms(gain, 1e-6, offset=1.0), wl.Norm.rms(next_gain, 0.5, offset=2.0) if normed else None
    got = add_norm(total, x, norms[0], factor, norms[1])
    assert_accurate(total, *sums)
    if normed:
        assert_accurate(got, *(stock_norm(total, "rms", next_gain, None, 0.5, 2.0, dtype) for dtype in dtypes))
    assert (got is not total) == normed


def test_gemma_adds_its_one_in_fp32(device):
    x = torch.tensor([[1.0, 1.0078125] * 64], dtype=BF, device=device)
    weight = torch.full((128,), 2.0**-8, dtype=BF, device=device)
    got = wl.Norm.rms(weight, 0.0, offset=1.0)(x)
    assert torch.equal(got, stock_norm(x, "rms", weight, None, 0.0, 1.0, torch.float64).to(BF))
    assert not torch.equal(got, wl.Norm.rms(weight + 1, 0.0)(x))


@ROWS
@DTYPES
def test_norms_survive_huge_activations(make, m, dtype):
    x, gain = make(m, 576, dtype=dtype), make(576, dtype=dtype).add_(4)
    x[:, 0] = 26000
    for norm in wl.Norm.rms(gain, 1e-5), wl.Norm.layer(gain, gain, 1e-5):
        check_linear(x, make(64, 576, dtype=dtype), norm=norm)
        check_norm(norm, x)


@pytest.mark.parametrize(("m", "n", "k"), [(4, 200, 8200), (17, 72, 1096), (32, 20000, 136), (32, 384, 2048)])
@pytest.mark.parametrize("kind", ["plain", "no gain", "offset", "gated", "transposed"])
def test_a_decoding_batch_takes_its_rms_norm_in_the_same_launch(make, m, n, k, kind):
    x, gain = make(m, k, pad=8), make(k).add_(4)
    x[0, 0], x[1], x[2] = 26000, 0, x[2] * 1e-4
    weight = make(k, n, scale=k**-0.5).T if kind == "transposed" else make(n, k, scale=k**-0.5)
    norm = wl.Norm.rms(None if kind == "no gain" else gain, 1e-5, offset=float(kind == "offset"))
    options = {"gated": True, "activation": "silu"} if kind == "gated" else {"residual": make(m, n)}
    before = wl.stats().launches
    check_linear(x, weight, make(n), norm=norm, constant_weight=kind != "plain", **options)
    assert wl.stats().launches - before == 2 * x.is_cuda  # the check calls it twice


def test_layer_norm_survives_a_huge_mean(make):
    check_norm(wl.Norm.layer(None, None, 1e-5), make(5, 4096, dtype=HALF).add_(2000))


@ROWS
@pytest.mark.parametrize("layout", ["rows", "transposed", "shifted"])
@pytest.mark.parametrize(
    ("widths", "gated"), [((136, 40, 40), False), ((7, 0, 130), False), ((200, 200), True), ((24, 136, 80), True)]
)
def test_blocks_of_weight_rows(make, m, layout, widths, gated):
    def block(n):
        return (
            make(72, n, scale=0.1, pad=-n % 8).T
            if layout == "transposed"
            else make(n, 72, scale=0.1, shift=layout == "shifted")
        )

    x, weights = make(m, 72), tuple(map(block, widths))
    options = {"gated": gated, "activation": "silu", "residual": make(m, sum(widths) // (1 + gated))}
    check_linear(x, weights, make(sum(widths)), **options)
    check_linear(x, weights, (None, *(make(n) for n in widths[1:])), **options)


VIEWS = {
    "half of each row": lambda make, r, c: make(r, c, pad=c),
    "shifted": lambda make, r, c: make(r, c, shift=1),
    "odd pitch": lambda make, r, c: make(r, c, pad=1),
    "transposed": lambda make, r, c: make(c, r).T,
    "every other column": lambda make, r, c: make(r, 2 * c)[:, ::2],
    "one row repeated": lambda make, r, c: make(1, c).expand(r, c),
}


@pytest.mark.parametrize("m", [8, 152])
@pytest.mark.parametrize("view", VIEWS)
def test_views_of_each_argument(make, m, view):
    shapes = {"x": (m, 64), "weight": (72, 64), "residual": (m, 72), "out": (m, 72)}
    plain = {name: make(*shape) for name, shape in shapes.items()}
    check_linear(**plain)  # so that a remembered plan is in play
    for name, shape in shapes.items():
        if name != "out" or view != "one row repeated":
            check_linear(**plain | {name: VIEWS[view](make, *shape)})


@pytest.mark.parametrize("length", [2, 50])
def test_leading_dimensions(make, length):
    weight, norm = make(40, 64), wl.Norm.rms(make(64), 1e-5)
    check_linear(make(64), weight)
    check_linear(make(3, length, 64), weight, residual=make(length, 40), out=make(length, 3, 40).transpose(0, 1))
    check_linear(make(length, 3, 64).transpose(0, 1), weight, residual=make(3, 1, 40))
    check_linear(make(3, length + 1, 64)[:, 1:], weight, norm=norm)


@ROWS
@pytest.mark.parametrize("n", [136, 37])
@pytest.mark.parametrize("out_dtype", [HALF, BF, torch.float32], ids=["fp16", "bf16", "fp32"])
def test_scales_and_result_dtypes(make, m, n, out_dtype):
    x, weight, bias = make(m, 72), make(n, 72), make(n, dtype=torch.float32)
    for scale in 0.5, -3, make(n), make(1, dtype=torch.float32)[0]:
        check_linear(x, weight, bias, scale=scale, out_dtype=out_dtype)
    check_linear(x, weight, residual=make(m, n, dtype=torch.float32), out=make(m, n, dtype=out_dtype, pad=8))


@ROWS
def test_accumulation_is_fp32(device, m):
    ones = torch.ones(m, 32768 + 8, dtype=HALF, device=device)
    assert wl.linear(ones, ones, out_dtype=torch.float32).eq(32768 + 8).all()


@ROWS
@pytest.mark.parametrize("n", [264, 37])
def test_out_may_be_the_residual(make, m, n):
    x, weight, residual = make(m, 2048), make(n, 2048, scale=0.02), make(m, n)
    expected = wl.linear(x, weight, residual=residual)
    assert wl.linear(x, weight, residual=residual, out=residual) is residual
    assert torch.equal(residual, expected)


@ROWS
@pytest.mark.parametrize("out_dtype", [BF, torch.float32], ids=["bf16", "fp32"])
def test_several_operands_with_an_unaligned_result_in_place(make, m, out_dtype):
    x, weight, scale, residual = make(m, 72), make(513, 72), make(513), make(m, 513, dtype=out_dtype)
    expected = check_linear(x, weight, scale=scale, residual=residual, out_dtype=out_dtype)
    assert torch.equal(wl.linear(x, weight, scale=scale, residual=residual, out=residual), expected)


@ROWS
def test_out_may_interleave_with_an_input(make, m):
    x, out = make(m, 128).chunk(2, -1)
    weight, kept = make(64, 64), x.clone()
    assert torch.equal(wl.linear(x, weight, out=out), wl.linear(kept, weight))
    assert torch.equal(x, kept)


EPILOGUES = {
    "arithmetic": lambda h, row, column, full, mask: (h * row - column) / (full.abs() + 1) + 2,
    "masks": lambda h, row, column, full, mask: torch.where(mask & (h > row), h.clamp(-1, 1), -full),
    "smooth": lambda h, row, column, full, mask: 30 * torch.tanh(h / 30) + torch.erf(full) * h.sigmoid() + h.sin(),
    "library": lambda h, row, column, full, mask: F.softplus(h) + F.leaky_relu(full, 0.2) * (h.abs() + 1) ** 0.3,
}


@pytest.mark.parametrize("length", [2, 75])
@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues(make, length, name):
    operands = make(2, length, 1), make(136, dtype=torch.float32), make(2, length, 136), make(length, 136) > 0
    check_linear(make(2, length, 72), make(136, 72, scale=0.2), epilogue=EPILOGUES[name], operands=operands)


def test_an_epilogue_sees_its_closure_change_without_a_new_kernel(make):
    x, weight, state = make(4, 64), make(64, 64), {"factor": 1.0, "shift": make(64)}

    def epilogue(h):
        return h * state["factor"] + state["shift"]

    check_linear(x, weight, epilogue=epilogue)
    compiles = wl.stats().compiles
    state.update(factor=-7.5, shift=make(64))
    check_linear(x, weight, epilogue=epilogue)
    assert wl.stats().compiles == compiles


@ROWS
@pytest.mark.parametrize("constant", [False, True])
def test_everything_at_once_leaves_the_inputs_alone(make, m, constant):
    tensors = make(m, 1032), make(400, 1032, scale=0.03), make(400), make(1032), make(200), make(m, 200), make(m, 1)
    x, weight, bias, gain, scale, residual, rows = tensors
    kept = [tensor.clone() for tensor in tensors]
    options = {"norm": wl.Norm.rms(gain, 1e-5), "activation": "gelu", "gated": True, "scale": scale}
    check_linear(
        x, weight, bias, **options, residual=residual, epilogue=torch.mul, operands=(rows,), constant_weight=constant
    )
    assert all(map(torch.equal, tensors, kept))


@ROWS
def test_a_nan_stays_in_its_row(make, m):
    x, weight, norm = make(m, 200), make(72, 200), wl.Norm.layer(make(200), None, 1e-5)
    clean = wl.linear(x, weight, norm=norm, activation="relu")
    x[1, 7] = math.nan
    got = wl.linear(x, weight, norm=norm, activation="relu")
    assert got[1].isnan().all()
    assert torch.equal(got[2:], clean[2:])
    assert torch.equal(got[0], clean[0])


@pytest.mark.gpu
@pytest.mark.parametrize("m", [2, 17, 256])
def test_equal_rows_give_equal_bits_within_a_call(m):
    got = wl.linear(fenced(1, 4096).repeat(m, 1), fenced(512, 4096), out_dtype=torch.float32)
    assert torch.equal(got, got[:1].expand_as(got))


@pytest.mark.gpu
@pytest.mark.heavy
def test_offsets_past_two_to_the_31():
    rows, tail = 524289, slice(-3, None)
    x, narrow = torch.randn(rows, 4096, dtype=BF, device="cuda"), fenced(64, 4096, scale=1 / 64)
    norm = wl.Norm.rms(fenced(4096), 1e-5)
    assert torch.equal(norm(x)[tail], norm(x[tail]))
    cases = [(x, narrow, None), (x[:, :64], narrow.T, x), (x[:, :64], narrow.T[:4095], x[:, :4095])]
    for left, weight, residual in cases:
        got = wl.linear(left, weight, residual=residual)[tail].clone()
        cut = None if residual is None else residual[tail]
        assert_accurate(got, *(stock_linear(dtype, left[tail], weight, residual=cut) for dtype in (BF, torch.float64)))
    got = wl.linear(narrow[:2], x)[:, tail]
    assert_accurate(got, *(stock_linear(dtype, narrow[:2], x[tail]) for dtype in (BF, torch.float64)))
