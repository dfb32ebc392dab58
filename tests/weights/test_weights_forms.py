"""wl.quantize, wl.QuantizedWeight and wl.sparsify: what they store, and what they refuse."""

import copy
import io
import math
import pickle
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from weights_oracle import FP8, SCHEMES, inputs, make, prune, rounded, spread

import warploom as wl
from warploom.formats import chunks
from warploom.formats.api import unwrap

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (BSR tensor support|invariant checks)")
EVERY_SCHEME = pytest.mark.parametrize("scheme", SCHEMES)
PACKERS = {scheme: lambda w, scheme=scheme: wl.quantize(w, scheme) for scheme in (*SCHEMES, "w4a16", "mxfp4")}
PACKERS |= {"2:4": lambda w: wl.sparsify(w, "2:4"), "blocks": lambda w: wl.sparsify(w, (32, 32))}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK", 2**13)


def refused(text, error=ValueError):
    return pytest.raises(error, match=re.escape(text))


def dense_of(weight):
    return weight.dequantize() if isinstance(weight, wl.QuantizedWeight) else weight.to_dense()


def ready_for_kernels(weight):
    return unwrap(weight).addressable


@EVERY_SCHEME
@pytest.mark.parametrize("shape", [(300, 201), (3, 70, 200), (1, 1), (0, 8), (8, 0)])
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float32])
def test_quantize_rounds_each_row_to_nearest(device, scheme, shape, dtype):
    dense = torch.nn.Parameter(inputs(*shape, device=device, dtype=dtype, shift=1))
    weight = wl.quantize(dense, scheme)
    values, scales = rounded(dense.detach(), scheme.replace("a16", "a8"))
    assert torch.equal(weight.dequantize(torch.float64), values) and torch.equal(weight.scales, scales[..., 0])
    assert (weight.scheme, weight.block, weight.shape, weight.device) == (scheme, None, shape, dense.device)
    assert weight.data.dtype == (FP8 if scheme == "fp8" else torch.int8) and ready_for_kernels(weight)
    assert weight.dequantize().dtype == torch.float32 and not weight.scales.requires_grad


@pytest.mark.parametrize(
    ("name", "share"), [*((scheme, 0.51) for scheme in SCHEMES), ("w4a16", 0.262), ("mxfp4", 0.266), ("2:4", 0.5625)]
)
def test_memory(name, share):
    dense = prune(torch.randn(64, 256).bfloat16())
    weight = PACKERS[name](dense)
    assert weight.nbytes == sum(t.untyped_storage().nbytes() for t in tree_leaves(weight)) <= share * dense.nbytes


@pytest.mark.parametrize("name", PACKERS)
def test_packing_takes_a_snapshot_a_chunk_at_a_time(name):
    dense, sizes = prune(torch.randn(2048, 128).bfloat16()), {}

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            storages = [t.untyped_storage() for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
            sizes.update((storage.data_ptr(), storage.nbytes()) for storage in storages)
            return result

    with Allocations():
        weight = PACKERS[name](dense)
    kept = {tensor.untyped_storage().data_ptr() for tensor in (dense, *tree_leaves(weight))}
    assert max(size for address, size in sizes.items() if address not in kept) <= dense.nbytes / 8
    before = dense_of(weight)
    dense.zero_()
    assert torch.equal(dense_of(weight), before)


@pytest.mark.parametrize("name", PACKERS)
def test_a_meta_weight_gives_shapes(name):
    weight = PACKERS[name](torch.empty(70000, 8200, dtype=torch.half, device="meta"))
    assert weight.device.type == "meta" and dense_of(weight).shape == (70000, 8200)
    assert wl.linear(torch.empty(5, 8200, dtype=torch.half, device="meta"), weight).shape == (5, 70000)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float32, torch.float64, torch.float8_e8m0fnu])
@pytest.mark.parametrize(
    ("outer", "given"),
    [
        ((), (5,)),
        ((), (5, 1)),
        ((), ()),
        ((), (1,)),
        ((3,), (3, 5)),
        ((3,), (3, 5, 1)),
        ((3,), (3,)),
        ((5,), (5, 1, 1)),
    ],
)
def test_a_checkpoints_scales_are_used_as_given(outer, given, dtype):
    data, scales = torch.randint(-128, 128, (*outer, 5, 20), dtype=torch.int8), (torch.rand(given) + 0.5).to(dtype)
    weight = wl.QuantizedWeight(data, scales, "w8a16")
    factors = scales.double().reshape(given + (1,) * (data.dim() - len(given)))
    assert torch.equal(weight.dequantize(torch.float64), data * factors) and ready_for_kernels(weight)


@pytest.mark.parametrize("outer", [(), (2,)])
def test_block_scales_cover_ragged_edges(device, outer):
    data, scales = torch.randn(*outer, 300, 576, device=device).to(FP8), torch.rand(*outer, 3, 5, device=device)
    weight = wl.QuantizedWeight(data, scales, "fp8", block=[128, 128])
    assert torch.equal(weight.dequantize(), data.float() * spread(scales, (128, 128), data.shape))
    assert weight.block == (128, 128) and "block=(128, 128)" in repr(weight)
    assert (weight.data.data_ptr(), weight.scales.data_ptr()) == (data.data_ptr(), scales.data_ptr())
    with refused("cannot be cut at 100"):
        unwrap(weight).narrow(-2, 100, 100)


def test_a_checkpoint_in_any_layout_is_copied_to_one_that_kernels_read():
    square, scales = torch.randint(-128, 128, (48, 48), dtype=torch.int8), torch.rand(97)[1::2]
    for data in square.T, square[:, 1:], square[:1].expand(48, 48), square[:, :17].contiguous():
        weight = wl.QuantizedWeight(data, scales, "w8a8")
        assert torch.equal(weight.dequantize(), data * scales[:, None]) and ready_for_kernels(weight)


@pytest.mark.parametrize(
    ("columns", "scales", "shared"),
    [
        (64, torch.ones(64), True),
        (64, torch.ones(64, 1), True),
        (64, torch.ones(64).bfloat16(), False),
        (64, torch.ones(()), False),
        (64, torch.ones(65)[1:], False),
        (60, torch.ones(64), False),
    ],
)
def test_a_checkpoint_that_is_reloaded_in_place_reaches_the_weight_whole_or_not_at_all(columns, scales, shared):
    data = torch.ones(64, columns, dtype=torch.int8)
    weight = wl.QuantizedWeight(data, scales, "w8a16")
    data.fill_(3), scales.fill_(5)
    assert weight.dequantize().unique().tolist() == [15 if shared else 1]


def test_the_two_four_layout():
    dense = torch.zeros(2, 130, dtype=torch.half)
    dense[1, [1, 3, 6, 8, 9, 129]] = torch.arange(1, 7).half()
    weight = wl.sparsify(dense, "2:4")
    data, metadata = unwrap(weight).parts
    assert data.shape == (2, 128) and metadata.shape == (2, 2, 8)
    assert data[1, :8].tolist() == [1, 2, 0, 3, 4, 5, 0, 0] and data[1, 64:66].tolist() == [0, 6]
    assert metadata[0, 1, 0] == 0x448D and (metadata[:, 0] == 0x4444).all()


def test_the_block_layout():
    dense = torch.zeros(300, 200, dtype=torch.half)
    dense[5, 70], dense[299, 0], dense[256, 199] = 1, 2, 3
    weight = wl.sparsify(dense, (1, 1))
    data, runs, depths = unwrap(weight).parts
    assert runs.tolist() == [[256, 2, 2, 0], [0, 0, 1, 0], [128, 1, 1, 0]] and depths.tolist() == [1, 0, 0, 3]
    assert data.view(4, 128, 64).nonzero().tolist() == [[0, 5, 6], [2, 43, 0], [3, 0, 7]]


@pytest.mark.parametrize("pattern", ["2:4", (16, 16)])
@pytest.mark.parametrize("shape", [(300, 203), (128, 128), (1, 1), (0, 8), (8, 0)])
def test_sparsify_loses_nothing(device, pattern, shape):
    dense = prune(torch.randn(shape, device=device).half())
    dense = (dense * (torch.rand(shape, device=device) < 0.7)).T.contiguous().T  # some fours have one value, or none
    weight = wl.sparsify(dense, pattern)
    assert torch.equal(weight.to_dense(), dense) and ready_for_kernels(weight)
    assert (weight.shape, weight.dtype, weight.device) == (shape, torch.half, dense.device)


@pytest.mark.parametrize("block", [(16, 16), (48, 10), (192, 320)])
def test_a_bsr_tensor_packs_as_its_dense_form_does(device, block):
    keep = torch.rand(384 // block[0], 320 // block[1], device=device) < 0.02
    keep[-1, -1] = True
    dense = prune(torch.randn(384, 320, device=device).half()) * spread(keep, block, (384, 320))
    bsr = dense.to_sparse_bsr(block)
    for got, expected in (wl.sparsify(bsr), wl.sparsify(dense, block)), (wl.sparsify(w, "2:4") for w in (bsr, dense)):
        assert all(map(torch.equal, tree_leaves(got), tree_leaves(expected)))
    with refused("pack it once with wl.sparsify", TypeError):
        wl.linear(dense, bsr)


@pytest.mark.parametrize(
    ("starts", "columns", "text"),
    [([0, 1, 2], [0, 2], "col_indices()[1] is 2, but must be from 0 to 1"), ([0, 3, 2], [0, 1], "crow_indices()")],
)
def test_a_bsr_tensor_with_bad_indices_is_refused(starts, columns, text):
    bsr = torch.sparse_bsr_tensor(starts, columns, torch.ones(2, 4, 4), (8, 8), check_invariants=False)
    with refused(text):
        wl.sparsify(bsr)


def through_torch_save(weight):
    torch.save(weight, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_copies_are_whole_and_independent(device, form):
    weight = make(form, 136, 200, device).weight
    expected = dense_of(weight)
    moved = weight.to("cpu", copy=True).to(device)
    copies = [copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)), through_torch_save(weight), moved]
    assert unwrap(weight.to(device)) is unwrap(weight)
    unwrap(weight).parts[0].view(torch.int8).zero_()
    for each in copies:
        assert torch.equal(dense_of(each), expected) and ready_for_kernels(each) and repr(each) == repr(weight)
    assert weight.to("meta").device.type == "meta"
    with refused("takes a device, not torch.float16", TypeError):
        weight.to(torch.half)


def test_a_damaged_pickle_is_refused():
    weight = make("block_sparse", 136, 200, "cpu").weight
    unwrap(weight).parts[2][0] = 99
    with refused("depths[0] is 99"):
        through_torch_save(weight)


def test_a_weight_whose_tensors_were_laid_out_afresh_still_multiplies(device, form):
    weight, x = make(form, 136, 200, device).weight, inputs(3, 200, device=device)
    afresh = tree_map(lambda tensor: tensor.transpose(0, -1).contiguous().transpose(0, -1), weight)
    assert torch.equal(*(wl.linear(x, each, constant_weight=True) for each in (afresh, weight)))


@pytest.mark.parametrize("name", PACKERS)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_the_first_value_that_is_not_finite_is_named(device, name, value):
    dense = torch.zeros(300, 200, dtype=torch.bfloat16, device=device)
    dense[270, 7] = dense[270, 150] = dense[299, 0] = value
    with refused(f"weight[270, 7] is {value}"):
        PACKERS[name](dense)


def test_an_experts_bad_value_is_named():
    dense = torch.zeros(3, 4, 5, dtype=torch.float64)
    dense[2, 1, 3] = 1e300
    with refused("weight[2, 1, 3] is 1e+300, but must be finite in fp32"):
        wl.quantize(dense, "fp8")


def test_the_first_four_that_is_not_two_four_is_named(device):
    dense = prune(torch.ones(300, 203, dtype=torch.half, device=device))
    dense[250, 200:], dense[251] = 1, 1
    with refused("weight is not 2:4: weight[250, 200:204] has 3 non-zeros"):
        wl.sparsify(dense, "2:4")


DENSE, BYTES, ONES = torch.ones(4, 8), torch.ones(200, 136, dtype=torch.int8), torch.ones(200)
FLOATS8 = BYTES.to(FP8)


def with_value(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: wl.quantize(DENSE, "int4"), "scheme is 'int4', but must be one of w8a16, w8a8, fp8"),
        (lambda: wl.quantize(DENSE, ["fp8"]), "scheme is ['fp8']"),
        (lambda: wl.quantize(DENSE[0], "fp8"), "weight has shape [8], but must be [N, K] or [experts, N, K]"),
        (lambda: wl.quantize(BYTES, "fp8"), "weight has dtype torch.int8"),
        (lambda: wl.quantize(wl.quantize(DENSE, "fp8"), "fp8"), "weight must be a tensor, not QuantizedWeight"),
        (lambda: wl.quantize(DENSE[:1].expand(2**31, 8), "fp8"), "weight has 2147483648 rows"),
        (lambda: wl.quantize(DENSE, "fp8").dequantize(torch.int8), "dtype is torch.int8"),
        (lambda: wl.sparsify(DENSE), "pattern is None, but must be '2:4' or a block shape"),
        (lambda: wl.sparsify(DENSE, "1:4"), "pattern is '1:4'"),
        (lambda: wl.sparsify(DENSE, (0, 16)), "pattern is (0, 16)"),
        (lambda: wl.sparsify(DENSE[None], "2:4"), "weight has shape [1, 4, 8], but must be [N, K]"),
        (lambda: wl.sparsify(DENSE.to_sparse(), (4, 4)), "not torch.sparse_coo"),
        (lambda: wl.QuantizedWeight(BYTES, ONES, "fp8"), "data has dtype torch.int8, but must be torch.float8_e4m3fn"),
        (lambda: wl.QuantizedWeight(BYTES.to(torch.float8_e5m2), ONES, "fp8"), "data has dtype torch.float8_e5m2"),
        (lambda: wl.QuantizedWeight(BYTES, ONES.byte(), "w8a8"), "scales has dtype torch.uint8"),
        (lambda: wl.QuantizedWeight(BYTES, ONES.to("meta"), "w8a8"), "scales is on meta, but data is on cpu"),
        (lambda: wl.QuantizedWeight(BYTES, ONES[:136], "w8a8"), "scales has shape [136], but must be [200] (one"),
        (lambda: wl.QuantizedWeight(BYTES, ONES.double() / 3, "w8a8"), "which fp32 cannot hold"),
        (lambda: wl.QuantizedWeight(BYTES, with_value(ONES, 9, math.inf), "w8a8"), "scales[9] is inf"),
        (lambda: wl.QuantizedWeight(with_value(FLOATS8, (150, 3), math.nan), ONES, "fp8"), "data[150, 3] is nan"),
        (lambda: wl.QuantizedWeight(FLOATS8, torch.ones(2, 2), "fp8"), "for block scales pass block=(128, 128)"),
        (lambda: wl.QuantizedWeight(FLOATS8, ONES, "fp8", block=(128, 128)), "must be [2, 2] (one for each 128 x 128"),
        (lambda: wl.QuantizedWeight(FLOATS8, ONES, "fp8", block=(1, 128)), "block is (1, 128)"),
        (lambda: wl.QuantizedWeight(BYTES, ONES, "w8a8", block=(128, 128)), "but must be None for w8a8"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_bad_input_is_named(call, text):
    with refused(text, (TypeError, ValueError)):
        call()


def test_wl_linear_names_what_does_not_fit(device):
    x, dense = inputs(3, 64, device=device), prune(inputs(64, 64, device=device))
    int8, fp8, sparse = wl.quantize(dense, "w8a16"), wl.quantize(dense, "fp8"), wl.sparsify(dense, "2:4")
    over_scales = int8.scales.view(torch.bfloat16)[:64]
    wl.linear(x, sparse, constant_weight=True)  # so that a plan is remembered for tensors of these shapes
    before = wl.stats()
    for arguments, options, text in [
        ((x, (int8, fp8)), {}, "must all have one format, but are w8a16, fp8"),
        ((x, (dense, sparse)), {}, "must all have one format, but are dense, 2:4"),
        ((x, (sparse, None)), {}, "but are 2:4, a NoneType"),
        ((x, wl.sparsify(dense[:, :60], "2:4")), {"constant_weight": True}, "[64, 60], but must be [N, 64] to match x"),
        ((x, wl.quantize(dense[None], "fp8")), {}, "weight has shape [1, 64, 64], but must be [N, 64]"),
        ((x.half(), sparse), {}, "weight has dtype torch.bfloat16, but must be torch.float16"),
        ((x, int8.to("meta")), {}, "weight is on meta"),
        ((x, sparse, x[0, :32]), {}, "bias has shape [32], but must be [64]"),
        ((x, wl.sparsify(dense[:63], (8, 8))), {"gated": True}, "even number of weight rows, not 63"),
        ((x[0], int8), {"out": over_scales}, "out overlaps weight's scales"),
        ((x, fp8), {"fast_accumulation": "yes"}, "fast_accumulation must be True or False"),
    ]:
        with refused(text, (TypeError, ValueError)):
            wl.linear(*arguments, **options)
    assert wl.stats() == before
