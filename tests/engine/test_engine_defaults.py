"""Options that a caller leaves out come from the checkpoint's generation_config."""

import json

import pytest
import torch
from engine_helpers import (
    CONTEXT,
    LateQueue,
    engine_for,
    ids,
    prompts_of,
    real_tokenizer,
    stock_tokens,
    tiny,
    watch_requests,
)

import warploom as wl
from warploom.engine.messages import SamplingParams

PROMPTS = prompts_of(20, 3, 70, 17, 1, 33)
QWEN = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}


def having(**keys):
    model = tiny()
    vars(model.generation_config).update(keys)
    return model


@pytest.mark.parametrize(
    "keys, given, wanted",
    [
        ({}, {}, (0, 1, 0, 0)),
        ({}, {"temperature": 0.5}, (0.5, 1, 0, 0)),
        ({"do_sample": True}, {}, (1, 1, 0, 0)),
        ({"do_sample": True, "top_k": 0, "repetition_penalty": 1.0}, {}, (1, 1, 0, 0)),
        ({"temperature": 0.6, "top_p": 0.9}, {}, (0, 0.9, 0, 0)),
        ({"temperature": 0.6, "top_p": 0.9}, {"temperature": None}, (0, 0.9, 0, 0)),
        ({"temperature": 0.6, "top_p": 0.9}, {"temperature": 2}, (2, 0.9, 0, 0)),
        (QWEN, {}, (0.7, 0.8, 20, 1.1)),
        (QWEN, {"temperature": 0}, (0, 0.8, 20, 1.1)),
        (QWEN, dict.fromkeys(QWEN.keys() - {"do_sample"}), (1, 1, 0, 0)),
    ],
)
def test_only_keys_that_are_set_count(keys, given, wanted):
    with engine_for(having(**keys)) as engine:
        states = watch_requests(engine)
        engine.generate([[1]], 1, **given), engine.submit([1], 1, **given)
    assert [state.add.sampling for state in states] == [SamplingParams(*wanted)] * 2


@pytest.mark.parametrize("pages, late", [(64, False), (7, False), (7, True)])
def test_the_penalty_follows_transformers_through_chunks_preemption_and_sharing(pages, late):
    model, penalties = tiny(), [1.5, None, 0.7, 3.0, 1.5, 1.1] * 2
    with engine_for(model, pages, max_step_tokens=24) as engine:
        if late:
            engine._client.core.runner.queue = engine._client.core.runner.seen.queue = LateQueue()
        states, calls = watch_requests(engine), list(zip(PROMPTS * 2, penalties, strict=True))
        requests = [engine.submit(prompt, 30, repetition_penalty=penalty) for prompt, penalty in calls]
        found = ids(request.result() for request in requests)
    assert found == [stock_tokens(model, prompt, 30, repetition_penalty=penalty) for prompt, penalty in calls[:6]] * 2
    assert any(state.finished.preemptions for state in states) == (pages == 7)


@pytest.mark.gpu
def test_a_strong_penalty_repeats_no_token_on_a_gpu():
    with engine_for(tiny().to("cuda", torch.bfloat16), 9, max_step_tokens=24) as engine:
        for prompt, new in zip(PROMPTS, ids(engine.generate(PROMPTS, 60, repetition_penalty=1e4)), strict=True):
            assert len(set(new) - set(prompt)) == 60


def test_lengths_and_stop_strings():
    with engine_for(having(max_new_tokens=10**6, max_length=20)) as engine:
        prompt = [1] * (CONTEXT - 3)
        assert [len(engine.submit(prompt, *new).result().token_ids) for new in [(), (None,), (2,)]] == [3, 3, 2]
    with engine_for(having(max_length=10)) as engine:
        assert [len(engine.submit([1] * 3, *new).result().token_ids) for new in [(), (9,)]] == [7, 9]
        with pytest.raises(ValueError, match="room for no more: generation_config's max_length is 10"):
            engine.submit([1] * 10)
    text = real_tokenizer().decode(stock_tokens(tiny(), PROMPTS[0], 2)[1:])
    with engine_for(having(max_new_tokens=5, stop_strings=[text]), tokenizer=real_tokenizer()) as engine:
        assert [len(engine.submit(PROMPTS[0], stop=stop).result().token_ids) for stop in (..., None)] == [2, 5]


def test_an_option_that_the_engine_lacks_is_refused_until_it_is_turned_off():
    model = having(begin_suppress_tokens=[5], typical_p=0.1, num_beams=1, bad_words_ids=[], top_h=None, chat_format="x")
    with engine_for(model) as engine:
        with pytest.raises(ValueError, match=r"sets begin_suppress_tokens to \[5\].*pass begin_suppress_tokens=None"):
            engine.generate(PROMPTS, 1)
        assert engine.generate(PROMPTS, 1, begin_suppress_tokens=None)  # typical_p changes no greedy token
        with pytest.raises(ValueError, match="pass typical_p=None"):
            engine.submit([1], 1, 1.0, begin_suppress_tokens=None)
        assert engine.submit([1], 1, 1.0, begin_suppress_tokens=None, typical_p=None).result()


def test_a_bad_value_is_named_and_can_be_overridden():
    with engine_for(having(top_p="0.9")) as engine:
        with pytest.raises(TypeError, match="generation_config's top_p must be a number"):
            engine.submit([1], 1)
        assert engine.submit([1], 1, top_p=None).result()
    for keys in {"do_sample": "false"}, {"eos_token_id": "</s>"}, {"eos_token_id": [1.5]}:
        with pytest.raises(TypeError, match=next(iter(keys))):
            engine_for(having(**keys))


@pytest.mark.parametrize("quantize", [None, "w8a16"])
def test_the_file_as_people_leave_it(tmp_path, quantize):
    tiny(eos_token_id=3).save_pretrained(tmp_path)
    path = tmp_path / "generation_config.json"

    def defaults():
        with wl.Engine(tmp_path, quantize=quantize, max_batch=1, max_step_tokens=16) as engine:
            return engine._inputs.eos, engine._inputs.defaults.keys.get("top_k")

    for damaged in '{"eos_token_id": [7],}', "", "null", "[7]":
        path.write_text(damaged)
        with pytest.raises(ValueError, match=r"the generation_config\.json of .* JSON"):
            defaults()
    for encoding in "utf-8-sig", "utf-16":
        path.write_text(json.dumps({"eos_token_id": [7, 8], "top_k": 4}, indent=1), encoding, newline="\r\n")
        assert defaults() == ({7, 8}, 4)
    path.write_text("{}")
    assert defaults() == ({3}, None)
    path.unlink()
    assert defaults() == ({3}, None)


def test_the_tokenizers_end_token_ends_a_request_too():
    model, end = having(eos_token_id=7), real_tokenizer().eos_token_id
    model.lm_head.bias = torch.nn.Parameter(torch.eye(len(model.lm_head.weight))[end] * 100)
    with engine_for(model, tokenizer=real_tokenizer()) as engine:
        assert ids(engine.submit([5], 3, ignore_eos=flag).result() for flag in (False, True)) == [[end], [end] * 3]
