"""`warploom bench serve`, against a scripted server on the loopback address."""

import contextlib
import json
import random
import socket
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from warploom.bench.serving import Answer, Load, measure, summarise
from warploom.cli import main

USAGE = {"prompt_tokens": 7, "completion_tokens": 6, "prompt_tokens_details": {"cached_tokens": 2}}


def event(data):
    return f"data: {json.dumps(data, ensure_ascii=False)}\r\n\r\n".encode()


TEXT, FINISH = event({"choices": [{"text": "é"}]}), event({"choices": [{"text": "", "finish_reason": "length"}]})
WHOLE = b": a comment\n\n" + 3 * TEXT + FINISH + event({"choices": [], "usage": USAGE}) + b"data: [DONE]\n\n"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def reply(self, status, body):
        """In chunks that cut lines and characters."""
        self.server.seen.append((self.path, self.headers["Authorization"]))
        pieces = [*(body[at : at + 13] for at in range(0, len(body), 13)), b""]
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            self.wfile.write(b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces))

    def do_GET(self):
        self.reply(200, b'{"data": [{"id": "first"}, {"id": "second"}]}')

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        if answer := self.server.script(len(self.server.bodies)):
            self.reply(*answer)

    def log_message(self, *_):
        pass


class Mock(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.seen, self.bodies = f"http://127.0.0.1:{self.server_port}", [], []
        self.script = lambda _: (200, WHOLE)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("WARPLOOM_API_KEY", raising=False)
    with Mock() as made:
        threading.Thread(target=made.serve_forever, args=[0.01]).start()
        yield made
        made.shutdown()


@pytest.fixture
def bench(server, capsys):
    def run(*words, code=0):
        assert main(["bench", "serve", "--url", server.url, "--streams", "1", *words]) == code
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in words else out + err

    return run


def test_tokens_are_the_servers_and_the_warm_up_is_not_counted(server, bench):
    found = bench("--prompt-tokens", "20", "--output-tokens", "6", "--json")
    counts = [found[name] for name in ("completed", "prompt_tokens", "cached_tokens", "output_tokens", "without_usage")]
    assert counts == [4, 28, 8, 24, 0]
    assert server.seen == [("/v1/models", None), *5 * [("/v1/completions", None)]]
    prompts = {body.pop("prompt") for body in server.bodies}
    assert [len(prompt.split()) for prompt in prompts] == 5 * [20]
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    assert server.bodies[-1] == {"model": "first", "max_tokens": 6, "temperature": 0, "ignore_eos": True, **streamed}


def test_a_chat_carries_its_options_and_the_key(server, bench, tmp_path, monkeypatch):
    (schema := tmp_path / "schema.json").write_text('{"type": "object"}\r\n', encoding="utf-8-sig")
    monkeypatch.setenv("WARPLOOM_API_KEY", "secret")
    server.url += "/openai/v1/"
    extra = '{"temperature": null, "top_p": 0.5}'
    report = bench("--chat", "--model", "mine", "--schema", str(schema), "--logprobs", "5", "--extra", extra)
    assert set(server.seen) == {("/openai/v1/chat/completions", "Bearer secret")}
    body = server.bodies[-1]
    assert body["response_format"]["json_schema"]["schema"] == {"type": "object"}
    assert (body["model"], body["logprobs"], body["top_logprobs"], body["top_p"]) == ("mine", True, 5, 0.5)
    assert not {"temperature", "ignore_eos"} & body.keys()
    assert "4 requests completed" in report and "inter-token" in report and "secret" not in report


def test_all_the_streams_are_open_at_once(server):
    together = threading.Barrier(256, timeout=60)

    def script(number):
        if number > 1:
            together.wait()
        return 200, WHOLE

    server.script = script
    found = measure(server.url, Load(streams=256, requests=256))
    assert (found["completed"], found["errors"]) == (256, {})


def test_times_start_at_the_first_output_and_not_at_the_role():
    answer = Answer()
    deltas = {1: {"role": "assistant", "content": ""}, 2: {"reasoning": "a"}, 3: {"content": "b"}, 6: {"content": "cd"}}
    for seconds, delta in deltas.items():
        answer.take({"choices": [{"delta": delta}], "usage": None}, seconds)
    answer.take({"choices": [{"delta": {}, "finish_reason": "stop"}]}, 7)
    answer.take({"choices": [], "usage": USAGE}, 9)
    found = summarise([answer, Answer(dropped=True), Answer(error="no")], 12)
    medians = {name: figures["p50"] for name, figures in found["milliseconds"].items()}
    assert medians == {"first_token": 2000, "inter_token": 2000, "per_token": 1000, "request": 7000}
    assert found["milliseconds"]["inter_token"]["max"] == 3000
    assert (found["output_tokens_per_second"], found["disconnected"], found["errors"]) == (0.5, 1, {"no": 1})


def test_percentiles():
    answers = [Answer([at / 1000], 1, Counter(output=1)) for at in range(101)]
    found = summarise(answers, 1)["milliseconds"]
    assert found["first_token"] == pytest.approx({"mean": 50, "p50": 50, "p90": 90, "p99": 99, "max": 100})
    assert found["inter_token"] is found["per_token"] is None


def test_without_usage_events_are_counted_and_the_report_says_so(server, bench):
    server.script = lambda _: (200, 3 * TEXT + FINISH)
    report = bench()
    assert "12 out" in report and "4 answers came with no usage" in report


def test_a_share_of_the_requests_disconnects(server, bench):
    """Only the warm-up is answered, so the others are either dropped or time out."""
    over = threading.Event()
    server.script = lambda number: (200, WHOLE) if number == 1 or over.wait(60) else None
    random.seed(0)
    found = bench("--streams", "100", "--requests", "100", "--disconnect", "0.3", "--timeout", "2", "--json", code=1)
    over.set()
    assert 15 < found["disconnected"] < 45
    assert found["errors"] == {"no whole answer in 2 s": 100 - found["disconnected"]}


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        ((429, b'{"error":\n "full"}'), 'HTTP 429: {"error": "full"}'),
        ((307, b""), "HTTP 307"),
        ((200, TEXT), "no finish_reason"),
        ((200, TEXT + event({"error": "died"})), "held an error: died"),
        ((200, b"data: {\n\n"), "broken reply"),
        ((200, event([1])), "broken reply"),
        (None, "broken reply"),
    ],
)
def test_a_failed_request_is_reported_and_the_others_go_on(server, bench, answer, why):
    server.script = lambda number: answer if number == 3 else (200, WHOLE)
    found = bench("--json", code=1)
    ((message, count),) = found["errors"].items()
    assert why in message and (count, found["completed"], found["output_tokens"]) == (1, 3, 18)


def test_a_failed_warm_up_ends_the_run(server, bench):
    server.script = lambda _: (401, b"wrong key")
    assert "the warm-up request failed: HTTP 401: wrong key" in bench("--api-key", "k", code=2)
    assert len(server.bodies) == 1


def test_a_server_that_is_down_or_silent(server, bench):
    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        server.url = f"http://127.0.0.1:{mute.getsockname()[1]}"
        assert "cannot list the server's models" in bench(code=2)
        mute.listen()
        assert "no whole answer in 1 s" in bench("--timeout", "1", code=2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--url", ""], "name the server with --url"),
        (["--url", "127.0.0.1"], "--url must look like"),
        (["--url", "http://127.0.0.1:port"], "--url is not an address"),
        (["--api-key", "secret\r"], "API key must be printable"),
        (["--disconnect", "nan"], "--disconnect must be a share"),
        (["--iters", "3"], "--iters applies only to `warploom bench collectives`"),
        (["--save", "run.json"], "--save does not apply to serve"),
        (["--dtype", "fp16"], "--dtype is the server's"),
    ],
)
def test_bad_options_are_refused_before_any_request(server, bench, words, message):
    report = bench(*words, code=2)
    assert message in report and "secret" not in report and not server.seen


def test_its_options_are_refused_elsewhere(capsys):
    assert main(["bench", "gemm", "--streams", "4"]) == 2
    assert "--streams applies only to `warploom bench serve`" in capsys.readouterr().err
