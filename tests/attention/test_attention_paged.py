"""Every argument of wl.paged_attention, with single tokens and with varlen batches. Unused slots hold NaN."""

import math

import pytest
import torch
from attention_inputs import (
    BF,
    EACH_GEOMETRY,
    FAR,
    HALF,
    LAYOUTS,
    census,
    indices,
    normal,
    paged,
    place,
    rms_pair,
    rope,
)
from attention_oracle import PACKED_AXES, assert_same_bits, assert_within, check_paged
from traps import ON_GPU

import warploom as wl

LENGTHS = [1, 16, 300, 13, 0, 65, 421, 128]
COUNTS = [1, 16, 1, 3, 0, 65, 290, 2]  # whole prompts and later chunks, among single tokens
BATCHES = pytest.mark.parametrize("counts", [None, COUNTS], ids=["single", "packed"])
APPEND = pytest.mark.parametrize("append", [False, True], ids=["read", "append"])


@BATCHES
@EACH_GEOMETRY
def test_head_sizes_ratios_and_page_sizes(device, counts, dim, ratio, page_size, dtype):
    geometry = {"dim": dim, "ratio": ratio, "page_size": page_size, "dtype": dtype, "kv_heads": 1 if ratio > 8 else 2}
    call = paged(device, LENGTHS, counts, append=True, **geometry)
    check_paged(**call, qk_norm=rms_pair(device, dim, dtype), rope=rope(device, 421, dim))


@BATCHES
@APPEND
@pytest.mark.parametrize("page_size", [1, 4, 8, 16, 24, 256])
def test_page_sizes(device, counts, append, page_size):
    check_paged(**paged(device, LENGTHS, counts, page_size=page_size, append=append, spare_columns=0))


@pytest.mark.parametrize(("heads", "kv_heads"), [(28, 4), (64, 4), (9, 3), (40, 8)])
def test_the_ratios_of_real_models(device, heads, kv_heads):
    check_paged(**paged(device, LENGTHS, kv_heads=kv_heads, ratio=heads // kv_heads, dim=128))


@APPEND
@pytest.mark.parametrize(
    ("lengths", "counts"),
    [([1], [1]), ([5, 700], [4, 4]), ([70, 9], [5, 5]), ([200, 33], [64, 33]), ([129], [129]), ([600], [385]),
     ([90, 90, 90, 300], [0, 1, 0, 0]), ([128, 256, 192], [128, 128, 192])],
    ids=str,
)  # fmt: skip
def test_ragged_chunks(device, append, lengths, counts):
    check_paged(**paged(device, lengths, counts, append=append))


@pytest.mark.parametrize("sequences", [33, 300])
@pytest.mark.parametrize("packed", [False, True], ids=["single", "packed"])
def test_many_sequences(device, sequences, packed):
    sequences = sequences if device == "cuda" else sequences // 10  # only the kernels take them 32 or 256 at a time
    lengths = torch.randint(0, 200, (sequences,)).tolist()
    counts = [min(length, [1, 1, 1, 0, 3, 1, 150][n % 7]) for n, length in enumerate(lengths)]
    check_paged(**paged(device, lengths, counts if packed else None, append=True))


@ON_GPU
@APPEND
@pytest.mark.parametrize(
    "lengths", [[32768] + [128] * 63, [128] * 40 + [20001, 0, 9000], [50000], [4097] * 5], ids=lambda x: str(sum(x))
)
def test_long_and_skewed_batches(device, append, lengths):
    check_paged(**paged(device, lengths, append=append))


@ON_GPU
def test_long_sequences_with_every_option(device):
    for counts in None, [1, 3, 700, 40]:
        call = paged(device, [30000, 7000, 5000, 12000], counts, append=True, window=4096, dtype=HALF)
        check_paged(**call, **every_option(device, 30000))


@ON_GPU
def test_more_tiles_than_sms(device):
    check_paged(**paged(device, [1500, 9000, 700, 1100], [1500, 1, 600, 1000], kv_heads=8, append=True))


@ON_GPU
@pytest.mark.parametrize("batch", [2, 17, 256])
def test_batch_mates_change_a_row_only_by_rounding(device, batch):
    call = paged(device, [8192] + [40] * (batch - 1))
    alone = call | {name: call[name][:1] for name in ("q", "page_table", "kv_lengths")}
    exact = check_paged(**alone).double()
    assert_within(wl.paged_attention(**call)[:1], exact, 2**-7 * exact.abs().max(), PACKED_AXES)


@BATCHES
@pytest.mark.parametrize("window", [1, 40, 200])
def test_windows_use_nothing_before_them(device, counts, window):
    check_paged(**paged(device, LENGTHS, counts, window=window, append=window != 40))


@pytest.mark.parametrize("counts", [None, [1, 3, 200, 40]], ids=["single", "packed"])
@pytest.mark.parametrize("window", [None, 40])
def test_each_token_counts_exactly_its_keys(device, counts, window):
    lengths = [3001, 1024, 1300, 41]
    call = paged(device, lengths, counts)
    exact = []
    for row, length, count in zip(call["page_table"], lengths, counts or [1] * 4, strict=True):
        key = torch.arange(length, device=device)
        call["v_pages"][row[key // 16], key % 16] = census(key, 64)[:, None]
        totals = torch.nn.functional.pad(census(key, 64, torch.float64).cumsum(0), (0, 0, 1, 0))
        ends = key[-count:] + 1
        seen = totals[ends] - totals[(ends - (window or length)).clamp(min=0)]
        exact.append(seen / seen.sum(1, keepdim=True))
    exact = torch.cat(exact)[:, None].expand(call["q"].zero_().shape)
    assert_within(wl.paged_attention(**call, window=window), exact, exact * 2**-7, PACKED_AXES)


@BATCHES
@pytest.mark.parametrize("option", ["softcap", "sinks", "negative scale"])
def test_scoring(device, counts, option):
    sinks = place(torch.tensor([-math.inf, 0.5, 6, 300], dtype=BF, device=device))
    options = {"softcap": {"softcap": 50, "scale": 8}, "sinks": {"sinks": sinks}, "negative scale": {"scale": -0.2}}
    check_paged(**paged(device, LENGTHS, counts), **options[option])


def every_option(device, positions):
    """For fp16, with parameters that are strided or misaligned."""
    weight, bias = (place(normal(device, 64, dtype=dtype), "stepped") for dtype in (torch.float32, HALF))
    tables = rope(device, positions, 20, dtype=HALF)
    return {
        "qk_norm": (wl.Norm.layer(weight, bias, 1e-5), wl.Norm.rms(place(bias, "misaligned"), 0.5, offset=1.0)),
        "rope": wl.Rope(place(tables.cos, "transposed"), place(tables.sin, "odd rows"), interleaved=True),
        "sinks": place(normal(device, 4, dtype=torch.float32, scale=3), "stepped"),
        "scale": 0.2,
        "softcap": 5.0,
    }


@BATCHES
def test_every_option_at_once(device, counts):
    call = paged(device, LENGTHS, counts, append=True, window=100, dtype=HALF, index=torch.int64)
    for name, layout in ("page_table", "transposed"), ("kv_lengths", "stepped"), ("query_starts", "stepped"):
        if name in call:
            call[name] = place(call[name], layout)
    check_paged(**call, **every_option(device, 421))


@BATCHES
@pytest.mark.parametrize("name", ["partial rope", "odd half", "interleaved rope", "bare norms"])
def test_norms_and_rope_alone(device, counts, name):
    options = {
        "partial rope": {"rope": rope(device, 421, 16, dtype=BF)},
        "odd half": {"rope": rope(device, 421, 42)},
        "interleaved rope": {"rope": rope(device, 421, 64, interleaved=True)},
        "bare norms": {"qk_norm": (wl.Norm.rms(None, 1e-6, offset=0.5), wl.Norm.layer(None, None, 1e-3))},
    }
    check_paged(**paged(device, LENGTHS, counts, append=True), **options[name])


@BATCHES
def test_norms_survive_huge_activations(device, counts):
    call = paged(device, LENGTHS, counts, append=True, dim=32, ratio=1, page_size=4, dtype=HALF)
    call["q"][..., 5] = call["k"][..., 9] = 26000
    assert check_paged(**call, qk_norm=rms_pair(device, 32, HALF), rope=rope(device, 421, 32)).isfinite().all()


@BATCHES
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "dense"])
def test_layouts(device, counts, layout):
    call = paged(device, LENGTHS, counts, append=True)
    moved = {name: place(call[name], layout) for name in ("q", "k", "v", "k_pages", "v_pages")}
    wl.paged_attention(**call)  # so that a remembered plan is in play
    check_paged(**call | moved)


@BATCHES
@pytest.mark.parametrize("axis", [1, 3], ids=["by page", "by head"])
def test_a_fused_projection_and_interleaved_pages(device, counts, axis):
    call = paged(device, LENGTHS, counts, append=True)
    call["q"], call["k"], call["v"] = torch.cat([call[name] for name in "qkv"], 1).split([4, 2, 2], 1)
    both = torch.stack((call["k_pages"], call["v_pages"]), axis)
    apart = wl.paged_attention(**call)
    assert_same_bits(
        wl.paged_attention(**call | {"k_pages": both.select(axis, 0), "v_pages": both.select(axis, 1)}), apart
    )
    assert_same_bits(both, torch.stack((call["k_pages"], call["v_pages"]), axis))
    check_paged(**call)


def test_sequences_may_share_pages_that_they_only_read(device):
    call = paged(device, [300])
    shared = {"q": normal(device, 3, 4, 64), "page_table": call["page_table"].expand(3, -1)}
    check_paged(**call | shared | {"kv_lengths": indices(device, [300, 17, 200]), "v_pages": call["k_pages"]})


@BATCHES
@APPEND
def test_unused_slots_and_pages_have_no_effect(device, counts, append):
    call, results = paged(device, LENGTHS, counts, page_size=4, append=append), []
    for unused in 0, math.nan, math.inf:
        filled = {name: place(call[name].nan_to_num(unused)) for name in ("k_pages", "v_pages")}
        results.append(wl.paged_attention(**call | filled))
        assert_same_bits(results[-1], results[0])
    assert results[0].isfinite().all()


@APPEND
@pytest.mark.parametrize("counts", [None, [1, 200, 2, 1, 1, 200, 1, 3]], ids=["single", "packed"])
def test_lengths_of_zero_or_less_give_zeros(device, append, counts):
    spare = 2000 if device == "cuda" else 1  # the reference's time follows the table's width
    call = paged(device, [5, 150, 1, 64, 9, 0, -7, -FAR - 1], counts, append=append, spare_columns=spare)
    call["q"][-3:] = math.nan
    assert not check_paged(**call)[-3:].any()
    call["kv_lengths"].zero_()
    assert not check_paged(**call).any()


@APPEND
@pytest.mark.parametrize("padding", [(0, 1), (3, 300)], ids=str)
def test_padding_tokens_give_zeros_and_append_nothing(device, append, padding):
    call = paged(device, LENGTHS, COUNTS, append=append, padding=padding)
    call["q"][: padding[0]] = call["q"][-padding[1] :] = math.nan
    assert not check_paged(**call)[-padding[1] :].any()
    call["query_starts"].zero_()
    assert not check_paged(**call).any()


def test_no_sequences(device):
    before = wl.stats()
    assert check_paged(**paged(device, [], append=True)).shape == (0, 4, 64)
    assert check_paged(**paged(device, [7], [0], append=True)).shape == (0, 4, 64)
    assert wl.stats() == before
    assert not check_paged(**paged(device, [], [], append=True, padding=(0, 5))).any()


@pytest.mark.parametrize("dim", [64, 72])
def test_a_new_key_in_any_row_of_a_step_counts_as_if_appended_first(device, dim):
    call = paged(device, list(range(1, 260)), append=True, dim=dim)
    fused = check_paged(**call)
    assert_same_bits(fused, wl.paged_attention(**{name: t for name, t in call.items() if name not in ("k", "v")}))


def test_decoding_token_by_token_equals_the_prompt_at_once(device):
    call, tables = paged(device, [40], [40], append=True), rope(device, 40, 64, interleaved=True)
    empty = {name: call[name].clone() for name in ("k_pages", "v_pages")}
    whole = check_paged(**call, rope=tables).double()
    steps = [
        wl.paged_attention(
            **{name: call[name][n : n + 1] for name in "qkv"},
            **empty,
            page_table=call["page_table"],
            kv_lengths=call["kv_lengths"] - 39 + n,
            rope=tables,
        )
        for n in range(40)
    ]
    assert_within(torch.cat(steps), whole, 2**-6 * whole.abs().max(), PACKED_AXES)
    assert_same_bits(empty["v_pages"], call["v_pages"])


def test_the_reference_in_small_steps(monkeypatch):
    monkeypatch.setattr("warploom.ops.attention.reference._STEP_ELEMENTS", 1000)
    check_paged(**paged("cpu", LENGTHS, COUNTS, dim=6, append=True))
