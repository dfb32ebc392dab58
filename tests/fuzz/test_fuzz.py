"""Short runs of the fuzzer, and the faults that it must catch."""

import itertools
import math
import os
import subprocess
import sys
from functools import partial
from itertools import islice
from pathlib import Path
from unittest import mock

import fuzz_attention
import fuzz_sampling
import pytest
import torch
from attention_oracle import softmax_attention, visible
from fuzz_attention import PREPARATIONS, PROMISES, attend
from fuzz_bounds import Ball, judge, product
from fuzz_case import BF, HALF, is_large
from fuzz_run import KINDS, family, recipes_of, run_case
from fuzz_sampling import candidates

import warploom as wl
from warploom.ops.sample import api as sampling
from warploom.ops.sample.choice import CHOICE, WORDS, unpack
from warploom.ops.sample.reference import choose
from warploom.runtime import counters


def name_of(kind):
    return "-".join(map(str, (family(kind), *getattr(kind, "keywords", {}).values())))


def small(kind):
    """A seed whose case is of this kind."""
    recipe = KINDS.index(kind)
    return next(run for run in range(100) if not is_large(run, recipe)), recipe, 0


@pytest.mark.parametrize("kind", list(dict.fromkeys(KINDS)), ids=name_of)
def test_each_kind_passes(device, kind):
    run, recipe, _ = small(kind)
    tally = run_case(run, recipe, 0, device).add(run_case(run, recipe, 1, device))
    assert not tally.failures
    assert tally.calls.total() >= 16
    assert tally.counts["unjudged"] < tally.counts["elements"] / 4


def failure_with(fault, operator="linear", seed=None):
    """What is reported if `fault(result, first argument)` follows one call of the operator."""
    real, calls = getattr(wl, operator), []

    def faulty(x, *arguments, **options):
        calls.append(result := real(x, *arguments, **options))
        if len(calls) == 5:
            fault(result, x)
        return result

    seed = seed or small(next(kind for kind in KINDS if name_of(kind) == operator))
    with mock.patch.object(wl, operator, faulty):
        ((printed, problem, call),) = run_case(*seed, "cpu").failures
    assert printed == ".".join(map(str, seed)) and "dtype=" in call
    return problem


def largest(result):
    return torch.unravel_index(result.float().abs().nan_to_num(0, 0, 0).argmax(), result.shape)


def beyond(tensor, distance):
    """The element that far past the tensor's last, or before its first."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((), (), tensor.storage_offset() + distance + last * (distance > 0))


@pytest.mark.parametrize("operator", ["linear", "attention", "grouped_linear", "conv2d", "sparse_conv3d"])
def test_one_wrong_element_is_caught(operator):
    def fault(result, _):
        result = result[0] if isinstance(result, tuple) else result
        result[largest(result)] = result[largest(result)] * 0.9 - torch.finfo(HALF).tiny

    assert ": 1 wrong (0 NaN) from [4," in failure_with(fault, operator)


def test_an_unwritten_element_is_caught():
    assert ": 1 wrong (1 NaN)" in failure_with(
        lambda result, _: result.index_put_(largest(result), beyond(result, 1).clone())
    )


@pytest.mark.parametrize("distance", [1, -1, 100])
@pytest.mark.parametrize(("run", "problem"), [(0, "wrote outside a result"), (2, "out or its fence changed")])
def test_a_write_outside_the_result_is_caught(run, problem, distance):
    """Only the second of these seeds passes an `out`."""
    assert problem in failure_with(lambda result, _: beyond(result, distance).zero_(), seed=(run, 0, 0))


@pytest.mark.parametrize("fault", [lambda _, x: x[(0,) * x.dim()].neg_(), lambda _, x: beyond(x, 1).zero_()])
def test_a_write_to_an_input_is_caught(fault):
    assert "x or its fence changed" in failure_with(fault)


def problems_with(owner, name, stand_in, kind, cases, runs=1):
    """What is reported of a kind's first cases, with `stand_in(real, *arguments)` in place of its operator."""
    run, recipe, _ = small(next(each for each in KINDS if name_of(each) == kind))
    with mock.patch.object(owner, name, partial(stand_in, getattr(owner, name))):
        seeds = islice((seed for seed in range(run, 100) if not is_large(seed, recipe)), runs)
        tallies = [run_case(seed, recipe, index, "cpu") for seed in seeds for index in range(cases)]
    return [problem for tally in tallies for _, problem, _ in tally.failures]


@pytest.mark.parametrize("prepare", PREPARATIONS)
def test_decoding_meets_every_option_at_the_shortest_lengths(prepare):
    met, batches = set(), set()

    def record(_, *, q, k, v, kv_lengths, qk_norm, rope, window, **others):
        assert len(q) == len(k) == len(v) == len(kv_lengths) and "query_starts" not in others
        assert (qk_norm is not None, rope is not None) == ("qk_norm" in prepare, "rope" in prepare)
        promise = next(filter(others.get, PROMISES), None)
        met.update((window is not None, promise, min(length, 2)) for length in kv_lengths.tolist())
        batches.add(len(q))
        raise InterruptedError  # only the draw matters

    with mock.patch.object(fuzz_attention, "_heads", lambda _: (1, 1, 32)):  # so that the pages are quickly drawn
        problems = problems_with(wl, "paged_attention", record, f"decode-{prepare}", 70)  # as in a recipe of a full run
    assert len(problems) == 70 and all("InterruptedError" in problem for problem in problems)
    assert met == set(itertools.product((False, True), (None, *PROMISES), (0, 1, 2)))
    assert min(batches) == 1 and max(batches) > 32


@pytest.mark.parametrize("name", ["k_pages", "v_pages"])
@pytest.mark.parametrize("fault", ["appends nothing", "writes an unused slot"])
def test_wrong_pages_are_caught(name, fault):
    def faulty(real, **call):
        pages, before = call[name], call[name].clone()
        result = real(**call)
        pages.copy_(before if fault == "appends nothing" else pages.nan_to_num(0, math.inf, -math.inf))
        return result

    assert any(f"{name}[" in problem for problem in problems_with(wl, "paged_attention", faulty, "decode-plain", 2))


def without(word, value):
    """A sampler that takes one word of every choice to be `value`."""
    return lambda real, logits, choices, *rest: real(logits, choices.index_fill(1, torch.tensor(word), value), *rest)


def overreading(real, logits, *rest):
    real(logits.as_strided((len(logits), logits.shape[1] + 1), logits.stride()), *rest)


def overwriting(real, logits, choices, seen, out):
    real(logits, choices, seen, out)
    beyond(out, 1).zero_()


SAMPLERS = {
    "always greedy": (without(0, 0), "tokens["),
    "no top-p": (without(1, 0x3F800000), "tokens["),  # 1.0
    "no top-k": (without(2, 0), "tokens["),
    "no position": (without(3, 0), "tokens["),
    "half a seed": (without(5, 0), "tokens["),
    "no penalty": (without(6, 0), "tokens["),
    "reads past a row": (overreading, "tokens["),
    "writes nothing": (lambda *_: None, "tokens["),
    "writes past its result": (overwriting, "out or its fence changed"),
}


@pytest.mark.parametrize(("sampler", "expected"), SAMPLERS.values(), ids=SAMPLERS)
def test_a_wrong_sampler_is_caught(sampler, expected):
    with mock.patch.object(fuzz_sampling, "VOCABULARIES", [(100, 300)]):  # which the reference sorts quickly
        problems = problems_with(sampling, "sample", sampler, "sample", 2, runs=4)  # a run fixes the layouts
    assert any(expected in problem for problem in problems)


def passing(logits, rows):
    """The candidates of each row, and the reference's token. rows: temperature, top-p, top-k, position and seed."""
    packed = bytearray().join(CHOICE.pack(*row, 0, 0) for row in rows)
    logits, choices = logits.expand(len(rows), -1), torch.frombuffer(packed, dtype=torch.int32).view(-1, WORDS)
    return candidates(logits, unpack(choices), logits.dtype)[0], choose(
        logits, choices, torch.zeros(1, 1, dtype=torch.uint8)
    )[:, 0]


def test_away_from_a_tie_only_the_references_token_passes():
    torch.manual_seed(0)
    rows = [(n % 4 / 2, (1, 0.9, 0.5)[n % 3], (0, 0, 2, 50, 999)[n % 5], n, n) for n in range(300)]
    allowed, tokens = passing((3 * torch.randn(300, 1000)).to(BF), rows)
    assert torch.equal(allowed, torch.nn.functional.one_hot(tokens, 1000).bool())


def test_both_tokens_pass_where_their_scores_nearly_tie():
    logits = torch.tensor([1, 0], dtype=HALF)
    seed = int(passing(logits, [(1, 1, 0, 0, seed) for seed in range(20)])[1].argmax())  # whose noise favours token 1
    cold, hot = 0.01, 1.0
    for _ in range(30):
        middle = (cold + hot) / 2
        cold, hot = (cold, middle) if passing(logits, [(middle, 1, 0, 0, seed)])[1] else (middle, hot)
    allowed, _ = passing(logits, [(temperature, 1, 0, 0, seed) for temperature in (cold * 0.999, cold, hot * 1.001)])
    assert allowed.tolist() == [[True, False], [True, True], [False, True]]


def test_a_token_at_the_edge_of_top_p_may_stay_or_go():
    logits, edge = torch.tensor([1, 0], dtype=HALF), math.e / (math.e + 1)
    seed = int(passing(logits, [(1, 1, 0, 0, seed) for seed in range(20)])[1].argmax())
    allowed, _ = passing(logits, [(1, top_p, 0, 0, seed) for top_p in (edge * 0.999, edge, edge * 1.001)])
    assert allowed.tolist() == [[True, False], [True, True], [False, True]]


def test_a_fallback_is_a_failure():
    with pytest.warns(wl.FallbackWarning):
        assert "linear fell back" in failure_with(lambda *_: counters.fall_back("linear", "the fuzzer's test says so"))


def test_an_exception_is_a_failure():
    assert "ZeroDivisionError" in failure_with(lambda *_: 1 / 0)


def test_a_seed_decides_its_case():
    def spoil(result, _):
        result.fill_(3)

    assert failure_with(spoil) == failure_with(spoil)


@pytest.mark.parametrize("dtype", [HALF, BF])
def test_a_products_range_is_one_rounding_wide(dtype):
    torch.manual_seed(0)
    x, weight = torch.rand(50, 64).to(dtype), torch.rand(40, 64).to(dtype)
    right, ball = (x.float() @ weight.float().T).to(dtype), product(x, weight, dtype, 64)
    assert not judge(right, ball)[0].any()
    assert judge((right.view(torch.int16) + 1).view(dtype), ball)[0].float().mean() > 0.95


@pytest.mark.parametrize("dtype", [HALF, BF])
@pytest.mark.parametrize("spread", [0.1, 2, 30])
def test_attentions_range_allows_rounded_weights(dtype, spread):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 100, 32)
    q, k, v = (q * spread).to(dtype), k.to(dtype), (v * 2.0 ** torch.randint(-20, 12, (100, 1))).to(dtype)
    seen = visible("cpu", 100, 100, causal=True)[0]
    ball, _ = attend(dtype, Ball.of(q), k, v, seen, None, None, None)
    assert not judge(softmax_attention(dtype, q, k, v, seen)[0].to(dtype), ball)[0].any()
    assert judge(softmax_attention(dtype, q, k, v, seen.tril(-1))[0].to(dtype), ball)[0].any()


@pytest.mark.parametrize(("depth", "outlier"), [(128, 1), (128, 300), (128, 5000), (2048, 1), (2048, 3000)])
def test_fp8s_range_allows_truncated_sums(depth, outlier):
    """As Hopper adds: 32 products and the sum so far, each cut to 13 bits below the largest."""
    torch.manual_seed(0)
    x, weight = torch.randn(40, depth), (torch.randn(40, depth) * 100).clamp(-448, 448).to(torch.float8_e4m3fn).double()
    x[:, 0] *= outlier
    x = (x * 448 / x.abs().amax(1, keepdim=True)).to(torch.float8_e4m3fn).double()
    total = torch.zeros(40, 40, 1, dtype=torch.float64)
    for terms in (x[:, None] * weight).split(32, -1):
        terms = torch.cat((total, terms), -1)
        unit = 2 ** (terms.abs().amax(-1, keepdim=True).clamp(min=1e-30).log2().floor() - 13)
        total = (terms / unit).trunc().sum(-1, keepdim=True) * unit
    ball = product(x, weight, BF, depth, scheme="fp8", fast=True)
    assert ((total[..., 0] - ball.value).abs() <= ball.radius).all()


def test_what_is_not_finite_must_stay_so():
    ball = Ball.of(torch.tensor([math.nan, math.inf, 1e5, 1e5, 1.0]))
    got = torch.tensor([0, 65504, math.inf, 65504, math.nan], dtype=HALF)
    assert judge(got, ball)[0].tolist() == [True, True, False, True, True]


def test_chosen_kinds_keep_their_recipes_numbers():
    assert recipes_of(None, 3) == [0, 1, 2]
    assert recipes_of(["norm", "rope"], 3) == [1, 5, len(KINDS) + 1]


def test_the_script_spreads_calls_over_processes():
    script, path = Path(__file__).parents[2] / "scripts/fuzz", f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    run = next(run for run in range(100) if not any(is_large(run, recipe) for recipe in range(2)))
    arguments = f"--device cpu --seed {run} --recipes 2 --calls 32 --processes 2".split()
    done = subprocess.run([script, *arguments], env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "linear 16, norm 16\n32 calls in 4 cases" in done.stdout and "; 0 failures" in done.stdout
