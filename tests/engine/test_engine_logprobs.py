"""Logprobs, `n`, min-p, penalties, biases and masks, through the whole engine."""

import math
from array import array
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from engine_families import model_of
from engine_helpers import (
    OVERFLOW,
    VOCABULARY,
    Gate,
    LateQueue,
    cast,
    engine_for,
    ids,
    only_replays,
    overflowing,
    pages_held,
    prompts_of,
    stock_tokens,
    tiny,
    watch_requests,
)

from warploom.engine import runner as runners, scorer
from warploom.engine.logprobs import of_prompt
from warploom.engine.messages import Add, Signal

PROMPTS, NEW = prompts_of(20, 2, 70, 17, 1, 33), 24


def make_late(engine):
    runner = engine._client.core.runner
    runner.queue = runner.seen.queue = LateQueue()
    runner.graphs = runner.programs()  # of fixed sizes, as captured ones are
    return runner.queue


@torch.no_grad()
def stock_logits(model, tokens):
    return model(torch.tensor([tokens], device=model.device)).logits[0].float().cpu()


def assert_stock(found, tokens, logits, top):
    assert [each.token_id for each in found] == tokens
    for each, wanted in zip(found, logits.log_softmax(-1), strict=True):
        values = torch.tensor([each.logprob, *each.top.values()])
        torch.testing.assert_close(values, wanted[[each.token_id, *each.top]], atol=1e-4, rtol=0)
        torch.testing.assert_close(values[1:], wanted.topk(top).values, atol=1e-4, rtol=0)


@pytest.mark.parametrize("pages, late", [(64, False), (7, True)])
def test_logprobs_are_the_models_own_through_chunks_slabs_preemption_and_sharing(pages, late, monkeypatch):
    monkeypatch.setattr(scorer, "SLAB_TOKENS", 7)
    model, heated = tiny(), {"temperature": 1.7, "top_p": 0.3, "repetition_penalty": 1.4, "logit_bias": {3: 4.0}}
    calls = [(prompt, n % 3 * 10, heated if n % 2 else {}) for n, prompt in enumerate(PROMPTS + PROMPTS[::-1])]
    with engine_for(model, pages, max_step_tokens=24) as engine:
        queue, states = late and make_late(engine), watch_requests(engine)
        engine.generate(PROMPTS, 1)  # whose pages hold no logits
        with engine.paused():
            requests = [
                engine.submit(prompt, NEW, logprobs=top, prompt_logprobs=20 - top, seed=1, **options)
                for prompt, top, options in calls
            ]
        results = [request.result() for request in requests]
        assert not pages_held(engine) and (not late or queue.most_marks)
    assert any(state.finished.preemptions for state in states) == (pages == 7)
    for (prompt, top, options), result in zip(calls, results, strict=True):
        logits, (nothing, *scored) = stock_logits(model, prompt + result.token_ids[:-1]), result.prompt_logprobs
        assert nothing is None
        assert_stock(scored, prompt[1:], logits[: len(prompt) - 1], 20 - top)
        assert_stock(result.logprobs, result.token_ids, logits[len(prompt) - 1 :], top)
        assert options or not top or all(each.logprob == max(each.top.values()) for each in result.logprobs)


@pytest.mark.parametrize("name", ["gemma2", "qwen3_next"])
def test_a_cached_prompt_is_scored_with_a_soft_cap_windows_or_a_recurrent_state(name):
    model, (prompt,) = model_of(name), prompts_of(70)
    with engine_for(model, max_step_tokens=32) as engine:
        engine.generate([prompt], 1)
        (result,) = engine.generate([prompt], 1, prompt_logprobs=1)
    assert_stock(result.prompt_logprobs[1:], prompt[1:], stock_logits(model, prompt)[:-1], 1)


def test_a_prompt_that_is_stopped_halfway_is_scored_again_from_its_start():
    model = tiny()
    with engine_for(model, max_step_tokens=24) as engine, torch.inference_mode():
        core, (state,) = engine._client.core, engine._inputs.requests({"prompt": PROMPTS[2]}, 1, prompt_logprobs=2)
        core.step([state.add]), core.step([])
        core.scheduler.requeue(*core.scheduler.running)
        while core.busy:
            state.scores += [scores for _, scores in core.step([]).scores]
    _, *found = of_prompt(state.add, state.scores)
    assert_stock(found, PROMPTS[2][1:], stock_logits(model, PROMPTS[2])[:-1], 2)


def test_a_streams_pieces_join_to_the_result():
    with engine_for(tiny()) as engine:
        gate = Gate(engine)
        request = engine.submit(PROMPTS[0], 9, logprobs=2, prompt_logprobs=0)
        gate.hold_after(4)
        first = next(stream := request.stream())
        gate.open()
        rest, whole = list(stream), request.result()
        (plain,) = engine.generate(PROMPTS[:1], 9)
    assert [each for piece in (first, *rest) for each in piece.logprobs] == whole.logprobs
    assert first.prompt_logprobs == whole.prompt_logprobs and len(first.prompt_logprobs) == len(PROMPTS[0])
    assert rest and all(piece.prompt_logprobs is None for piece in rest)
    assert (plain.token_ids, plain.logprobs, plain.prompt_logprobs) == (whole.token_ids, None, None)


def test_a_prompt_with_no_softmax_fails_alone():
    with engine_for(overflowing()) as engine:
        bad, good = (engine.submit([5, token, 7], 2, logprobs=1, prompt_logprobs=1) for token in (OVERFLOW, 6))
        with pytest.raises(RuntimeError, match="not finite"):
            bad.result()
        assert all(math.isfinite(each.logprob) for each in good.result().prompt_logprobs[1:])


def assert_penalised(logits, prompt, tokens, options):
    """Each token is the best of its logits, by OpenAI's formula after Transformers' penalty."""
    for at, (scores, token) in enumerate(zip(logits, tokens, strict=True)):
        factor, seen = options.get("repetition_penalty", 1), list(set(prompt + tokens[:at]))
        scores[seen] = torch.where(scores[seen] < 0, scores[seen] * factor, scores[seen] / factor)
        for other, count in Counter(tokens[:at]).items():
            scores[other] -= options.get("presence_penalty", 0) + count * options.get("frequency_penalty", 0)
        for other, bias in options.get("logit_bias", {}).items():
            scores[other] += bias
        scores[options.get("suppress_tokens", [])] = -math.inf
        assert scores.argmax() == token


def test_penalties_and_biases_follow_their_formula_through_preemption():
    model, favoured = tiny(), {7: 9.0, 8: 8.5, 511: 8.0}
    kinds = [
        {"logit_bias": favoured, "frequency_penalty": 0.9},
        {},
        {"logit_bias": favoured, "presence_penalty": 2.0, "frequency_penalty": 0.3, "repetition_penalty": 1.3},
        {"presence_penalty": -1.5},
        {"repetition_penalty": 1.5},
        {"suppress_tokens": list(range(1, VOCABULARY, 2)), "logit_bias": {7: 100, 8: -math.inf}},
    ]
    calls = list(zip(PROMPTS * 2, kinds + kinds[::-1], strict=True))
    with engine_for(model, 7, max_step_tokens=24) as engine:
        make_late(engine)
        states = watch_requests(engine)
        with engine.paused():
            requests = [engine.submit(prompt, NEW, **options) for prompt, options in calls]
        found = ids(request.result() for request in requests)
    assert any(state.finished.preemptions for state in states)
    for (prompt, options), tokens in zip(calls, found, strict=True):
        assert_penalised(stock_logits(model, prompt + tokens[:-1])[len(prompt) - 1 :], prompt, tokens, options)


def test_a_mask_is_filled_from_every_earlier_token_while_its_steps_layers_are_queued():
    with engine_for(tiny()) as engine, torch.inference_mode():
        core, queue, tokens, queued = engine._client.core, make_late(engine), defaultdict(list), []
        core.step([Signal.PAUSE, *(Add((0, n), array("i", prompt), 9) for n, prompt in enumerate(PROMPTS[:2]))])
        sequence = core.sequences[0, 1]

        def only_the_next_id(mask):
            queued.append(bool(queue.work))
            allowed = np.arange(VOCABULARY) == (sequence.tokens[-1] + 1) % VOCABULARY
            mask[:] = np.packbits(allowed, bitorder="little").view(np.int32)

        sequence.fill_mask = only_the_next_id
        core.matchers.ends_with, core.matchers.compute_masks = lambda *_: False, lambda _: {}  # it has no grammar
        while core.busy:
            outputs = core.step([])
            for id, token in zip(outputs.ids, outputs.tokens, strict=True):
                tokens[id].append(token)
    assert tokens[0, 1] == [(PROMPTS[1][-1] + n) % VOCABULARY for n in range(1, 10)] and queued == [True] * 9
    assert tokens[0, 0] == stock_tokens(tiny(), PROMPTS[0], 9)


def test_samples_share_the_prompts_pages_and_differ_under_one_seed():
    with engine_for(tiny()) as engine:
        states, options = watch_requests(engine), {"max_new_tokens": 8, "temperature": 1.0}
        found = ids(engine.generate([PROMPTS[2], PROMPTS[5]], n=3, seed=5, **options))
        assert [state.finished.reused_tokens for state in states] == [0, 64, 64, 0, 32, 32]
        assert ids(engine.generate(PROMPTS[5:], n=3, seed=5, **options)) == found[3:]
        assert ids(engine.generate(PROMPTS[2:3], seed=5, **options)) == found[:1]
        found += ids(engine.generate(PROMPTS[2:3], n=2, seed=6, **options) + engine.generate([[1]], n=2, **options))
    assert len(set(map(tuple, found))) == 10


def test_min_p_and_suppress_tokens_come_from_the_generation_config():
    model = tiny()
    wanted = stock_tokens(model, PROMPTS[0], 6, suppress_tokens=(greedy := stock_tokens(model, PROMPTS[0], 6))[:2])
    vars(model.generation_config).update(do_sample=True, min_p=1.0, suppress_tokens=greedy[:2])
    with engine_for(model) as engine:
        assert ids(engine.generate(PROMPTS[:1], 6)) == [wanted]
        assert ids(engine.generate(PROMPTS[:1], 6, suppress_tokens=None)) == [greedy]
        assert ids(engine.generate(PROMPTS[:1], 6, min_p=None, seed=0)) != [wanted]


def test_a_request_with_none_of_the_options_runs_no_other_program():
    with engine_for(tiny()) as engine:
        runner, kinds = engine._client.core.runner, set()
        runner._run = lambda kind, *others, run=runner._run: (kinds.add(kind), run(kind, *others))
        off = {"presence_penalty": 0, "frequency_penalty": None, "logit_bias": {3: 0}, "suppress_tokens": []}
        engine.generate(PROMPTS, 3, 0.0, min_p=0.5, repetition_penalty=1.2, n=2, **off)
    assert kinds == {runners.MIXED, runners.SAMPLE, runners.DECODE}


REFUSED = [
    ({"n": 0}, ValueError, "n is 0"),
    ({"logprobs": True}, TypeError, "logprobs must be a whole number"),
    ({"prompt_logprobs": 21}, ValueError, "prompt_logprobs is 21, but must be from 0 to 20"),
    ({"min_p": 1.5}, ValueError, "min_p is 1.5"),
    ({"presence_penalty": math.nan}, ValueError, "presence_penalty is nan"),
    ({"frequency_penalty": "1"}, TypeError, "frequency_penalty must be a number"),
    ({"logit_bias": [1]}, TypeError, "logit_bias must map"),
    ({"logit_bias": {"1": 1}}, TypeError, "a token id in logit_bias"),
    ({"logit_bias": {VOCABULARY: 1}}, ValueError, "a token id in logit_bias is 512"),
    ({"logit_bias": {1: math.inf}}, ValueError, r"logit_bias\[1\] is inf"),
    ({"suppress_tokens": [-1]}, ValueError, r"suppress_tokens\[0\] is -1"),
    ({"suppress_tokens": range(1, VOCABULARY), "logit_bias": {0: -math.inf}}, ValueError, "forbid every token"),
]


def test_bad_options_are_named_and_huge_ones_work():
    with engine_for(tiny()) as engine:
        for options, error, message in REFUSED:
            with pytest.raises(error, match=message):
                engine.generate([[1]], 1, **options)
        with pytest.raises(TypeError, match="submit starts one request"):
            engine.submit([1], n=2)
        huge = {"logit_bias": {9: 10**400}, "frequency_penalty": -(10**400), "min_p": 5e-324}
        assert ids(engine.generate([[1]], 3, 1e-3, **huge)) == [[9] * 3]


@pytest.mark.gpu
def test_on_a_gpu_they_only_replay_graphs_and_keep_the_accuracy_rule():
    narrow = cast(tiny(), "cuda", torch.bfloat16)
    exact, prompts = cast(narrow, "cuda", torch.float32), [*PROMPTS, *prompts_of(200)]
    with engine_for(narrow, 24, max_step_tokens=200) as engine, only_replays(engine):
        results = engine.generate(prompts, NEW, logprobs=5, prompt_logprobs=1)
        fresh = ids(engine.generate(prompts, NEW, 1.0, min_p=0.1, presence_penalty=1e4, suppress_tokens=range(256)))
    assert all(len(set(tokens)) == NEW and min(tokens) >= 256 for tokens in fresh)
    found, wanted, stock = [], [], []
    for prompt, result in zip(prompts, results, strict=True):
        assert all(each.logprob == max(each.top.values()) for each in result.logprobs)
        found += [each.logprob for each in result.prompt_logprobs[1:] + result.logprobs]
        whole = prompt + result.token_ids
        for model, logprobs in (exact, wanted), (narrow, stock):
            logprobs += stock_logits(model, whole).log_softmax(-1)[range(len(whole) - 1), whole[1:]].tolist()
    found, wanted, stock = map(torch.tensor, (found, wanted, stock))
    assert (found - wanted).abs().max() <= 2 * (stock - wanted).abs().max()
