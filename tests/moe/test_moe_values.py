"""wl.moe and wl.grouped_linear against their definitions."""

import math

import pytest
import torch
from attention.attention_inputs import BF, FAR, HALF, LAYOUTS, indices, normal, place
from moe_oracle import FP8, SCHEMES, as_gpt_oss, check_grouped, check_moe, experts, layer
from traps import ON_GPU, WITH_JIT_TRACE, poisoned

import warploom as wl
from warploom.gemm import candidates
from warploom.ops import dispatch
from warploom.ops.moe import plan


@pytest.mark.parametrize("scheme", [*SCHEMES, "int4", "int4_ragged", "mxfp4"])
@pytest.mark.parametrize("tokens", [7, 300])
def test_each_scheme(device, scheme, tokens):
    call = layer(device, tokens, hidden=328, scheme=scheme)
    call["x"][0] = 0  # as a graph's padding is
    assert not check_moe(**call)[0].any()
    ends = torch.randint(tokens, (8,), device=device).sort().values
    check_grouped(call["x"], call["gate_up"], ends)


@WITH_JIT_TRACE
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
def test_a_trace_follows_other_experts_than_its_examples():
    call = layer("cpu", 7)

    def mixture(ids):
        return wl.moe(**call | {"ids": ids})

    traced = torch.jit.trace(mixture, torch.zeros_like(call["ids"]))
    torch.testing.assert_close(traced(call["ids"]), mixture(call["ids"]))


@pytest.mark.parametrize(
    ("scheme", "tokens", "hidden", "inner", "interleaved"),
    [("dense", 7, 77, 45, True), ("dense", 700, 328, 200, False), ("mxfp4", 7, 320, 96, True),
     ("fp8", 7, 256, 128, False)],
)  # fmt: skip
def test_biases_and_a_clamped_gate(device, scheme, tokens, hidden, inner, interleaved):
    call = as_gpt_oss(layer(device, tokens, hidden=hidden, inner=inner, scheme=scheme))
    check_moe(**call | {"interleaved": interleaved})


@pytest.mark.parametrize("tokens", [3, 300])
def test_experts_as_gpt_oss_stores_them(device, tokens):
    call = as_gpt_oss(layer(device, tokens))
    check_moe(**call | {name: call[name].mT.contiguous().mT for name in ("gate_up", "down")})


@pytest.mark.parametrize("gated", [False, True])
def test_a_shared_expert_and_a_residual(device, gated):
    call = layer(device, 7) | {"residual": normal(device, 7, 256)}
    call["shared"] = experts(device, 1, 128, 256)[0], experts(device, 1, 256, 64)[0]
    call["ids"][2] = -1
    check_moe(**call, **{"shared_gate": normal(device, 1, 256, scale=0.1)} if gated else {})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_out_may_be_x_and_the_residual(device, layout):
    call = layer(device, 6)
    call |= {name: call[name].view(2, 3, -1) for name in ("x", "ids", "weights")}
    expected, x = check_moe(**call, residual=call["x"]), place(call["x"], layout)
    assert wl.moe(**call | {"x": x}, residual=x, out=x) is x and torch.equal(x, expected)


def test_the_two_products_may_differ_in_scheme(device):
    check_moe(**layer(device, 7, scheme="w8a16") | {"down": experts(device, 8, 256, 128, "fp8")})


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh"])
def test_each_activation_in_fp16(device, activation):
    call = layer(device, 7, dtype=HALF)
    check_moe(**call | {"ids": call["ids"].int(), "weights": call["weights"].half()}, activation=activation)


@pytest.mark.parametrize("scheme", ["dense", "w8a16", "w8a8", "fp8"])
def test_sizes_that_fill_no_vector(device, scheme):
    call = layer(device, 9, count=5, top_k=3, hidden=77, inner=45, scheme=scheme)
    check_moe(**call)
    check_grouped(call["x"], call["gate_up"], indices(device, [1, 1, 4, 6, 7]))


@pytest.mark.parametrize(("tokens", "count", "top_k"), [(1, 1, 1), (1, 128, 8), (3, 1024, 11), (40, 33, 33)])
def test_other_numbers_of_experts(device, tokens, count, top_k):
    check_moe(**layer(device, tokens, count, top_k, hidden=64, inner=32))


@ON_GPU
@pytest.mark.parametrize("tokens", [512, 513, 1500, 4096, 9001])
def test_more_tiles_than_sms_and_each_number_of_sorting_blocks(device, tokens):
    call = layer(device, tokens, count=130, top_k=8)
    call["ids"][::3, 0], call["ids"][::5, 1] = 129, -1
    check_moe(**call)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tokens_of_any_strides(device, layout):
    call = layer(device, 6)
    views = {name: place(call[name].view(2, 3, -1), layout) for name in ("x", "ids", "weights")}
    assert torch.equal(check_moe(**call | views).view(6, -1), wl.moe(**call))
    ends = place(indices(device, [[[0, 1, 2, 2, 3, 4, 5, 6]]]), layout)[0, 0]
    check_grouped(place(call["x"][None], layout)[0], call["gate_up"], ends)


def test_one_token_and_broadcast_ids(device):
    call = layer(device, 6)
    check_moe(**call | {name: call[name][0] for name in ("x", "ids", "weights")})
    check_moe(**call | {"ids": call["ids"][:1].expand(6, 2), "weights": call["weights"][:, :1].expand(6, 2)})


@pytest.mark.parametrize("layout", [*LAYOUTS, "broadcast"])
@pytest.mark.parametrize("tokens", [6, 200])
def test_experts_of_any_strides(device, layout, tokens):
    call = layer(device, tokens, count=4)
    for name in "gate_up", "down":
        call[name] = call[name][:1].expand(4, -1, -1) if layout == "broadcast" else place(call[name], layout)
    check_moe(**call)


@pytest.mark.parametrize("tokens", [5, 300])
@pytest.mark.parametrize("only", [0, 1, 3])
def test_one_expert_takes_every_pair(device, tokens, only):
    """Each token names it twice. The idle experts hold NaN."""
    call = layer(device, tokens, count=4)
    idle = [expert for expert in range(4) if expert != only]
    call["gate_up"][idle], call["down"][idle] = math.nan, math.nan
    check_moe(**call | {"ids": torch.full_like(call["ids"], only)})


@pytest.mark.parametrize("scheme", ["dense", "fp8"])
def test_a_negative_id_or_one_without_weight_adds_nothing(device, scheme):
    call = layer(device, 9, scheme=scheme)
    call["ids"][:6, 0] = torch.tensor([-1, -2, -(2**32), -(2**63), 8, FAR])
    call["ids"][0, 1], call["weights"][:4, 0], call["weights"][4:6, 0], call["x"][0] = -1, math.nan, 0, math.nan
    assert not check_moe(**call)[0].any()
    assert not check_moe(**call | {"ids": call["ids"].clamp(max=-1)}).any()


@pytest.mark.filterwarnings("ignore::warploom.FallbackWarning")
@pytest.mark.parametrize("dtype", [BF, torch.float32])
@pytest.mark.parametrize("unknown", [8, FAR, 2**32, 2**32 + 1])
def test_an_id_past_the_last_expert_raises_or_spoils_its_token(device, lenient, dtype, unknown):
    call = layer(device, 9, dtype=dtype)
    expected, call["ids"][8, 1] = wl.moe(**call), unknown
    if device == "cpu":
        with pytest.raises(IndexError, match=rf"ids\[8, 1\] is {unknown}, but there are 8 experts"):
            wl.moe(**call)
    else:
        got = wl.moe(**call)
        assert got[8].isnan().all()
        torch.testing.assert_close(got[:8], expected[:8])


@ON_GPU
def test_without_experts_every_id_is_past_the_last(device):
    call = layer(device, 3)
    assert wl.moe(**call | {name: call[name][:0] for name in ("gate_up", "down")}).isnan().all()


@pytest.mark.parametrize("scheme", ["dense", "fp8"])
def test_a_token_depends_on_no_other(device, scheme):
    call = layer(device, 300, scheme=scheme)
    expected = wl.moe(**call)
    call["x"][::2], call["ids"][::2] = math.nan, 3
    with poisoned():
        got = wl.moe(**call)
    assert got[::2].isnan().all()
    torch.testing.assert_close(got[1::2], expected[1::2], **({"rtol": 0, "atol": 0} if device == "cuda" else {}))


def test_fp8_partial_sums_are_promoted(device):
    ones = torch.ones(2, 64, 32768, device=device)
    weight = wl.QuantizedWeight(ones.to(FP8), ones[..., 0], "fp8")
    assert wl.grouped_linear(ones[0].bfloat16(), weight, indices(device, [3, 64])).eq(32768).all()


def test_the_sum_is_in_fp32_and_in_order(device):
    call = layer(device, 1, top_k=3)
    call["ids"][0] = torch.tensor([2, 2, 5])
    call["weights"][0] = torch.tensor([2.0**40, -(2.0**40), 1])
    alone = wl.moe(**call | {"ids": call["ids"].masked_fill(call["ids"] == 2, -1)})
    assert alone.any() and torch.equal(wl.moe(**call), alone)


@pytest.mark.parametrize("empty", ["tokens", "count", "top_k", "hidden", "inner"])
def test_a_size_of_zero(device, empty):
    sizes = {"tokens": 3, "count": 4, "top_k": 2, "hidden": 64, "inner": 32} | {empty: 0}
    tokens, count, top_k, hidden, inner = sizes.values()
    shapes = (tokens, hidden), (count, 2 * inner, hidden), (count, hidden, inner), (tokens, top_k)
    x, gate_up, down, weights = (normal(device, *shape) for shape in shapes)
    before = wl.stats()
    with poisoned():
        got = wl.moe(x, gate_up, down, torch.full_like(weights, count - 1, dtype=torch.int64), weights)
    assert got.shape == x.shape and not got.any()
    assert (wl.stats().launches > before.launches) == (device == "cuda" and got.numel() > 0)
    check_grouped(x, gate_up, torch.arange(count, device=device).clamp(max=tokens))


@pytest.mark.parametrize(
    "ends",
    [[0, 5, 5, 5], [0, 0, 0, 5], [0, 0, 0, 0], [4, 8, 8, 8], [4, 8, 12, 16]],
    ids=str,
)
@pytest.mark.parametrize("width", [128, 37])
def test_groups_that_are_empty_or_short(device, ends, width):
    x, used = normal(device, 16, 64), ends[-1]
    x[used:] = math.nan
    assert not check_grouped(x, experts(device, 4, width, 64), indices(device, ends, torch.int64))[used:].any()


@pytest.mark.filterwarnings("ignore::warploom.FallbackWarning")
@pytest.mark.parametrize("dtype", [BF, HALF, torch.float32])
@pytest.mark.parametrize(
    ("ends", "first"),
    [([9, 3, 10, 11], 1), ([-1, 0, 4, 16], 0), ([4, 8, 12, 17], 3), ([2, 2, 2**32 + 2, 2**32 + 3], 2)],
    ids=str,
)
def test_ends_that_fall_or_pass_the_rows_raise_or_spoil_the_result(device, lenient, dtype, ends, first):
    call = normal(device, 16, 64, dtype=dtype), experts(device, 4, 37, 64, dtype=dtype)
    if device == "cpu":
        with pytest.raises(IndexError, match=rf"ends\[{first}\] is {ends[first]}, but .* to x's 16 rows"):
            wl.grouped_linear(*call, indices(device, ends, torch.int64))
    else:
        assert wl.grouped_linear(*call, indices(device, ends, torch.int64)).isnan().all()


@ON_GPU
def test_many_groups_and_many_rows_past_the_last(device):
    ends = torch.randint(20001, (1024,), device=device).sort().values.int()
    ends[100:400] = ends[99]
    assert not check_grouped(normal(device, 90001, 64), experts(device, 1024, 100, 64), ends)[20001:].any()


@ON_GPU
@pytest.mark.heavy
def test_rows_and_experts_past_two_to_the_31(device):
    call = layer(device, 66000, top_k=8, hidden=4096, inner=64)
    tail = {name: call[name][-300:] for name in ("x", "ids", "weights")}
    torch.testing.assert_close(wl.moe(**call)[-300:], check_moe(**call | tail), atol=2**-6, rtol=2**-6)
    weight = call["x"].new_empty(130, 4096, 4096)
    weight[-1:] = experts(device, 1, 4096, 4096)
    got = wl.grouped_linear(tail["x"], weight, indices(device, [0] * 129 + [300]))
    torch.testing.assert_close(
        got, check_grouped(tail["x"], weight[-1:], indices(device, [300])), atol=2**-6, rtol=2**-6
    )


SHARES = 8


@ON_GPU
@pytest.mark.parametrize("scheme", [*SCHEMES, "int4"])
@pytest.mark.parametrize("share", range(SHARES))
def test_every_tiling(device, monkeypatch, scheme, share):
    """Each is forced in turn. The experts get no rows, one, whole tiles and several with a part of another."""
    counts = torch.tensor([0, 1, 256, 0, 7, 601, 64, 30], device=device)
    call = layer(device, int(counts.sum()), hidden=1160, inner=1152, scheme=scheme)
    call["ids"][:, 0], call["ids"][:, 1] = torch.repeat_interleave(counts).flip(0), -1
    middle, asked = normal(device, len(call["x"]) + 3, 1152), []
    monkeypatch.setattr(plan, "choose_together", lambda *given: asked.extend(given) or 1 / 0)
    monkeypatch.setattr(dispatch._cache, "runners", {})
    with pytest.raises(ZeroDivisionError):
        wl.moe(**call)
    (gated, plain), card = asked
    monkeypatch.setattr(candidates, "LIKELY_FULL", len(middle))  # small-M tiles too
    tilings = candidates.tilings_of(plain, candidates.variants(plain), card)
    partners = {tiling.variant.shape.rows: tiling for tiling in reversed(tilings)}
    offered = [(problem, variant) for problem in (gated, plain) for variant in candidates.variants(problem)]
    usable = [(problem, variant) for problem, variant in offered if variant.shape.rows in partners]
    assert len(usable) >= SHARES
    for problem, variant in usable[share::SHARES]:
        for tiling in candidates.tilings_of(problem, [variant], card):
            chosen = [tiling, partners[tiling.variant.shape.rows]] if problem is gated else [tiling]
            monkeypatch.setattr(plan, "choose_together", lambda *_, chosen=chosen: chosen)
            dispatch._cache.runners.clear()
            try:
                check_moe(**call) if problem is gated else check_grouped(middle, call["down"], counts.cumsum(0))
            except AssertionError as error:
                raise AssertionError(f"{chosen}: {error}") from None
