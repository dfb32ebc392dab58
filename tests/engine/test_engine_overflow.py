"""A request whose logits are not finite fails alone."""

import pytest
import torch
from engine_helpers import (
    OVERFLOW,
    PATIENCE,
    Gate,
    engine_for,
    ids,
    overflowing,
    pages_held,
    stock_tokens,
    tiny,
    watch_requests,
)
from engine_tokenizers import byte_fallback

SYSTEM = list(range(3, 51))
GOOD, BAD, OTHER = [*SYSTEM, 100], [*SYSTEM, OVERFLOW], [7, 8, 9]


def answers(model, *prompts):
    with engine_for(model, prefix_cache=False) as engine:
        return [engine.submit(prompt, 4).result().token_ids for prompt in prompts]


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_p": 0.9, "repetition_penalty": 1.2}])
def test_none_of_its_pages_is_used_again(device, options):
    model = overflowing(device)
    with engine_for(model) as engine:
        states = watch_requests(engine)
        with pytest.raises(RuntimeError, match=r"logits of prompts\[1\] are not finite after 49 tokens.*float16"):
            engine.generate([OTHER, BAD], 4, **options)
        assert ids(engine.generate([GOOD], 4)) == answers(model, GOOD)
        assert not states[-1].finished.reused_tokens and not pages_held(engine)


@pytest.mark.parametrize("quantize", [None, "w8a16", "w8a8", "fp8"])
@pytest.mark.parametrize("new", [1, 4])
def test_those_that_share_its_batch_or_its_prefix_are_right(device, quantize, new):
    def run(*first):
        with engine_for(overflowing(device), quantize=quantize) as engine:
            with engine.paused():
                bad = [engine.submit(prompt, new) for prompt in first]
                good = [engine.submit(prompt, new, repetition_penalty=1.3) for prompt in (OTHER, GOOD, GOOD)]
            for request in bad:
                with pytest.raises(RuntimeError, match="not finite"):
                    list(request.stream())
            return [request.result(PATIENCE) for request in good]

    assert run(BAD, BAD) == run()


def test_pages_that_it_only_borrowed_stay_in_the_cache(device):
    with engine_for(overflowing(device)) as engine:
        states, wanted = watch_requests(engine), engine.generate([GOOD], 4)
        with pytest.raises(RuntimeError, match="not finite"):
            engine.generate([BAD], 4)
        assert engine.generate([GOOD], 4) == wanted and states[-1].finished.reused_tokens == len(SYSTEM)


def test_a_failure_after_the_first_token_keeps_the_borrowed_pages_too():
    with engine_for(model := overflowing()) as engine:
        states, _ = watch_requests(engine), engine.generate([GOOD], 1)
        head, calls = engine._client.core.runner.decoder.head, iter([1, torch.nan])
        engine._client.core.runner.decoder.head = lambda hidden, out: head(hidden) * next(calls, 1)
        with pytest.raises(RuntimeError, match="after 50 tokens"):
            engine.generate([GOOD], 4)
        assert ids(engine.generate([GOOD], 4)) == answers(model, GOOD) and states[-1].finished.reused_tokens == len(
            SYSTEM
        )


def test_an_overflow_past_a_stop_string_is_no_fault():
    with engine_for(model := tiny(), tokenizer=byte_fallback()) as engine:
        the = byte_fallback().convert_tokens_to_ids("▁the")
        logits = iter([torch.eye(model.config.vocab_size)[[the]]])
        engine._client.core.runner.decoder.head = lambda _, out: next(logits, torch.full((1, OVERFLOW + 1), torch.nan))
        result = engine.submit([5], 9, stop="the").result()
    assert (result.token_ids, result.finish_reason) == ([the], "stop")


def test_a_second_run_replaces_the_spoilt_pages_that_it_borrowed():
    with engine_for(model := tiny()) as engine:
        states, wanted = watch_requests(engine), ids(engine.generate([GOOD], 4))
        with torch.inference_mode():
            for tensor in engine._client.core.runner.arena.layers[0]:
                tensor.fill_(torch.nan)
        assert ids(engine.generate([GOOD], 4)) == ids(engine.generate([GOOD], 4)) == wanted == answers(model, GOOD)
        assert states[-1].finished.reused_tokens == len(SYSTEM)


def test_one_that_is_cancelled_before_its_first_logits_harms_nobody(device):
    model = overflowing(device)
    with engine_for(model, quantize="w8a16", prefix_cache=False) as engine:
        wanted = engine.generate([GOOD], 4)
    with engine_for(model, quantize="w8a16") as engine:  # whose pages no gap puts in doubt
        gate, states, request = Gate(engine), watch_requests(engine), engine.submit(BAD + [5] * 150, 4)
        gate.hold_after(1)
        request.cancel()
        gate.open()
        assert request.result().finish_reason == "cancelled"
        assert engine.generate([GOOD], 4) == engine.generate([GOOD], 4) == wanted
        assert states[-1].finished.reused_tokens == len(SYSTEM)


def test_a_token_that_the_head_rules_out_is_no_fault():
    model = tiny()
    banned = stock_tokens(model, OTHER, 1)
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(OVERFLOW + 1).index_fill(0, torch.tensor(banned), -torch.inf))
    assert answers(model, OTHER) == [stock_tokens(model, OTHER, 4)]
