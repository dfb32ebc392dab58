"""Pages belong to the weights that made them, however and whenever a caller may write those."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from engine_helpers import PATIENCE, Gate, LateQueue, engine_for, prompts_of, stock_tokens, tiny, watch_requests

from warploom.engine import guard

PROMPT, OTHER, LONG = prompts_of(40, 40, 200)


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """Only a large model's checksum is put off."""
    if request.param == "large":
        monkeypatch.setattr(guard, "_QUICK_BYTES", 0)
    return request.param


def flip(model):
    """A few rows, with no trace in PyTorch. Twice restores them."""
    model.model.layers[0].self_attn.v_proj.weight.data[:40].neg_()


def reuse(engine, prompt, new=2):
    states = watch_requests(engine)
    engine.generate([prompt], new)
    return states[0].finished.reused_tokens


def note_events(engine):
    """A checksum, or a step whose tokens are handed out."""
    events, core, watch = [], engine._client.core, engine._client.watch
    step, checksum = core.step, watch.checksum
    core.step = lambda inbox: (outputs := step(inbox), events.extend(["step"] * bool(outputs.tokens)))[0]
    watch.checksum = lambda: (events.append("checksum"), checksum())[1]
    return events


@pytest.mark.parametrize("inference", [False, True])
def test_one_changed_bit_in_any_weight_leaves_no_prefix(device, size, inference):
    with torch.inference_mode(inference):
        model = tiny(num_hidden_layers=1).to(device, torch.bfloat16)
    with engine_for(model) as engine, torch.autocast(device, torch.float16):
        assert reuse(engine, PROMPT) == 0
        for weight in model.parameters():
            assert reuse(engine, PROMPT) == 32
            with torch.inference_mode(inference):
                weight.data.view(-1).view(torch.int16)[-3] ^= 1
            assert reuse(engine, PROMPT) == 0


@pytest.mark.parametrize("new", [1, 3])
def test_weights_that_are_written_for_one_request_and_then_restored(device, size, new):
    model = tiny().to(device, torch.bfloat16)
    with engine_for(model) as engine:
        reuse(engine, OTHER)
        flip(model)
        reuse(engine, PROMPT, new)
        flip(model)
        assert (reuse(engine, PROMPT), reuse(engine, PROMPT)) == (0, 32)


@pytest.mark.parametrize("restored", [False, True])
def test_a_write_just_after_a_cancel(size, restored):
    """The cancelled request's steps are still to run, and read the new weights."""
    model = tiny()
    with engine_for(model) as engine:
        reuse(engine, OTHER)
        engine._client.core.runner.queue = LateQueue()
        gate, request = Gate(engine), engine.submit(LONG, 2)
        gate.hold_after(2)
        request.cancel()
        flip(model)
        gate.open()
        if restored:
            request.result()
            with engine.paused():
                flip(model)
        states = watch_requests(engine)
        assert engine.submit(LONG, 6).result().token_ids == stock_tokens(model, LONG, 6)
        assert states[0].finished.reused_tokens == (64 if restored and size == "small" else 0)


def test_a_cancelled_request_gets_no_token_from_weights_that_were_written_after_it():
    with engine_for(model := tiny()) as engine:
        wanted, queue = stock_tokens(model, PROMPT, 3), LateQueue()
        engine._client.core.runner.queue, wait, waits = queue, queue.wait, []

        def overtaken(slot):
            waits.append(slot)
            if len(waits) == 3:
                request.cancel()
                model.lm_head.weight.data.neg_()
            wait(slot)

        queue.wait = overtaken
        with engine.paused():
            request = engine.submit(PROMPT, 3)
        assert (request.result().token_ids, request.result().finish_reason) == (wanted[:2], "cancelled")


def test_a_checksum_that_ends_in_a_gap_counts_for_nothing(monkeypatch):
    monkeypatch.setattr(guard, "_QUICK_BYTES", 0)
    with engine_for(model := tiny()) as engine:
        checksum = engine._client.watch.checksum

        def overtaken():
            engine._client.watch.checksum = checksum
            request.cancel()
            flip(model)
            return checksum()

        engine._client.watch.checksum = overtaken
        with engine.paused():
            request = engine.submit(PROMPT, 9)
        assert request.result().finish_reason == "cancelled" and reuse(engine, PROMPT) == 0


def test_the_checksum_is_behind_the_first_token_unless_that_needs_a_cached_page(monkeypatch):
    monkeypatch.setattr(guard, "_QUICK_BYTES", 0)
    with engine_for(tiny()) as engine:
        events, states = note_events(engine), watch_requests(engine)
        engine.generate([LONG[:40]], 1)
        assert events == ["step"]
        engine.generate([PROMPT, PROMPT], 2)
        assert events[1:] == ["step", "checksum", "step", "step"] and states[-1].finished.reused_tokens == 32
        assert reuse(engine, PROMPT, 1) == 32 and events[5:] == ["checksum", "step"]


def test_no_checksum_without_a_prefix_cache_or_of_the_engines_own_weights():
    with engine_for(model := tiny(), prefix_cache=False) as engine:
        events = note_events(engine)
        assert reuse(engine, PROMPT) == reuse(engine, PROMPT) == 0 and set(events) == {"step"}
    with engine_for(model, quantize="w8a16") as engine:
        assert (reuse(engine, PROMPT, 1), reuse(engine, PROMPT, 1), engine._client.core.guard) == (0, 32, None)


@pytest.mark.parametrize("prefix_cache", [False, True])
@pytest.mark.parametrize("write", [False, True])
def test_requests_go_on_after_a_pause_as_the_new_weights_would(size, prefix_cache, write):
    model = tiny(max_position_embeddings=4096)
    with engine_for(model, pages=256, prefix_cache=prefix_cache) as engine:
        states, stream = watch_requests(engine), engine.submit(PROMPT, 4000, repetition_penalty=1.5).stream()
        while len(states[0].tokens) < 4:
            next(stream)
        with engine.paused(), engine.paused():
            before, later = states[0].tokens.copy(), engine.submit(OTHER, 3)
            if write:
                flip(model)
            with pytest.raises(TimeoutError):
                later.result(0.2)
            assert states[0].tokens == before
        while len(states[0].tokens) < len(before) + 6:
            next(stream)
        stream.close()
        assert later.result().token_ids == stock_tokens(model, OTHER, 3)
        assert states[0].tokens[len(before) :][:6] == stock_tokens(model, PROMPT + before, 6, repetition_penalty=1.5)
        assert states[0].ended.wait(PATIENCE)
        assert bool(states[0].finished.reused_tokens) == (prefix_cache and not write)


def test_nothing_waits_for_ever_inside_a_pause():
    engine = engine_for(tiny())
    with engine.paused():
        request, other = engine.submit(PROMPT, 5), engine.submit(OTHER, 5)
        for wait in request.result, request.stream().__next__, lambda: engine.generate([PROMPT]):
            with pytest.raises(RuntimeError, match=r"inside engine.paused\(\)"):
                wait()
        assert request.result().finish_reason == "cancelled"
        engine.close()
        assert other.result().finish_reason == "cancelled"
    with pytest.raises(RuntimeError, match="closed"), engine.paused():
        pass


def test_pauses_may_overlap_end_on_another_thread_or_end_in_an_error():
    with engine_for(model := tiny()) as engine, ThreadPoolExecutor(1) as pool:
        first, second = engine.paused(), engine.paused()
        first.__enter__(), second.__enter__()
        request = engine.submit(PROMPT, 3)
        pool.submit(first.__exit__, None, None, None).result()
        with pytest.raises(TimeoutError):
            request.result(0.3)
        assert not second.__exit__(ValueError, ValueError(), None)
        assert request.result().token_ids == stock_tokens(model, PROMPT, 3)


def test_replacing_a_weight_in_a_pause_fails_the_requests():
    with engine_for(model := tiny()) as engine:
        with engine.paused():
            request = engine.submit(PROMPT, 5)
            model.double()
        with pytest.raises(RuntimeError, match="moved or replaced"):
            request.result(PATIENCE)


@pytest.mark.gpu
def test_a_slow_write_on_the_callers_stream_comes_before_the_checksum(size):
    model = tiny().to("cuda", torch.bfloat16)
    with engine_for(model) as engine, torch.cuda.stream(torch.cuda.Stream()):
        flip(model)
        reuse(engine, PROMPT)
        torch.cuda._sleep(200_000_000)
        flip(model)
        assert reuse(engine, PROMPT) == 0
        with engine.paused():
            states, request = watch_requests(engine), engine.submit(PROMPT, 2)
            torch.cuda._sleep(200_000_000)
            flip(model)
        assert request.result() and not states[0].finished.reused_tokens
