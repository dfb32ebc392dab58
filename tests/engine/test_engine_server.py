"""The server over real sockets, with a tiny model. Gate holds the engine's steps, so that nothing here is timed."""

import contextlib
import json
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

import engine_tokenizers
import httpx
import openai
import pytest
import torch
from engine_helpers import (
    CONTEXT,
    OVERFLOW,
    PATIENCE,
    REAL,
    VOCABULARY,
    Gate,
    engine_for,
    overflowing,
    pages_held,
    tiny,
    until,
)
from openai.lib.streaming.chat import ChatCompletionStreamState

from warploom import cli
from warploom.engine.text import Codec
from warploom.server.run import Server
from warploom.server.service import Settings
from warploom.server.sockets import listen, url

TEXT, CHAT, KEY = "/v1/completions", "/v1/chat/completions", "sesame"
HELLO = [{"role": "user", "content": "the end"}]
BODIES = {TEXT: {"prompt": "the end", "max_tokens": 6}, CHAT: {"messages": HELLO, "max_tokens": 6}}
LONG = {"prompt": "a", "max_tokens": 200, "ignore_eos": True}


def chatting():
    tokenizer = engine_tokenizers.byte_level()
    tokenizer.chat_template = "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}<|turn|>{% endfor %}assistant:"
    return tokenizer


@contextlib.contextmanager
def serving(model, tokenizer=None, **settings):
    with engine_for(model, tokenizer=tokenizer or chatting()) as engine, listen("127.0.0.1", 0) as listener:
        server, address = Server(engine, Settings("tiny", KEY, **settings)), url(listener)
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        headers = {"Authorization": f"Bearer {KEY}"}
        http = httpx.Client(base_url=address, headers=headers, timeout=PATIENCE, trust_env=False, verify=False)
        try:
            yield SimpleNamespace(model=model, engine=engine, http=http, thread=thread, address=address)
        finally:
            http.close()
            server.should_exit = True
            thread.join(PATIENCE)


@pytest.fixture(scope="module")
def served():
    with serving(tiny(), max_requests=8, max_body_bytes=100_000) as made:
        yield made


@pytest.fixture
def own():
    """For a test that holds or ends the engine."""
    with serving(tiny(), max_requests=2) as made:
        yield made


def post(served, path, **body):
    response = served.http.post(path, json=BODIES.get(path, {}) | body)
    assert response.status_code == 200, response.text
    return response.json()


def events(response):
    *data, done = (line.removeprefix("data: ") for line in response.iter_lines() if line)
    assert done == "[DONE]" and response.headers["content-type"].startswith("text/event-stream")
    return list(map(json.loads, data))


def streamed(served, path, **body):
    return events(served.http.post(path, json=BODIES[path] | body | {"stream": True}))


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def test_a_batch_has_the_engines_answers_whole_and_streamed(served):
    prompts, options = [[7, 8, 9], [10] * 20], {"n": 2, "temperature": 1.5, "seed": 3, "top_k": 40}
    expected = served.engine.generate(prompts, 6, **options)
    whole = post(served, TEXT, prompt=prompts, **options)
    assert [(c["index"], c["text"], c["finish_reason"]) for c in whole["choices"]] == [
        (index, result.text, result.finish_reason) for index, result in enumerate(expected)
    ]
    made = sum(len(result.token_ids) for result in expected)
    usage = {"prompt_tokens": 23, "completion_tokens": made, "total_tokens": 23 + made}
    assert whole["usage"] == usage | {"prompt_tokens_details": {"cached_tokens": 16}}

    *chunks, last = streamed(served, TEXT, prompt=prompts, stream_options={"include_usage": True}, **options)
    assert last["choices"] == [] and last["usage"] == whole["usage"] and {c["usage"] for c in chunks} == {None}
    for index, result in enumerate(expected):
        own = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert "".join(choice["text"] for choice in own) == result.text
        assert [choice["finish_reason"] for choice in own] == [None] * (len(own) - 1) + [result.finish_reason]


def test_usage_is_streamed_only_when_asked_for(served):
    assert all(chunk["choices"] and "usage" not in chunk for chunk in streamed(served, CHAT))
    chunks = streamed(served, CHAT, stream_options={"include_usage": True, "continuous_usage_stats": True})
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[0] > 0 and counts[-2:] == [6, 6]


def test_a_chat_as_messages_text_or_ids_has_the_same_tokens(served):
    tokens = post(served, "/tokenize", messages=HELLO)["tokens"]
    text = post(served, "/detokenize", tokens=tokens)["prompt"]
    assert text == "<s>user: the end<|turn|>assistant:" and tokens.count(1) == 1
    assert post(served, "/tokenize", prompt=text) == {"tokens": tokens, "count": len(tokens), "max_model_len": CONTEXT}
    assert 1 not in post(served, "/tokenize", prompt="a", add_special_tokens=False)["tokens"]
    parts = [{"role": "user", "content": [{"type": "text", "text": "the end"}]}]
    chat, *others = (
        post(served, CHAT, messages=parts),
        post(served, TEXT, prompt=text),
        post(served, TEXT, prompt=tokens),
    )
    assert {other["choices"][0]["text"] for other in others} == {chat["choices"][0]["message"]["content"]}
    assert {reply["usage"]["prompt_tokens"] for reply in (chat, *others)} == {len(tokens)}


@pytest.mark.parametrize("new", [0, 3])
def test_echoed_logprobs_are_the_models_own_whatever_the_sampling(served, new):
    prompt = post(served, "/tokenize", prompt="a 日本🙂 b")["tokens"]
    sampling = {"temperature": 3.0, "top_p": 0.01, "seed": 1, "ignore_eos": True}
    body = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": new, **sampling}
    reply = post(served, TEXT, **body)
    tokens = prompt + served.engine.generate([prompt], 3, **sampling)[0].token_ids[:new]
    expected = served.model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1).detach()
    (choice,), chosen = reply["choices"], expected[range(len(tokens) - 1), tokens[1:]].tolist()
    scores = choice["logprobs"]
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    assert scores["token_logprobs"][1:] == pytest.approx(chosen, abs=1e-4)
    assert [max(top.values()) for top in scores["top_logprobs"][1:]] == pytest.approx(
        expected.amax(1).tolist(), abs=1e-4
    )
    assert choice["text"].startswith("a 日本🙂 b") and reply["usage"]["completion_tokens"] == new
    assert choice["text"][scores["text_offset"][len(prompt) - 1]] == scores["tokens"][len(prompt) - 1] == "b"
    chunks = [chunk["choices"][0] for chunk in streamed(served, TEXT, **body)]
    assert "".join(chunk["text"] for chunk in chunks) == choice["text"]
    for name in "tokens", "text_offset":
        assert [each for chunk in chunks for each in chunk["logprobs"][name]] == scores[name]


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback"])
def test_the_bytes_of_tokens_join_to_their_text(kind):
    codec, text = Codec(getattr(engine_tokenizers, kind)()), "a the 日本🙂 é\ufffd<|turn|>"
    assert b"".join(map(codec.token_bytes, codec.encode_pieces("text", [text], 99))).decode().lstrip() == text
    assert codec.token_bytes(VOCABULARY - 1) == b""  # the head's padding


def test_openais_client_reads_a_chat_with_logprobs_under_a_schema(served):
    client = openai.OpenAI(base_url=f"{served.address}/v1", api_key=KEY)
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    schema = {"type": "object", "properties": {"a": {"const": "日"}}, "required": ["a"], "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}
    ask = {"model": "tiny", "messages": HELLO, "response_format": form, "logprobs": True, "top_logprobs": 3}
    (whole,) = client.chat.completions.create(**ask).choices
    with client.chat.completions.stream(**ask, n=2) as stream:
        first, second = stream.get_final_completion().choices
    for choice in whole, first, second:
        assert json.loads(choice.message.content) == {"a": "日"} and choice.finish_reason == "stop"
        assert b"".join(bytes(each.bytes) for each in choice.logprobs.content).decode() == choice.message.content
        assert {len(each.top_logprobs) for each in choice.logprobs.content} == {3}


@pytest.mark.parametrize("arguments", [{}, {"days": [1, 2]}])
def test_reasoning_and_a_call_are_the_same_streamed_and_can_be_replayed(arguments):
    tokenizer = chatting()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = (
        "{{ tools[0].function.name }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        '<tool_call>"arguments": {{ c.function.arguments | tojson }}</tool_call>{% endfor %}{% endfor %}<think>'
    )
    properties = {name: {"const": value} for name, value in arguments.items()}
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    # It thinks "b" until the penalty makes it stop.
    bias = dict(zip(tokenizer.convert_tokens_to_ids(["b", "</think>"]), (100, 80), strict=True))
    ask = {"model": "tiny", "messages": HELLO, "tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    ask |= {"logit_bias": bias, "frequency_penalty": 2}
    with serving(tiny(), tokenizer) as served:
        completions = openai.OpenAI(base_url=f"{served.address}/v1", api_key=KEY).chat.completions
        (whole,) = completions.create(**ask).choices
        state = ChatCompletionStreamState()
        for chunk in completions.create(**ask, stream=True):
            state.handle_chunk(chunk)
        for choice in whole, *state.get_final_completion().choices:
            message, (call,) = choice.message, choice.message.tool_calls
            assert choice.finish_reason == "tool_calls" and not message.content
            assert (
                set(message.reasoning_content) == {"b"} and message.reasoning_content == whole.message.reasoning_content
            )
            assert (call.function.name, json.loads(call.function.arguments)) == ("f", arguments)
            turns = [*HELLO, message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "a"}]
            tokens = post(served, "/tokenize", messages=turns, tools=tools)["tokens"]
            assert f'"arguments": {json.dumps(arguments)}<' in tokenizer.decode(tokens)


def test_the_readmes_call_works(served, capsys):
    source = re.search(r"(?s)```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text())[1]
    exec(
        source.replace("http://127.0.0.1:8000", served.address).replace(REAL, "tiny").replace("none", KEY), names := {}
    )
    assert (
        capsys.readouterr().out
        == post(served, CHAT, messages=names["messages"], max_tokens=60)["choices"][0]["message"]["content"] + "\n"
    )


def test_options_reach_the_engine_in_its_terms(served):
    greedy, (letter,) = post(served, TEXT)["choices"], served.engine._inputs.codec.encode_pieces("", ["b"], 9)
    nothing = {"stop": [], "logit_bias": {}, "suffix": None, "best_of": 1, "audio": None, "user": "me", "stream": None}
    assert post(served, TEXT, **nothing, top_k=-1)["choices"] == greedy
    assert post(served, TEXT, temperature=2, top_p=0, seed=-1)["choices"] == greedy
    assert post(served, TEXT, logit_bias={letter: 100})["choices"][0]["text"] == "b" * 6
    assert post(served, TEXT, regex="aaba", stop="b")["choices"][0]["text"] == "aa"
    assert post(served, CHAT, max_completion_tokens=2)["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize(
    "path, body, cause",
    [
        (TEXT, {"prompt": [5] * CONTEXT}, "context"),
        (TEXT, {"prompt": [[5], [VOCABULARY]]}, r"prompts\[1\]"),
        (TEXT, {"prompt": []}, "empty"),
        (TEXT, {"prompt": [5, "a"]}, "prompt"),
        (TEXT, {"prompt": "\ud800"}, "(?i)unicode"),
        (TEXT, {"\ud800": 1}, "(?i)unicode|not supported"),
        (TEXT, {"max_tokens": CONTEXT}, "max_tokens"),
        (TEXT, {"temperature": float("nan")}, "temperature"),
        (TEXT, {"temperature": 10**400}, "temperature"),
        (TEXT, {"n": True}, "n: "),
        (TEXT, {"n": 129}, "n: .* 128"),
        (TEXT, {"n": 5, "prompt": ["a", "b"]}, "10 choices"),
        (TEXT, {"n": 8, "prompt": "a" * 90_000, "echo": True, "logprobs": 20}, "reply could hold"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"suffix": "a"}, "suffix"),
        (TEXT, {"logit_bias": {"a": 1}}, "logit_bias"),
        (TEXT, {"regex": "("}, "regex"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        (CHAT, {"messages": []}, "messages|conversations"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "text"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "no"}}}}, "json_schema"),
    ],
)
def test_a_bad_request_is_a_400_before_its_stream_opens(served, path, body, cause):
    content = json.dumps(BODIES[path] | body | {"stream": True})
    response = served.http.post(path, content=content, headers={"Content-Type": "application/json"})
    assert re.search(cause, error_of(response, 400)["message"])


def test_every_other_refusal_has_openais_shape(served):
    http, as_json = served.http, {"Content-Type": "application/json"}
    for content in b"", b"{", b"[]", b"\xff", b"[" * 50_000:
        error_of(http.post(TEXT, content=content, headers=as_json), 400)
    assert "Content-Type" in error_of(http.post(TEXT, data={"prompt": "a"}), 400)["message"]
    assert error_of(http.post(TEXT, json=LONG | {"model": "other"}), 404)["code"] == "model_not_found"
    error_of(http.get("/v1/embeddings"), 404)
    error_of(http.get(TEXT), 405)
    for body in {}, {"messages": HELLO, "add_special_tokens": True}, {"prompt": "a", "reasoning_effort": "low"}:
        error_of(http.post("/tokenize", json=body), 400)
    error_of(http.post("/detokenize", json={"tokens": [2**70]}), 400)
    for content in b" " * 100_001, iter([b" " * 60_000] * 2):  # with a length, and chunked
        assert "100000 bytes" in error_of(http.post(TEXT, content=content, headers=as_json), 413)["message"]


def test_every_route_but_health_needs_the_key(served):
    paths = [*served.http.get("/openapi.json").json()["paths"], "/openapi.json"]
    for header in b"", b"Bearer", b"Bearer sesam", b"Basic sesame", b"Bearer \xe9":
        statuses = {path: served.http.get(path, headers={"Authorization": header}).status_code for path in paths}
        assert statuses == dict.fromkeys(paths, 401) | {"/health": 200}


def test_others_carry_on_while_a_prompt_is_tokenised(served, monkeypatch):
    codec, inside, leave = served.engine._inputs.codec, threading.Event(), threading.Event()
    real = codec.encode
    monkeypatch.setattr(codec, "encode", lambda *given: (inside.set(), leave.wait(PATIENCE), real(*given))[-1])
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(post, served, TEXT)
        assert inside.wait(PATIENCE)
        assert served.http.get("/health").is_success and streamed(served, TEXT, prompt=[5]) and not slow.done()
        leave.set()
        assert slow.result()["choices"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_until_a_disconnect_frees_its_places_and_pages(own, stream):
    gate, client = Gate(own.engine), own.engine._client
    with contextlib.closing(HTTPConnection(own.address.removeprefix("http://"))) as connection:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
        connection.request("POST", TEXT, json.dumps(LONG | {"n": 2, "stream": stream}), headers)
        until(lambda: pages_held(own.engine))
        states = list(client.requests.values())
        assert error_of(full := own.http.post(TEXT, json=LONG), 429) and full.headers["Retry-After"]
    until(lambda: not client.wanted)
    gate.open()
    until(lambda: all(state.finished for state in states))
    assert [(state.finished.reason, len(state.tokens) <= 1) for state in states] == [("cancelled", True)] * 2
    assert post(own, TEXT, n=2) and not pages_held(own.engine)


def test_a_request_that_fails_is_a_500_or_an_error_event_and_harms_no_other():
    with serving(overflowing()) as served:
        assert error_of(served.http.post(TEXT, json={"prompt": [[5], [OVERFLOW]]}), 500)["type"] == "server_error"
        assert streamed(served, TEXT, prompt=[OVERFLOW])[-1]["error"]["type"] == "server_error"
        assert post(served, TEXT) and served.http.get("/health").is_success


def test_the_end_of_the_engine_is_a_503_and_the_end_of_the_server(own):
    with ThreadPoolExecutor() as pool, own.engine.paused():
        whole, stream = pool.submit(own.http.post, TEXT, json=LONG), pool.submit(streamed, own, TEXT, **LONG)
        until(lambda: len(own.engine._client.requests) == 2)
        own.engine.close()
        assert "closed" in error_of(whole.result(), 503)["message"] and stream.result()[-1]["error"]
    own.thread.join(PATIENCE)
    assert not own.thread.is_alive()


def test_the_command_refuses_an_empty_key_and_a_port_in_use(capsys, monkeypatch):
    with listen("127.0.0.1", 0) as taken:
        assert cli.main(words := ["serve", "model", "--port", str(taken.getsockname()[1])]) == cli.REFUSED
        assert "cannot listen on 127.0.0.1" in capsys.readouterr().err
        monkeypatch.setenv("WARPLOOM_API_KEY", "")
        assert cli.main(words) == cli.REFUSED and "WARPLOOM_API_KEY must" in capsys.readouterr().err


def test_the_command_feeds_the_dashboard_and_lets_a_request_finish_after_sigterm(tmp_path):
    tiny().save_pretrained(tmp_path), chatting().save_pretrained(tmp_path)
    words = "-m", "warploom", "serve", tmp_path, "--port=0", "--served-model-name=tiny", "--kv-cache-bytes=960K"
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen([sys.executable, *words], stderr=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        address = next(found[0] for line in process.stderr if (found := re.search(r"http://127.0.0.1:\d+", line)))
        http = stack.enter_context(httpx.Client(base_url=address, timeout=PATIENCE, trust_env=False, verify=False))
        # The cache holds either alone, so that one is preempted.
        assert http.post(TEXT, json=LONG | {"prompt": [[5] * 220, [6] * 220], "max_tokens": 30}).is_success
        error_of(http.post(TEXT, json={"prompt": "a private matter", "max_tokens": 999}), 400)
        exported = http.get("/metrics").text
        assert re.search(r'warploom_server_tokens_total\{.*"output".*\} 60', exported)
        assert re.search(r'gen_ai_server_request_duration_seconds_count\{.*error_type="400".*\} 1', exported)
        dashboard = (files("warploom.server") / "grafana.json").read_text()
        assert not {name for name in re.findall(r"\b(?:gen_ai|warploom)_\w+", dashboard) if name not in exported}
        with http.stream(
            "POST", TEXT, json=LONG | {"stream": True, "stream_options": {"include_usage": True}}
        ) as reply:
            process.send_signal(signal.SIGTERM)
            assert events(reply)[-1]["usage"]["completion_tokens"] == 200
        assert process.wait(PATIENCE) == 0 and process.stderr.read() == ""
