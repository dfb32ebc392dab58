"""Four-bit weights by themselves: the stored layout, rounding, a checkpoint's values, cuts and joins."""

import copy
import math
import pickle
import random

import pytest
import torch
from four_bit_oracle import KINDS, MAGNITUDES, four_bit

import warploom as wl
from warploom.formats import chunks
from warploom.formats.api import unwrap, wrap
from warploom.formats.packed import concatenate, stack
from warploom.formats.registry import FORMATS
from warploom.formats.tensor import PackedTensor

EVERY_KIND = pytest.mark.parametrize("kind", KINDS)
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half])


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK", 2**12)


def holds(weight, dense):
    packed = unwrap(weight).validated()
    return packed.addressable and torch.equal(packed.dequantize(torch.float64), dense)


def test_the_stored_layout_is_the_one_that_kernels_and_files_have():
    values, scales = torch.randint(16, (32, 128), dtype=torch.uint8), torch.rand(32, 4)
    zeros = torch.randint(16, (32, 4))
    data, *groups = unwrap(wl.QuantizedWeight(values, scales, "w4a16", group=32, zeros=zeros)).parts
    strip, unit, p, c, j, i = torch.meshgrid(*map(torch.arange, (2, 2, 8, 4, 4, 8)), indexing="ij")
    found = data.view(torch.int32)[strip, 128 * unit + 4 * (4 * p + c) + j] >> 4 * i & 15
    row, column = 16 * strip + 2 * p + (i & 1), 64 * unit + 16 * j + 8 * (i >> 1 & 1) + 2 * c + (i >> 2)
    assert torch.equal(found, values[row, column].long())
    row, group = torch.meshgrid(torch.arange(32), torch.arange(4), indexing="ij")
    for part, given in zip(groups, (scales, zeros.byte()), strict=True):
        assert torch.equal(part[row // 16, 16 * group + row % 16], given)


@EVERY_KIND
@pytest.mark.parametrize("shape", [(40, 328), (1, 1), (3, 17, 200), (0, 64), (5, 0), (0, 16, 64)])
def test_a_checkpoints_values_are_kept_and_given_back(device, kind, shape):
    weight, dense = four_bit(kind, shape, device, (-20, 10))
    assert holds(weight, dense) and weight.shape == shape
    options = {"group": weight.group, "zeros": weight.zeros, "g_idx": weight.g_idx}
    assert holds(wl.QuantizedWeight(weight.data, weight.scales, weight.scheme, **options), dense)


def test_the_kinds_reach_every_policy():
    reached = {unwrap(four_bit(kind, (16, 512), "cpu")[0]).format.policy for kind in KINDS}
    assert reached == {each.policy for each in FORMATS.values() if each.name.startswith(("w4a16", "mxfp4"))}


@pytest.mark.parametrize(("group", "stored"), [(32, 32), (64, 64), (96, 32), (128, 128), (256, 128), (-1, 128)])
def test_groups_are_stored_as_long_as_they_can_be(group, stored):
    weight = wl.quantize(torch.randn(16, 1536), "w4a16", group=group)
    assert (weight.group, weight.g_idx, weight.nbytes) == (stored, None, 16 * 1536 // 2 + 3 * 16 * 1536 // stored)


def test_words_of_any_strides_are_eight_values_each(device):
    values = torch.randint(16, (40, 200), device=device)
    words = (values.view(40, 25, 8) << torch.arange(0, 32, 4, device=device)).sum(-1).int()
    scales = torch.rand(2, 40, device=device).half().T
    weight = wl.QuantizedWeight(words.T.contiguous().T, scales, "w4a16", group=128)
    assert holds(weight, (values - 8) * scales.double().repeat_interleave(128, 1)[:, :200])
    assert weight.scales.dtype is torch.half and weight.zeros is None


def test_a_g_idx_that_changes_nothing_costs_nothing():
    data, scales, g_idx = torch.zeros(16, 200, dtype=torch.uint8), torch.ones(16, 4), torch.arange(200) // 64
    weight = wl.QuantizedWeight(data, scales, "w4a16", group=64, g_idx=g_idx)
    assert weight.g_idx is None and weight.group == 64


def test_every_mxfp4_value_and_scale(device):
    data = torch.arange(32, dtype=torch.uint8, device=device).remainder(16).expand(255, 32)
    scales = torch.arange(255, dtype=torch.uint8, device=device)[:, None]
    values = torch.tensor([*MAGNITUDES, *(-each for each in MAGNITUDES)] * 2, dtype=torch.float64)
    wanted = torch.stack([values * 2.0 ** (scale - 127) for scale in range(255)]).to(device)
    assert holds(wl.QuantizedWeight(data, scales.view(torch.float8_e8m0fnu), "mxfp4"), wanted)


@HALVES
@pytest.mark.parametrize("group", [32, 128, -1])
def test_int4_is_within_half_a_step(device, dtype, group):
    dense = torch.randn(2, 24, 200, device=device)
    dense[0, 0], dense[0, 1], dense[0, 2] = dense[0, 0].abs() + 3, -dense[0, 1].abs() - 3, dense[0, 2] * 1e-7
    dense[0, 3, :192] *= 100  # which the short last group must not feel
    dense = dense.to(dtype)
    weight, size = wl.quantize(dense, "w4a16", group=group), 200 if group < 0 else group
    assert weight.scales.dtype is dtype
    for own, rounded in zip(*(each.split(size, -1) for each in (dense.double(), weight.dequantize())), strict=True):
        span = own.amax(-1, keepdim=True).clamp(min=0) - own.amin(-1, keepdim=True).clamp(max=0)
        step = span / 15 * (1 + torch.finfo(dtype).eps) + 2**-24 * (dtype is torch.half)
        assert ((own - rounded).abs() <= step / 2 * (1 + 1e-5)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half, torch.float32])
def test_a_weight_on_a_grid_or_constant_comes_back_exactly(device, dtype):
    values = torch.randint(16, (24, 3, 128), device=device)
    values[..., 0], values[..., 1] = 0, 15
    zeros, powers = (torch.randint(16, (24, 3, 1), device=device) for _ in range(2))
    dense = ((values - zeros) * 3 * 2.0**-powers).flatten(1).to(dtype)
    dense[0], dense[1], dense[2] = 0, 0.40625, -7
    assert holds(wl.quantize(dense, "w4a16"), dense.double())
    dense = four_bit("mxfp4", (24, 200), device)[1]
    assert holds(wl.quantize(dense.to(dtype), "mxfp4"), dense)


def test_mxfp4_rounds_to_the_nearest_and_ties_to_even(device):
    given = [6.9, 0.25, 0.26, 0.75, 1.25, 1.74, 1.75, 2.5, 2.51, 3.5, 5, 5.01, -0.75, -2.5]
    wanted = [6, 0, 0.5, 1, 1, 1.5, 2, 2, 3, 4, 4, 6, -1, -2]
    dense = torch.tensor([given, [7, 1, *[0] * 12]], device=device) / 64
    assert (wl.quantize(dense, "mxfp4").dequantize() * 64).tolist() == [wanted, [8, 1, *[0] * 12]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half, torch.float32])
@pytest.mark.parametrize("scheme", ["w4a16", "mxfp4"])
def test_the_largest_numbers_stay_finite(device, scheme, dtype):
    dense = torch.tensor([[1, -1, 0.5], [1, 1, 1], [-1, -1, 0]], device=device).mul(torch.finfo(dtype).max).to(dtype)
    rounded = wl.quantize(dense, scheme).dequantize(dtype).double()
    assert ((rounded - dense).abs() <= torch.finfo(dtype).max / 4).all()


@EVERY_KIND
def test_any_cut_keeps_the_values_in_four_bits(device, kind):
    rng = random.Random(0)
    for shape in (40, 328), (2, 24, 200):
        weight, dense = four_bit(kind, shape, device)
        cuts = [(-2, 16), (-2, 5), (-1, 0), (-1, 128), (-1, 96), (-1, 13)]
        for axis, start in cuts:
            length = rng.randint(1, shape[axis] - start)
            cut = unwrap(weight).narrow(axis, start, length)
            assert holds(cut, dense.narrow(axis, start, length)) and cut.format.scheme == weight.scheme
            assert axis == -1 or cut.format is unwrap(weight).format


@pytest.mark.parametrize("seed", range(2 * len(KINDS)))
def test_cuts_of_cuts_keep_the_values_too(seed):
    rng = random.Random(seed)
    shape = *[3] * (seed % 2), rng.randint(1, 70), rng.randint(1, 500)
    weight, dense = four_bit(list(KINDS)[seed // 2], shape, "cpu")
    for _ in range(3):
        axis, step = rng.randrange(len(shape)), rng.choice((1, 16, 32, 64))
        start = rng.randint(0, dense.shape[axis] // 2) // step * step
        cut = axis, start, rng.randint(dense.shape[axis] // 2, dense.shape[axis] - start)
        weight, dense = unwrap(weight).narrow(*cut), dense.narrow(*cut)
        assert holds(weight, dense)


def test_a_cut_needs_no_copy_or_order_that_it_can_do_without():
    whole = unwrap(wl.quantize(torch.randn(64, 512), "w4a16"))
    for axis, start in (0, 16), (1, 128):
        assert whole.narrow(axis, start, 40).parts[0].untyped_storage() is whole.parts[0].untyped_storage()
    for start, group in (192, 64), (96, 32):
        cut = wrap(whole.narrow(1, start, 300))
        assert (cut.group, cut.g_idx) == (group, None)


@EVERY_KIND
@pytest.mark.parametrize("heights", [(32, 24), (5, 40)])
def test_experts_stack_with_orders_of_their_own(device, kind, heights):
    made = [four_bit(kind, (sum(heights), 200), device) for _ in range(3)]
    rows = (0, heights[0]), heights
    stacked = stack([[unwrap(weight).narrow(0, *each) for each in rows] for weight, _ in made])
    assert holds(stacked, torch.stack([dense for _, dense in made]))


def test_blocks_of_unlike_groups_zeros_and_scale_dtypes_join(device):
    made = [
        four_bit(kind, (24, 328), device, (-20, 10)) for kind in ("int4", "int4_32", "int4_64_symmetric", "int4_row")
    ]
    joined = concatenate([unwrap(weight) for weight, _ in made])
    assert holds(joined, torch.cat([dense for _, dense in made])) and not joined.format.ordered


@pytest.mark.parametrize("other", ["int4_ordered", "int4", "mxfp4"])
def test_blocks_of_unlike_orders_or_schemes_do_not_join(other):
    assert concatenate([unwrap(four_bit(kind, (16, 512), "cpu")[0]) for kind in ("int4_ordered", other)]) is None


@pytest.mark.parametrize("kind", ["int4", "int4_ordered", "mxfp4"])
def test_meta_weights_get_the_formats_of_real_ones(kind):
    def derived(device):
        weight = unwrap(four_bit(kind, (40, 512), device)[0])
        return weight, weight.narrow(0, 3, 20), weight.narrow(1, 256, 256), stack([[weight, weight]] * 2)

    for meta, real in zip(derived("meta"), derived("cpu"), strict=True):
        assert (meta.format, meta.shape, meta.device.type) == (real.format, real.shape, "meta")
        assert meta.validated().dequantize().shape == real.shape
    assert wl.quantize(torch.empty(3, 40, 200, device="meta"), "w4a16").shape == (3, 40, 200)


def test_a_modules_tensor_reads_and_copies_as_any_other(device):
    weight, dense = four_bit("int4_ragged", (24, 200), device)
    tensor = PackedTensor(unwrap(weight), torch.half)
    for each in tensor, copy.deepcopy(tensor), pickle.loads(pickle.dumps(tensor)):
        assert type(each) is PackedTensor and torch.equal(each, dense.half())
    rounded = (wl.quantize(dense.to(dtype), "w4a16") for dtype in (torch.half, torch.bfloat16))
    with pytest.raises(RuntimeError, match="only load_state_dict"):  # which would round the scales
        torch.Tensor.copy_(*(PackedTensor(unwrap(each), torch.half) for each in rounded))


def changed(tensor, value):
    tensor = tensor.clone()
    tensor.view(-1)[-1] = value
    return tensor


DATA, SCALES, ZEROS = torch.zeros(4, 72, dtype=torch.uint8), torch.ones(4, 2), torch.zeros(4, 2, dtype=torch.int32)
G_IDX, MXFP4 = torch.arange(72) % 2, {"scheme": "mxfp4", "scales": DATA[:, :3], "group": None}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"data": DATA.char()}, TypeError, "data has dtype torch.int8, but must be torch.uint8 or torch.int32"),
        ({"data": changed(DATA, 16)}, ValueError, r"data\[3, 71\] is 16, but must be from 0 to 15"),
        ({"group": None}, TypeError, "w4a16 needs group"),
        ({"group": 48}, ValueError, "group is 48, but must be a multiple of 32, or -1"),
        ({"group": 0}, ValueError, "group is 0"),
        ({"group": 64.0}, TypeError, "group must be a whole number"),
        ({"group": 32}, ValueError, r"scales has shape \[4, 2\], but must be \[4, 3\] \(one for each 32 values"),
        ({"group": -1}, ValueError, r"must be \[4, 1\] \(one for each row"),
        ({"scales": SCALES.double()}, TypeError, "scales has dtype torch.float64"),
        ({"scales": SCALES.to("meta")}, ValueError, "scales is on meta, but data is on cpu"),
        ({"scales": changed(SCALES, math.inf)}, ValueError, r"scales\[3, 1\] is inf"),
        ({"zeros": ZEROS.float()}, TypeError, "zeros has dtype torch.float32"),
        ({"zeros": ZEROS.T}, ValueError, r"zeros has shape \[2, 4\]"),
        ({"zeros": changed(ZEROS, 256)}, ValueError, r"zeros\[3, 1\] is 256, but must be from 0 to 15"),
        ({"zeros": changed(ZEROS, -1)}, ValueError, r"zeros\[3, 1\] is -1"),
        ({"g_idx": G_IDX[1:]}, ValueError, r"g_idx has shape \[71\], but must be \[72\]"),
        ({"g_idx": changed(G_IDX, 2)}, ValueError, r"g_idx\[71\] is 2, but scales has 2 groups"),
        ({"g_idx": changed(G_IDX, -1)}, ValueError, r"g_idx\[71\] is -1"),
        ({"g_idx": G_IDX.to("meta")}, ValueError, "g_idx is on meta, but data is on cpu"),
        ({"g_idx": G_IDX, "scales": SCALES[1:]}, ValueError, r"scales has shape \[3, 2\]"),
        ({"block": (128, 128)}, ValueError, "must be None for w4a16"),
        ({"scheme": "w8a16", "data": DATA.char()}, TypeError, "group was given, but is only for the four-bit schemes"),
        (MXFP4 | {"group": 64}, ValueError, "group is 64, but must be 32 for mxfp4"),
        (MXFP4 | {"zeros": DATA[:, :3]}, TypeError, "mxfp4 has no zero points"),
        (MXFP4 | {"scales": SCALES}, TypeError, "scales has dtype torch.float32"),
        (MXFP4 | {"scales": changed(DATA[:, :3], 255)}, ValueError, r"scales\[3, 2\] is 255, which is NaN in e8m0"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name(changes, error, message):
    with pytest.raises(error, match=message):
        wl.QuantizedWeight(**{"data": DATA, "scales": SCALES, "scheme": "w4a16", "group": 64} | changes)


def test_bad_calls_are_refused_by_name():
    for scheme in "w4a16", "mxfp4":
        with pytest.raises(ValueError, match=r"weight\[3, 1\] is nan"):
            wl.quantize(changed(SCALES, math.nan), scheme)
    with pytest.raises(TypeError, match="group was given"):
        wl.quantize(SCALES, "fp8", group=128)
    blocks = [wl.QuantizedWeight(DATA, scales, "w4a16", group=64) for scales in (SCALES, SCALES.half())]
    with pytest.raises(TypeError, match=r"weight\[1\]'s scales has dtype torch.float16, but must be torch.float32"):
        wl.linear(torch.ones(1, 72), blocks)
