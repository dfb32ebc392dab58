"""Submitting, streaming, stopping, cancelling and closing."""

import math
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from engine_helpers import (
    PATIENCE,
    Gate,
    engine_for,
    ids,
    pages_held,
    prompts_of,
    real_tokenizer,
    stock_tokens,
    tiny,
    watch_requests,
)

PROMPTS = prompts_of(20, 3, 40, 17, 1, 33)


@pytest.fixture(scope="module")
def model():
    return tiny()


@pytest.fixture(scope="module")
def wanted(model):
    return [stock_tokens(model, prompt, 12) for prompt in PROMPTS]


@pytest.fixture
def engine(model, wanted):
    """Whatever a test does, the engine must then hold no page, and still be right."""
    with engine_for(model, pages=16, tokenizer=real_tokenizer()) as made:
        yield made
        assert ids(made.generate(PROMPTS[:2], 12)) == wanted[:2]
        assert not pages_held(made)


def test_any_thread_may_submit_and_stream(engine, wanted):
    def ask(prompt):
        request = engine.submit(prompt, 12)
        pieces, whole = list(request.stream()), request.result(math.inf)
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
        assert "".join(piece.text for piece in pieces) == whole.text
        return [token for piece in pieces for token in piece.token_ids]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, PROMPTS * 2)) == wanted * 2


def test_prompts_may_be_tensors_arrays_or_any_iterable(engine, wanted):
    given = torch.tensor(PROMPTS[0]), torch.tensor(PROMPTS[1]).numpy(), tuple(PROMPTS[2])
    assert ids(engine.generate(iter(given), 12)) == wanted[:3]
    assert engine.generate([]) == []


def test_tokens_stream_before_the_end_and_leaving_the_loop_cancels(engine, wanted):
    gate, request = Gate(engine), engine.submit(PROMPTS[0], 200)
    gate.hold_after(4)
    for piece in request.stream():
        assert (piece.token_ids, piece.finish_reason) == (wanted[0][:2], None)  # two steps are in flight
        break
    gate.open()
    assert (request.result().token_ids, request.result().finish_reason) == (wanted[0][:3], "cancelled")


def test_cancelling_running_and_waiting_requests_disturbs_no_other(engine, wanted):
    gate, requests = Gate(engine), [engine.submit(prompt, 12) for prompt in PROMPTS]
    gate.hold_after(5)
    with pytest.raises(TimeoutError):
        requests[1].result(timeout=0)
    for index in 0, 5, 0:
        requests[index].cancel()
    gate.open()
    results = [request.result() for request in requests]
    assert ids(results) == [wanted[0][:4], *wanted[1:5], []]
    assert [result.finish_reason for result in results] == ["cancelled", *["length"] * 4, "cancelled"]


def test_an_interrupt_cancels_all_of_a_call(engine):
    gate, states = Gate(engine), watch_requests(engine)

    def interrupt():
        gate.hold_after(3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background states ignore it
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt)
        engine.generate(PROMPTS, 100)
    signal.signal(signal.SIGINT, before)
    gate.open()
    assert all(state.ended.wait(PATIENCE) and state.finished.reason == "cancelled" for state in states)


@pytest.mark.parametrize("kind", [torch.OutOfMemoryError, BaseException])  # Rust's panics are the latter
def test_a_failed_step_is_reported_to_those_who_wait(engine, kind, monkeypatch):
    activations = []

    def fail(hidden, out):
        activations.append(weakref.ref(hidden))
        raise kind("no room")

    with monkeypatch.context() as patch:
        patch.setattr(engine._client.core.runner.decoder, "head", fail)
        with pytest.raises(RuntimeError, match=r"the engine failed.*no room") as kept:
            engine.generate(PROMPTS, 5)
        assert type(kept.value.__cause__) is kind and activations[0]() is None
        with pytest.raises(RuntimeError, match="no room"):
            list(engine.submit(PROMPTS[0], 5).stream())


def test_eos_ends_a_request_and_is_included(wanted):
    model = tiny()
    model.generation_config.update(eos_token_id=[wanted[0][4], wanted[1][0]])
    with engine_for(model) as engine:
        results = engine.generate(PROMPTS[:2], 12)
        assert ids(results) == [wanted[0][:5], wanted[1][:1]] and results[0].finish_reason == "stop"
        assert ids(engine.generate(PROMPTS[:2], 12, ignore_eos=True)) == wanted[:2]
        assert ids(engine.generate(PROMPTS[:1], 12, ignore_eos=True, stop_token_ids=[wanted[0][6]])) == [wanted[0][:7]]


def test_a_stop_string_across_tokens_is_never_streamed(engine, wanted):
    texts = [real_tokenizer().decode(wanted[2][:count], skip_special_tokens=True) for count in range(13)]
    count = next(n for n in range(4, 12) if texts[n + 1][len(texts[n]) - 1 :].isascii())
    stop = texts[count + 1][len(texts[count]) - 1 :][:2]
    request = engine.submit(PROMPTS[2], 12, stop=["never said", stop])
    streamed, result = "".join(piece.text for piece in request.stream()), request.result()
    assert streamed == result.text == texts[count][:-1]
    assert (result.token_ids, result.finish_reason) == (wanted[2][: count + 1], "stop")


def test_a_stop_string_may_name_a_special_token():
    model, special = tiny(), real_tokenizer().convert_tokens_to_ids("<|im_start|>")
    model.lm_head.bias = torch.nn.Parameter(torch.eye(len(model.lm_head.weight))[special] * 100)
    with engine_for(model, tokenizer=real_tokenizer()) as engine:
        result = engine.submit([5], 3, stop="<|im_start|>").result()
    assert (result.token_ids, result.text, result.finish_reason) == ([special], "", "stop")


def test_closing_cancels_and_frees(model):
    engine, ended = engine_for(model), []
    engine._client.monitor.ended = lambda state, *_: ended.append(state)
    cache, states = weakref.ref(engine._client.core.runner.decoder), watch_requests(engine)
    requests = [engine.submit(PROMPTS[0], 200) for _ in range(20)]
    engine.close()
    engine.close()
    assert all(request.result().finish_reason == "cancelled" for request in requests) and cache() is None
    assert ended == states
    with pytest.raises(RuntimeError, match="closed"):
        engine.submit(PROMPTS[0], 5)


def test_a_dropped_engine_finishes_its_requests_and_then_goes(model, wanted):
    engine = engine_for(model)
    cache, thread = weakref.ref(engine._client.core.runner.decoder), engine._client.thread
    request = engine.submit(PROMPTS[0], 12)
    del engine
    assert request.result().token_ids == wanted[0]
    thread.join(PATIENCE)
    assert cache() is None


def test_finished_requests_leave_nothing_behind(model):
    with engine_for(model, max_batch=32) as engine:
        states = watch_requests(engine)
        engine.generate(prompts_of(*[2] * 96), 2)
        finished = [weakref.ref(state) for state in states]
        states.clear()
        engine.generate(PROMPTS[:1], 1)
        assert len(finished) == 96 and not any(state() for state in finished)


def test_python_exits_cleanly_with_requests_running():
    code = "from engine_helpers import *; engine = engine_for(tiny()); next(keep := engine.submit([1], 250).stream())"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, capture_output=True, timeout=PATIENCE
    )
    assert done.returncode == 0 and b"Traceback" not in done.stderr
