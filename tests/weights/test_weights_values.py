"""wl.linear with every form of weight, against the dequantised operands."""

import math

import pytest
import torch
from traps import fenced
from weights_oracle import (
    ACTIVATIONS,
    FORMS,
    FP8,
    SCHEMES,
    Job,
    Made,
    as_multiplied,
    checkpoint,
    halves,
    inputs,
    make,
    odd_with_epilogue,
    plain,
    qkv_in_place,
    rounded,
    spread,
    swiglu,
)

import warploom as wl
from warploom.formats.api import unwrap, wrap

ROWS = (1, 3, 8, 16, 17, 32, 64, 100, 300)
QUANTISED = pytest.mark.parametrize("form", [*SCHEMES, "fp8_blocks", "int4", "int4_ordered"])
QUANTISING = pytest.mark.parametrize("scheme", ACTIVATIONS)


@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize("case", [plain, swiglu])
def test_any_number_of_rows(device, form, case, m):
    case(form, m, 520, 1096 if device == "cuda" else 200, device).check()


@pytest.mark.parametrize("m", [3, 17, 300])
@pytest.mark.parametrize("case", [halves, qkv_in_place, odd_with_epilogue])
def test_fusions(device, form, case, m):
    case(form, m, 200, 328, device).check()


@pytest.mark.parametrize("n", [64, 256])
def test_halves_that_end_on_a_tile_or_share_one(device, form, n):
    halves(form, 3, n, 328, device).check()


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), [(7, 72008, 520), (2100, 4808, 328), (8352, 1536, 4096)])
def test_more_tiles_than_sms(form, m, n, k):
    plain(form, m, n, k, "cuda").check()


@pytest.mark.parametrize(("m", "n", "k"), [(8, 64, 64), (257, 136, 576), (3, 8, 8), (1, 7168, 1152), (1, 50257, 72)])
def test_ordinary_shapes_are_not_refused(device, form, m, n, k):
    """The scales are fenced with NaN, so that a read past their end shows."""
    plain(form, m, n if device == "cuda" else n % 1000, k, device).check()


@pytest.mark.parametrize(("m", "n", "k"), [(0, 64, 64), (3, 0, 64), (3, 64, 0)])
def test_empty_sizes(device, form, m, n, k):
    assert not plain(form, m, n, k, device).check().any()


@pytest.mark.parametrize("m", [3, 100])
def test_views_of_x(device, form, m):
    made, k = make(form, 136, 200, device), 200
    for x in (
        inputs(m, 2 * k, device=device)[:, k:],
        inputs(m, k, device=device, shift=1),
        inputs(k, m, device=device).T,
        inputs(1, k, device=device).expand(m, k),
    ):
        before = x.clone()
        Job(x, made, out=fenced(m, 136, pad=8, device=device), constant_weight=True).check()
        assert torch.equal(x, before)


@QUANTISED
@pytest.mark.parametrize(("axis", "start", "length"), [(0, 128, 136), (0, 128, 8), (1, 128, 72)])
def test_a_shard_is_that_part_of_the_weight(device, form, axis, start, length):
    weight, dense = make(form, 264, 200, device)
    shard = Made(wrap(unwrap(weight).narrow(axis, start, length)), dense.narrow(axis, start, length))
    out = fenced(3, len(shard.dense), pad=8, device=device)
    Job(inputs(3, shard.dense.shape[1], device=device), shard, out=out, constant_weight=True).check()


@pytest.mark.parametrize("m", [3, 300])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half])
@QUANTISING
def test_activations_round_to_nearest_even_row_by_row(device, scheme, dtype, m):
    x = inputs(m, 328, device=device, dtype=dtype)
    x[0] = torch.arange(328, device=device) % 127 - 63.5  # with a scale of 1, many of these are ties
    x[0, 0] = ACTIVATIONS[scheme][1]
    x[1] *= 2**-14
    assert torch.equal(as_multiplied(x, scheme).float(), rounded(x, scheme)[0].float())


@pytest.mark.parametrize("m", [3, 70])
@pytest.mark.parametrize("scheme", ["w8a16", "w8a8"])
def test_int8_sums_do_not_wrap(device, scheme, m):
    """127 * 127 * K passes 2**31 at K = 133,145. Many columns leave no SM free for a split of K to hide that."""
    n, k = (128 * 132 if device == "cuda" and m > 3 else 8), 140_000
    data = torch.full((n, k), 127, dtype=torch.int8, device=device)
    weight = wl.QuantizedWeight(data, torch.full((), 1 / 127, device=device), scheme)
    got = wl.linear(torch.ones(m, k, dtype=torch.bfloat16, device=device), weight, constant_weight=True)
    assert (got.float() - k).abs().max() <= k * torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("scheme", SCHEMES)
def test_zeros_quantise_to_zeros_and_a_finite_scale(device, scheme):
    x, dense = inputs(3, 128, device=device), inputs(8, 128, device=device)
    x[1], dense[2] = 0, 0
    weight = wl.quantize(dense, scheme)
    assert weight.scales.isfinite().all() and (weight.scales > 0).all() and not weight.dequantize()[2].any()
    got = Job(x, Made(weight, weight.dequantize().double()), constant_weight=True).check()
    assert not got[1].any() and not got[:, 2].any()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_row_that_is_not_finite_spoils_itself_alone(device, form, bad):
    job = plain(form, 3, 128, 200, device)
    clean = job.run()
    job.x[1, 199] = bad
    got = job.run()
    assert torch.equal(got[::2], clean[::2])
    assert not got[1][job.dense[0][:, -1] != 0].isfinite().any()


@pytest.mark.parametrize("m", [3, 64])
@pytest.mark.parametrize("block", [None, (128, 128)])
def test_fp8_partial_sums_are_promoted(device, block, m):
    k = 32768
    scales = torch.ones((1, k // 128) if block else 64, device=device)
    x, ones = torch.ones(m, k, dtype=torch.bfloat16, device=device), torch.ones(64, k, device=device)
    got = wl.linear(x, checkpoint(ones.to(FP8), scales, "fp8", block).weight, out_dtype=torch.float32)
    torch.testing.assert_close(got, torch.full_like(got, k), rtol=2**-22, atol=0)
    Job(x.uniform_(), checkpoint(ones.uniform_().to(FP8), scales, "fp8", block), out_dtype=torch.float32).check()


@pytest.mark.parametrize("m", [3, 300])
def test_fast_accumulation_is_opt_in_and_changes_only_fp8(device, m):
    plain("fp8_fast", m, 136, 328, device).check()
    for form in set(FORMS) - {"fp8"}:
        job = plain(form, m, 136, 328, device)
        usual = job.run()
        job.options["fast_accumulation"] = True
        assert torch.equal(job.run(), usual), form


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_block_scale_is_used_as_given(device, dtype):
    """1.5 is no power of two, to which some kernels round it."""
    ones = torch.ones(128, 128, device=device)
    scales = torch.full((1, 1), 1.5, dtype=dtype, device=device)
    got = wl.linear(ones.bfloat16(), wl.QuantizedWeight(ones.to(FP8), scales, "fp8", block=(128, 128)))
    assert torch.equal(got, torch.full_like(got, 192))


@QUANTISING
def test_an_outlier_costs_other_rows_nothing(device, scheme):
    job = plain(scheme, 2, 128, 128, device)
    clean = job.run()
    job.x[0, 5] = 6.6e4
    assert torch.equal(job.run()[1], clean[1])
    assert torch.equal(wl.quantize(job.x, scheme).dequantize()[1], wl.quantize(job.x[1:], scheme).dequantize()[0])


def test_gemmas_offset_joins_the_gain_in_fp32(device, form):
    x, weights = inputs(3, 128, device=device), tuple(make(form, 64, 128, device) for _ in range(2))
    results = []
    for gain in 0, 2**-8:
        norm = wl.Norm.rms(torch.full((128,), gain, dtype=torch.bfloat16, device=device), 1e-6, offset=1.0)
        results.append(Job(x, weights, norm=norm, activation="silu", gated=True).check())
    assert not torch.equal(*results)  # in bf16, 1 + 2**-8 is 1


@pytest.mark.parametrize(
    ("form", "dtype"), [*((form, torch.bfloat16) for form in FORMS), ("w8a16", torch.half), ("fp8", torch.half)]
)
def test_a_huge_activation_keeps_the_norms_precision(device, form, dtype):
    x, norm = inputs(1, 576, device=device, dtype=dtype), wl.Norm.rms(fenced(576, dtype=dtype, device=device), 1e-5)
    x[0, -1] = 26000
    weights = tuple(make(form, 64, 576, device, dtype) for _ in range(2))
    Job(x, weights, norm=norm, activation="silu", gated=True).check()


@pytest.mark.parametrize("m", [2, 17, 256])
def test_a_rows_bits_do_not_depend_on_what_its_batch_mates_hold(device, form, m):
    job = plain(form, m, 136, 4096 if device == "cuda" else 200, device)
    first = job.run()[0]
    job.x[1:].normal_(std=100)
    assert torch.equal(job.run()[0], first)


@pytest.mark.filterwarnings("ignore:Sparse BSR tensor support", "ignore::warploom.FallbackWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("k", [16, 48])
@pytest.mark.parametrize("rows", [(1, 1), (0, 1), (0, 0)], ids=["full", "an empty block row", "no blocks"])
def test_block_sparse_edge_shapes(lenient, device, rows, k, dtype):
    keep = torch.tensor(rows, device=device)[:, None] * torch.tensor([1, 0, 1], device=device)
    dense = torch.randint(-4, 5, (32, k), device=device).to(dtype) * spread(keep, (16, 16), (32, k))
    for m in 32, 1:
        x = torch.randint(-2, 3, (m, k), device=device).to(dtype)  # small enough that every sum is exact
        for weight in wl.sparsify(dense, (16, 16)), wl.sparsify(dense.to_sparse_bsr((16, 16))):
            assert torch.equal(wl.linear(x, weight, constant_weight=True).double(), x.double() @ dense.double().T)
