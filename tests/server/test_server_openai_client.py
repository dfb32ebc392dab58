"""OpenAI's own client, against `warploom serve` with SmolLM2 on the CPU. Transformers says what the answers are."""

import json
import os
import re
import subprocess
import sys
import threading
from typing import Literal

import openai
import pydantic
import pytest
import torch
import transformers

from warploom.cli import main

REAL, KEY, NEW = "HuggingFaceTB/SmolLM2-135M-Instruct", "a-key", 4
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of France?"}]
PROMPTS = ["The capital of France is", "One, two, three,"]
GREEDY = {"model": REAL, "temperature": 0, "max_tokens": NEW}
CHAT = {"messages": MESSAGES, **GREEDY}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's view of /v1/completions


@pytest.fixture(scope="module")
def client():
    limits = ["--max-context=128", "--max-batch=4"]
    command = [sys.executable, "-m", "warploom", "serve", REAL, "--port=0", f"--api-key={KEY}", *limits]
    on_the_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=on_the_cpu) as process:
        watchdog = threading.Timer(600, process.kill)
        watchdog.start()
        try:
            log = ""
            while not (ready := re.search(r"Serving .* at (\S+)\n", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            with openai.OpenAI(base_url=ready[1], api_key=KEY, max_retries=0) as made:
                yield made
        finally:
            process.terminate()
            rest = process.stderr.read()
            watchdog.cancel()
    assert "Traceback" not in rest and "France" not in rest, rest


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(REAL)


@pytest.fixture(scope="module")
def greedy():
    """A prompt's next tokens, and the logprobs that follow each of its tokens and theirs."""
    model = transformers.AutoModelForCausalLM.from_pretrained(REAL, dtype=torch.float32)

    @torch.no_grad()
    def answer(prompt):
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=NEW, do_sample=False)
        return ids[0, len(prompt) :].tolist(), model(ids).logits[0].log_softmax(-1)

    return answer


@pytest.fixture(scope="module")
def chat(tokenizer, greedy):
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    answer, logprobs = greedy(prompt)
    return prompt, tokenizer.decode(answer), logprobs[len(prompt) - 1 : -1]


def counts(usage):
    return usage.prompt_tokens, usage.completion_tokens, usage.total_tokens


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == [REAL]


def test_a_chat_and_its_cached_repeat(client, chat):
    prompt, text, _ = chat
    for _ in range(2):
        reply = client.chat.completions.create(**CHAT)
        (choice,) = type(reply).model_validate(reply.to_dict()).choices  # the client itself checks nothing
        assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", text, "length")
        assert counts(reply.usage) == (len(prompt), NEW, len(prompt) + NEW)
    assert reply.usage.prompt_tokens_details.cached_tokens == (len(prompt) - 1) // 16 * 16 > 0


@pytest.mark.parametrize("usage", [False, True])
def test_a_streamed_chat(client, chat, usage):
    prompt, text, _ = chat
    chunks = list(client.chat.completions.create(**CHAT, stream=True, stream_options={"include_usage": usage}))
    assert len({type(chunk).model_validate(chunk.to_dict()).id for chunk in chunks}) == 1
    if usage:
        last = chunks.pop()
        assert last.choices == [] and counts(last.usage) == (len(prompt), NEW, len(prompt) + NEW)
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant" and not any(chunk.usage for chunk in chunks)
    assert "".join(choice.delta.content or "" for choice in choices) == text
    assert [choice.finish_reason for choice in choices] == [*[None] * (len(choices) - 1), "length"]


def test_a_chats_logprobs_are_the_models_own_whatever_the_sampling(client, chat, tokenizer):
    _, text, logprobs = chat
    with client.chat.completions.stream(**CHAT | {"temperature": 0.5}, top_p=1e-6, logprobs=True, top_logprobs=3) as s:
        entries = s.until_done().current_completion_snapshot.choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == text
    for entry, values, ids in zip(entries, *logprobs.topk(3), strict=True):
        assert [top.token for top in entry.top_logprobs] == [tokenizer.decode([each]) for each in ids]
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(values.tolist(), abs=1e-3)
        assert entry.logprob == entry.top_logprobs[0].logprob


def test_completions_of_a_batch_as_text_as_ids_and_echoed(client, tokenizer, greedy):
    prompts = tokenizer(PROMPTS)["input_ids"]
    answers, logprobs = zip(*map(greedy, prompts), strict=True)
    texts = ["", ""]
    for chunk in client.completions.create(**GREEDY, prompt=PROMPTS, stream=True):
        for choice in chunk.choices:
            texts[choice.index] += choice.text
    assert texts == tokenizer.batch_decode(answers)

    reply = client.completions.create(**GREEDY, prompt=prompts, echo=True, logprobs=1)
    assert counts(reply.usage)[:2] == (sum(map(len, prompts)), 2 * NEW)
    for at, choice in enumerate(reply.choices):
        ids, found = prompts[at] + answers[at], choice.logprobs
        assert choice.index == at and choice.text == "".join(found.tokens) == PROMPTS[at] + texts[at]
        assert found.text_offset == [len("".join(found.tokens[:end])) for end in range(len(ids))]
        wanted = logprobs[at][range(len(ids) - 1), ids[1:]].tolist()
        assert found.token_logprobs == pytest.approx([None, *wanted], abs=1e-3)
        # lm-eval calls a token greedy only if these are exactly equal.
        assert found.token_logprobs[-NEW:] == [max(top.values()) for top in found.top_logprobs[-NEW:]]


def test_a_stop_string(client):
    (choice,) = client.completions.create(**GREEDY, prompt=PROMPTS[1], stop=", fi").choices
    assert (choice.text, choice.finish_reason) == (" four", "stop")


def test_one_seed_gives_distinct_choices_and_the_same_again(client):
    sampled = CHAT | {"temperature": 2, "n": 3, "seed": 7}
    reply = client.chat.completions.create(**sampled)
    texts = [choice.message.content for choice in reply.choices]
    assert [choice.index for choice in reply.choices] == [0, 1, 2] and len(set(texts)) == 3
    with client.chat.completions.stream(**sampled) as stream:
        assert [choice.message.content for choice in stream.until_done().current_completion_snapshot.choices] == texts


def test_an_answer_under_a_schema_parses(client):
    class Capital(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]

    (choice,) = client.chat.completions.parse(**CHAT | {"max_tokens": 40}, response_format=Capital).choices
    assert (choice.message.parsed, choice.finish_reason) == (Capital(city="Paris"), "stop")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "kind", "cause"),
    [
        ({"model": "another"}, openai.NotFoundError, "another"),
        ({"temperature": -1}, openai.BadRequestError, "temperature"),
        ({"messages": [{"role": "user", "content": "France " * 200}]}, openai.BadRequestError, "128"),
        ({"audio": {"voice": "alloy", "format": "wav"}}, openai.BadRequestError, "audio"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "bad", "schema": {"type": "colour"}}}},
            openai.BadRequestError,
            "colour",
        ),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, openai.AuthenticationError, "key"),
    ],
    ids=["model", "temperature", "context", "unsupported", "schema", "key"],
)
def test_an_error_has_its_class_and_comes_before_any_stream(client, change, kind, cause, stream):
    with pytest.raises(kind) as raised:
        client.chat.completions.create(**CHAT | change, stream=stream)
    assert cause in raised.value.body["message"] and raised.value.type


def test_the_load_generator_drives_it(client, capsys):
    load = "--streams 2 --requests 2 --prompt-tokens 6 --output-tokens 2 --logprobs 2 --json"
    assert main(["bench", "serve", "--url", str(client.base_url), "--api-key", KEY, *load.split()]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["model"], found["completed"], found["prompt_tokens"], found["output_tokens"]) == (REAL, 2, 12, 4)
