"""Values with their own head size, heads above 256, and latent attention."""

import math

import pytest
import torch
from attention_inputs import BF, HALF, dense, indices, normal, paged, place, random_ranges, rms_pair, rope
from attention_oracle import (
    PACKED_AXES,
    assert_accurate,
    assert_same_bits,
    check_append,
    check_attention,
    check_paged,
    watched,
)
from traps import ON_GPU

import warploom as wl
from warploom.ops.attention.heads import linear_by_head
from warploom.runtime.plan import dry_run
from warploom.runtime.target import H100

LENGTHS = [1, 16, 300, 13, 0, 65, 421, 128]
COUNTS = [1, 16, 1, 3, 0, 65, 90, 2]
BATCHES = pytest.mark.parametrize("counts", [None, COUNTS], ids=["single", "packed"])
DEEPSEEK = {"dim": 64, "value_dim": 512, "kv_heads": 1, "latent": True}


@pytest.mark.parametrize(("dim", "value_dim", "dtype"), [(192, 128, BF), (40, 136, HALF), (576, 512, BF)], ids=str)
def test_dense_heads(device, dim, value_dim, dtype):
    for queries, keys in (150, 333), (3, 700):
        inputs = dense(device, queries, keys, batch=1, dim=dim, value_dim=value_dim, dtype=dtype)
        check_attention(*inputs, causal=True)


def test_a_wide_head_takes_every_option_and_any_strides(device):
    q, k, v = dense(device, 70, 200, ratio=3, dim=328, value_dim=264)
    options = {"softcap": 9.0, "sinks": normal(device, 6), "key_range": random_ranges(device, 2, 70, 200)}
    check_attention(q, place(k, "misaligned"), place(v, "transposed"), return_lse=True, **options)


@BATCHES
@pytest.mark.parametrize(("dim", "value_dim", "ratio"), [(512, 512, 8), (192, 72, 4)], ids=str)
def test_paged_heads(device, counts, dim, value_dim, ratio):
    call = paged(device, LENGTHS, counts, dim=dim, value_dim=value_dim, ratio=ratio, append=True, window=200)
    norms = {"qk_norm": rms_pair(device, dim), "v_norm": wl.Norm.rms(None, 1e-6)}
    check_paged(**call, **norms, rope=rope(device, 421, dim))


@BATCHES
@pytest.mark.parametrize(
    "head",
    [DEEPSEEK | {"ratio": 16}, pytest.param(DEEPSEEK | {"ratio": 128, "page_size": 64}, marks=pytest.mark.gpu),
     {"dim": 16, "value_dim": 40, "ratio": 3, "dtype": HALF, "page_size": 5, "latent": True}],
    ids=["16 heads", "128 heads", "small"],
)  # fmt: skip
def test_latent_attention(device, counts, head):
    call = paged(device, LENGTHS, counts, append=True, **head)
    v_norm = rms_pair(device, head["value_dim"], call["q"].dtype)[0]
    check_paged(**call, v_norm=v_norm, rope=rope(device, 421, head["dim"], interleaved=True), constant_cache=True)


@ON_GPU
@pytest.mark.parametrize("lengths", [[9000], [700] * 64, [70] * 300, [5000, 3, 900] * 9], ids=lambda each: len(each))
@pytest.mark.parametrize("head", [{"ratio": 16}, {"ratio": 128, "page_size": 64}], ids=["16 heads", "128 heads"])
def test_latent_batches_that_split_and_that_fill_the_gpu(device, lengths, head):
    check_paged(**paged(device, lengths, **DEEPSEEK, **head))


@ON_GPU
def test_a_latent_prompt_of_more_tiles_than_sms(device):
    check_paged(**paged(device, [1500, 40], [1100, 40], ratio=16, **DEEPSEEK))


def joined(call):
    """A latent call as one key, whose first columns are the value."""
    width, call = call["qv"].shape[-1], dict(call)
    call["q"] = torch.cat((call.pop("qv"), call["q"]), -1)
    for key, value in {("k_pages", "v_pages"), ("k", "v") if "k" in call else ("k_pages", "v_pages")}:
        call[key] = torch.cat((call[value], call[key]), -1)
        call[value] = call[key][..., :width]
    return call


@pytest.mark.parametrize("append", [False, True], ids=["read", "append"])
def test_values_may_be_the_first_columns_of_the_keys(device, append):
    call = paged(device, LENGTHS, ratio=16, append=append, **DEEPSEEK)
    one = joined(call)
    assert_same_bits(wl.paged_attention(**one), check_paged(**call))
    assert_same_bits(one["k_pages"], joined(call)["k_pages"])


@pytest.mark.parametrize(("values", "once"), [(slice(512), True), (slice(64, None), False)])
def test_only_the_first_columns_are_read_once(values, once):
    call = joined(paged("meta", LENGTHS, ratio=16, **DEEPSEEK))
    with dry_run(H100) as kernels:
        wl.paged_attention(**call | {"v_pages": call["k_pages"][..., values]})
    assert ["QvHeads" in kernel.source for kernel in kernels] == [once]


def test_appending_narrower_values(device):
    call, slots = paged(device, [40, 9], append=True, **DEEPSEEK), indices(device, [17, 3])
    names = "k", "v", "k_pages", "v_pages"
    one = joined(call)
    check_append(*map(call.get, names), slots)
    wl.append_kv(*map(one.get, names), slots)
    assert_same_bits(one["k_pages"], joined(call)["k_pages"])


@BATCHES
@pytest.mark.parametrize("append", [False, True], ids=["read", "append"])
def test_queries_are_prepared_with_or_without_new_keys(device, counts, append):
    turn, scales = rope(device, 421, 32), place(1 + torch.rand(421, device=device))
    turn = wl.Rope(turn.cos, turn.sin, query_scale=scales)
    check_paged(**paged(device, LENGTHS, counts, append=append), qk_norm=rms_pair(device, 64), rope=turn)


@ON_GPU
def test_a_page_outside_a_latent_cache_spoils_only_its_sequence(device):
    call = paged(device, [300, 200, 70], ratio=16, **DEEPSEEK)
    call["page_table"][1, 3] = len(call["k_pages"])
    assert check_paged(**call).isnan().all(-1).all(-1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    "tokens", [1, 19, pytest.param(300, marks=pytest.mark.gpu), pytest.param(2050, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(("heads", "plain", "rank"), [(16, 128, 512), (3, 40, 72)], ids=str)
def test_a_matrix_for_each_head(device, tokens, heads, plain, rank):
    """As a layer uses them: views of a projection's result, and of the halves of one weight."""
    to_keys, to_values = normal(device, heads, 2 * plain, rank).chunk(2, 1)
    queries, results = place(normal(device, tokens, heads, plain), "slice"), normal(device, tokens, heads, rank)
    for x, weight, by_token in (queries, to_keys.mT, False), (results, to_values, True):
        with watched(x, weight, launches=x.is_cuda):
            got = linear_by_head(x, weight, by_token=by_token)
        exact = torch.einsum("thk,hnk->thn", x.double(), weight.double())
        assert_accurate(got, exact.to(BF).double(), exact, PACKED_AXES)
        assert (got if by_token else got.transpose(0, 1)).is_contiguous()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda call: {"qv": call["qv"][..., :64]}, ValueError, "qv has shape"),
        (lambda call: {"qv": call["qv"].float()}, TypeError, "qv"),
        (lambda call: {"v": call["k"]}, ValueError, "v has shape"),
        (lambda call: {"v_norm": call["v"]}, TypeError, "v_norm must be a wl.Norm"),
        (lambda call: {"v_norm": wl.Norm.rms(call["k"][0, 0], 1e-6)}, ValueError, "v's norm's weight"),
        (lambda call: {"v_norm": wl.Norm.rms(None, 1e-6), "k": None, "v": None}, ValueError, "v_norm needs k and v"),
        (lambda call: {"rope": wl.Rope(*call["q"][:, :, :8], query_scale=torch.tensor([math.pi]).to(call["q"].device))},
         ValueError, "query_scale has shape"),
    ],
)  # fmt: skip
def test_bad_arguments_are_named(device, change, error, message):
    call = paged(device, [40, 9], append=True, **DEEPSEEK)
    with pytest.raises(error, match=message):
        wl.paged_attention(**call | change(call))
