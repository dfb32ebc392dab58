"""Bad input is named before any launch, and leaves the pages as they were."""

import math

import numpy as np
import pytest
import torch
from attention_inputs import BF, dense, indices, normal, paged, rms_pair, rope
from attention_oracle import assert_same_bits, check_attention

import warploom as wl

SCORING = [
    ({"scale": math.nan}, ValueError, "scale must be finite"),
    ({"scale": 1e39}, ValueError, "scale must be finite"),
    ({"scale": 10**400}, ValueError, "scale must be finite"),
    ({"scale": torch.tensor(1.0)}, TypeError, "scale must be a number, not Tensor"),
    ({"softcap": 0}, ValueError, "softcap must be positive"),
    ({"softcap": -1.0}, ValueError, "softcap must be positive"),
    ({"softcap": math.inf}, ValueError, "or None for no cap"),
    ({"softcap": "50"}, TypeError, "softcap must be a number, not str"),
    ({"window": 0}, ValueError, "window counts the token itself"),
    ({"window": -1}, ValueError, "at least 1 or None, but is -1"),
    ({"window": 4.0}, TypeError, "window must be a whole number, not float"),
    ({"window": True}, TypeError, "not bool"),
    ({"window": (4, 0)}, TypeError, "not tuple"),
    ({"sinks": [0.0] * 4}, TypeError, "sinks must be a tensor, not list"),
    ({"sinks": lambda c: c["q"].new_zeros(2)}, ValueError, r"sinks has shape \[2\], but must be \[4\]"),
    ({"sinks": lambda c: c["q"].new_zeros(4).half()}, TypeError, "sinks has dtype torch.float16"),
    ({"q": None}, TypeError, "q must be a tensor, not NoneType"),
    ({"q": lambda c: c["q"].int()}, TypeError, "q has dtype torch.int32"),
    ({"q": lambda c: c["q"][0]}, ValueError, "q has shape .*, but must be .*heads"),
    ({"q": lambda c: c["q"][:, :3]}, ValueError, "q has 3 heads, which is not a positive multiple of the 2 of k"),
    ({"q": lambda c: c["q"][:, :0]}, ValueError, "q has 0 heads"),
    ({"q": lambda c: c["q"][..., :32]}, ValueError, "k.* has shape .*head size"),
    ({"k": lambda c: c["k"].half()}, TypeError, "k has dtype torch.float16, but must be torch.bfloat16"),
    ({"v": lambda c: c["v"].to("meta")}, ValueError, "v is on meta, but"),
]
DENSE = [
    ({"causal": False, "window": 4}, ValueError, "window needs causal=True"),
    ({"causal": "yes"}, TypeError, "causal must be True or False"),
    ({"return_lse": None}, TypeError, "return_lse must be True or False"),
    ({"k": lambda c: c["k"][:1]}, ValueError, "k has shape .*q's batch"),
    ({"v": lambda c: c["v"][:, :, :8]}, ValueError, "v has shape .*k's batch, heads and length"),
    ({"v": lambda c: c["v"].to_sparse()}, TypeError, "v must be a dense tensor"),
    ({"key_range": lambda c: c["q"].new_zeros(2, 5, 2)}, TypeError, "key_range has dtype torch.bfloat16"),
    ({"key_range": lambda c: c["q"].new_zeros(5, 2).int()}, ValueError, r"key_range has shape \[5, 2\]"),
    ({"key_range": lambda c: c["q"].new_zeros(3, 5, 2).int()}, ValueError, r"must be \[2, 5, 2\] \(batch or 1"),
    ({"q": lambda c: c["q"][:, :, :1].expand(-1, -1, 2**28, -1)}, ValueError, "tokens times heads, above the limit"),
    (dict.fromkeys("kv", lambda c: c["k"][:, :, :1].expand(-1, -1, 2**31, -1)), ValueError, "keys, above the limit"),
]
PAGES = [
    ({"k_pages": lambda c: c["k_pages"].half()}, TypeError, "k_pages has dtype torch.float16"),
    ({"k_pages": lambda c: c["k_pages"][0]}, ValueError, r"must be \[pages, page_size, kv_heads, dim\]"),
    ({"v_pages": lambda c: c["v_pages"][:1]}, ValueError, "v_pages has shape .*that of k_pages"),
    ({"v_pages": lambda c: c["k_pages"]}, ValueError, "k_pages is written, so it must not overlap v_pages"),
    ({"v": lambda c: c["k_pages"][0, :2]}, ValueError, "k_pages is written, so it must not overlap v$"),
    ({"v_pages": lambda c: c["v_pages"][:1].expand_as(c["k_pages"])}, ValueError, "v_pages has elements that share"),
    ({"v_pages": lambda c: c["v_pages"].clone().requires_grad_()}, ValueError, "v_pages is a leaf tensor"),
    ({"v": lambda c: c["v"][:1]}, ValueError, r"v has shape \[1, 2, 64\], but must be \[2, 2, 64\]"),
    (dict.fromkeys(("k_pages", "v_pages"), lambda c: c["k_pages"][:, :0]), ValueError, "page_size must be at least 1"),
    (
        dict.fromkeys(("k_pages", "v_pages"), lambda c: c["k_pages"][:1].expand(2**27, -1, -1, -1)),
        ValueError,
        "k_pages has 2147483648 slots, above the limit",
    ),
]
PAGED = [
    ({"page_table": [[0]]}, TypeError, "page_table must be a tensor, not list"),
    ({"page_table": lambda c: c["page_table"].float()}, TypeError, "must be torch.int32 or torch.int64"),
    ({"page_table": lambda c: c["page_table"][0]}, ValueError, r"must be \[sequences, most pages\]"),
    ({"page_table": lambda c: c["page_table"][:, :1].expand(-1, 2**27)}, ValueError, "slots a sequence, above"),
    ({"kv_lengths": lambda c: c["kv_lengths"][:1]}, ValueError, "one for each row of page_table"),
    ({"kv_lengths": lambda c: c["kv_lengths"].to("meta")}, ValueError, "kv_lengths is on meta, but q is on"),
    ({"query_starts": lambda c: c["kv_lengths"]}, ValueError, r"query_starts has shape \[2\], but must be \[3\]"),
    ({"q": lambda c: c["q"][:1]}, ValueError, "without query_starts each sequence has one token"),
    ({"v": None}, ValueError, "k and v must be given together"),
    ({"qk_norm": wl.Norm.rms(None, 0)}, TypeError, "qk_norm must be a pair"),
    ({"qk_norm": (wl.Norm.rms(None, 0), None)}, TypeError, "not of Norm and NoneType"),
    ({"qk_norm": lambda c: rms_pair(c["q"].device, 256)}, ValueError, r"q's norm's weight has shape \[256\]"),
    ({"rope": (None, None)}, TypeError, "rope must be a wl.Rope, not tuple"),
    ({"rope": lambda c: rope(c["q"].device, 9, 128)}, ValueError, "64 columns, more than half of q's head size"),
]
APPEND = [
    ({"slots": [0, 1]}, TypeError, "slots must be a tensor"),
    ({"slots": lambda c: c["slots"].short()}, TypeError, "slots has dtype torch.int16"),
    ({"slots": lambda c: c["slots"][:1]}, ValueError, "one for each token of k"),
    ({"k": lambda c: c["k"][:, :1]}, ValueError, "k has shape .*the pages' heads"),
]
ROPE = [
    ({"x": lambda c: c["x"][0, 0]}, ValueError, r"must be \[\.\.\., heads, dim\]"),
    ({"x": lambda c: c["x"][..., :32]}, ValueError, "give each angle once"),
    ({"positions": 3}, TypeError, "positions must be a tensor, not int"),
    ({"positions": lambda c: c["positions"][:, None]}, ValueError, r"\[5, 1\], which does not broadcast to x's"),
    ({"cos": lambda c: c["cos"].half()}, TypeError, "rope's cos has dtype torch.float16"),
    ({"cos": lambda c: c["cos"][None]}, ValueError, r"must be \[positions, rotated / 2\]"),
    ({"cos": lambda c: c["cos"][:0]}, ValueError, "not empty"),
    ({"sin": lambda c: c["sin"][:3]}, ValueError, "rope's sin has shape .*that of cos"),
    ({"sin": None}, TypeError, "rope's sin must be a tensor"),
    ({"interleaved": "neox"}, TypeError, "interleaved must be True or False"),
]


def each(cases):
    return pytest.mark.parametrize(("changes", "error", "message"), cases, ids=[message for *_, message in cases])


def assert_refused(function, good, changes, error, message):
    """The good call comes first, so that a remembered plan is in play."""
    function(**good)
    bad = good | {name: change(good) if isinstance(change, type(each)) else change for name, change in changes.items()}
    pages, before = {name: good[name].clone() for name in ("k_pages", "v_pages") if name in good}, wl.stats()
    for name in "kv" if pages else ():
        good[name].normal_()
    with pytest.raises(error, match=message):
        function(**bad)
    assert wl.stats() == before
    for name, copy in pages.items():
        assert_same_bits(good[name], copy)


@each(SCORING + DENSE)
def test_attention(device, changes, error, message):
    good = dict(zip("qkv", dense(device, 5, 9), strict=True), causal=True)
    assert_refused(wl.attention, good, changes, error, message)


@each(SCORING + PAGES + PAGED)
def test_paged_attention(device, changes, error, message):
    assert_refused(wl.paged_attention, paged(device, [5, 20], append=True), changes, error, message)


@each(PAGES + APPEND)
def test_append_kv(device, changes, error, message):
    call = paged(device, [5, 20], append=True)
    good = {name: call[name] for name in ("k", "v", "k_pages", "v_pages")} | {"slots": indices(device, [3, 17])}
    assert_refused(wl.append_kv, good, changes, error, message)


@each(ROPE)
def test_rope(device, changes, error, message):
    def turn(x, positions, **tables):
        return wl.Rope(**tables)(x, positions)

    good = {"x": normal(device, 5, 2, 64), "positions": indices(device, range(5))} | vars(rope(device, 9, 64))
    assert_refused(turn, good, changes, error, message)


def test_interleaved_pages_do_not_vouch_for_overlapping_ones(device):
    both, k, slots = normal(device, 5, 2, 16, 2, 64), normal(device, 2, 2, 64), indices(device, [3, 17])
    for _ in range(2):
        wl.append_kv(k, k, both[:4, 0], both[:4, 1], slots)
        with pytest.raises(ValueError, match="must not overlap v_pages"):
            wl.append_kv(k, k, both[:4, 0], both[1:, 0], slots)


def test_numpy_numbers_are_numbers(device):
    inputs = dense(device, 5, 9, dtype=BF)
    got = wl.attention(*inputs, causal=np.True_, window=np.int64(3), scale=np.float32(0.5))
    assert torch.equal(got, check_attention(*inputs, causal=True, window=3, scale=0.5))
