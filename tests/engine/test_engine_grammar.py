"""Structured output. Most tests have a tokenizer of single bytes, under a head that is twice as wide."""

import json
import pickle
import re
import sys
import threading
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
from engine_helpers import (
    DEVICES,
    PATIENCE,
    VOCABULARY,
    LateQueue,
    engine_for,
    ids,
    pages_held,
    prompts_of,
    real_tokenizer,
    stock_tokens,
    tiny,
    watch_requests,
)
from engine_tokenizers import byte_fallback, byte_level, word_ends

from warploom.engine import grammar
from warploom.engine.grammar import SPACE, GrammarCompiler, Json, OneOf, Regex, Repeat, Until

EOS, PADDED = 2, 49_216
PROMPTS = prompts_of(5, 30, 17, 9)
CODE = r"[a-f]{12}-[0-9]{12}-[x-z]{6}"
ALPHABETS = ["abcdef"] * 12 + ["-"] + ["0123456789"] * 12 + ["-"] + ["xyz"] * 6
OBJECT = {"type": "object"}
PERSON = OBJECT | {
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 2**31, "maximum": 2**33, "multipleOf": 10},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "日本", None]}},
}


def assert_person(text):
    person = json.loads(text)
    assert list(person) == ["name", "age", "pets"]
    assert len(person["name"]) <= 6
    assert 2**31 <= person["age"] <= 2**33
    assert person["age"] % 10 == 0
    assert len(person["pets"]) <= 2
    assert set(person["pets"]) <= {"cat", "日本", None}


@torch.no_grad()
def greedy_code(model, prompt):
    """With no llguidance: each character of CODE is one token."""
    tokenizer, tokens = byte_level(), list(prompt)
    for alphabet in ALPHABETS:
        allowed = tokenizer.convert_tokens_to_ids(list(alphabet))
        tokens.append(allowed[model(torch.tensor([tokens], device=model.device)).logits[0, -1, allowed].argmax()])
    return tokens[len(prompt) :]


@pytest.fixture(scope="module")
def engine():
    with engine_for(tiny(), tokenizer=byte_level()) as engine:
        yield engine
        assert not engine._client.core.matchers.matching
        assert not engine._client.core.matchers.compiling


@pytest.fixture(scope="module")
def real():
    model = tiny(vocab_size=PADDED, hidden_size=16, num_hidden_layers=1)
    with engine_for(model, tokenizer=real_tokenizer()) as engine:
        yield engine


@pytest.mark.parametrize("device", DEVICES)
def test_tokens_are_the_likeliest_allowed_through_preemption_and_beside_plain_requests(device):
    model = tiny().to(device)
    with engine_for(model, pages=7, tokenizer=byte_level()) as engine:
        if device == "cpu":
            engine._client.core.runner.queue = engine._client.core.runner.seen.queue = LateQueue()
        states = watch_requests(engine)
        with engine.paused():
            plain = engine.submit(PROMPTS[0], 40, ignore_eos=True)
            coded = [engine.submit(prompt, 40, regex=CODE) for prompt in PROMPTS[1:]]
        results = [request.result(PATIENCE) for request in coded]
        assert plain.result(PATIENCE).token_ids == stock_tokens(model, PROMPTS[0], 40)
        assert ids(results) == [greedy_code(model, prompt) for prompt in PROMPTS[1:]]
        assert {result.finish_reason for result in results} == {"stop"}
        assert any(state.finished.preemptions for state in states[1:])
        assert pages_held(engine) == 0


@pytest.mark.parametrize("device", DEVICES)
def test_half_precision_draws_only_allowed_tokens(device):
    """On a GPU, this is the path through the kernels and graphs."""
    with engine_for(tiny().to(device, torch.bfloat16), tokenizer=byte_level()) as engine:
        results = engine.generate(PROMPTS, 40, 1.0, top_k=3, repetition_penalty=1.3, seed=0, regex=CODE)
    assert all(re.fullmatch(CODE, result.text) for result in results)


def test_samples_of_one_prompt_each_follow_the_schema(real):
    results = real.generate(["Who?"], 250, 1.0, n=4, seed=0, json_schema=PERSON)
    assert len({result.text for result in results}) == 4
    for result in results:
        assert_person(result.text)
        assert result.finish_reason == "stop"


def test_a_schema_may_be_text_and_any_object_is_a_schema(real):
    closing = {real_tokenizer().convert_tokens_to_ids(token): 5.0 for token in ('"', ":", "}", "1")}
    options = {"temperature": 0.0, "logit_bias": closing}
    (result,) = real.generate(["Who?"], 200, json_schema=OBJECT, **options)
    assert isinstance(json.loads(result.text), dict)
    assert [result] == real.generate(["Who?"], 200, json_schema='{\r\n"type": "object"}', **options)


def test_the_padding_of_a_wide_head_is_forbidden(real):
    padding = dict.fromkeys(range(len(real_tokenizer()), PADDED), 100.0)
    assert set(real.submit("Who?", 4, logit_bias=padding).result().token_ids) <= set(padding)
    assert set(real.submit("Who?", 4, logit_bias=padding, regex="(?s).{99}").result().token_ids).isdisjoint(padding)


def test_a_tokenizer_may_be_wider_than_the_head():
    with engine_for(tiny(), tokenizer=real_tokenizer()) as engine:
        assert re.fullmatch(CODE, engine.submit([5], 40, regex=CODE).result(PATIENCE).text)


def test_whitespace_is_bounded_whatever_the_schema_asks(engine):
    schema = OBJECT | {"additionalProperties": False, "x-guidance": {"whitespace_pattern": " +"}}
    space = byte_level().encode(" ", add_special_tokens=False)[0]
    result = engine.submit([5], 100, json_schema=schema, logit_bias={space: 100}).result(PATIENCE)
    assert result.text == "{" + " " * 24 + "}"


def test_sentencepiece_bytes_spell_characters_that_have_no_token():
    pattern = r" [\u03b1-\u03c9]{3} the"
    with engine_for(tiny(), tokenizer=byte_fallback()) as engine:
        assert re.fullmatch(pattern, engine.submit("a", 20, regex=pattern).result(PATIENCE).text)


def test_the_first_end_wins(engine):
    def end(new, **options):
        result = engine.submit([5], new, **{"regex": "12345"} | options).result(PATIENCE)
        return result.text, result.finish_reason

    assert end(4) == ("1234", "length")
    assert end(5) == end(9) == end(9, ignore_eos=True) == end(9, logit_bias={EOS: 100}) == ("12345", "stop")
    assert end(9, stop="34") == ("12", "stop")
    assert end(9, stop_token_ids=[byte_level().convert_tokens_to_ids("2")]) == ("12", "stop")
    assert end(9, regex="12+", logit_bias={EOS: 100}) == ("12", "stop")
    assert end(9, regex="") == ("", "stop")


def test_a_retry_after_borrowing_spoilt_pages_keeps_its_place_in_the_grammar(engine):
    wanted, runner = engine.submit(PROMPTS[1], 40, regex=CODE).result(PATIENCE), engine._client.core.runner
    with engine.paused(), torch.inference_mode():
        for tensor in runner.arena.layers[0]:
            tensor.fill_(torch.nan)
    with mock.patch.object(runner.cache, "reject", wraps=runner.cache.reject) as reject:
        assert engine.submit(PROMPTS[1], 40, regex=CODE).result(PATIENCE) == wanted
    assert reject.call_count == 1


def test_a_matcher_that_fails_ends_only_its_own_request(real):
    wanted = real.submit("Who?", 40, regex=CODE).result(PATIENCE)
    with real.paused():
        bad, good = real.submit("Who?", 200, regex=r"(\w{1,100} ?){1000}"), real.submit("Who?", 40, regex=CODE)
    with pytest.raises(RuntimeError, match=r"the grammar of prompt failed after \d+ tokens: lexer error"):
        bad.result(PATIENCE)
    assert good.result(PATIENCE) == wanted


def test_a_bias_against_every_allowed_token_ends_only_its_own_request(engine):
    with pytest.raises(RuntimeError, match="every token that the grammar allows"):
        engine.generate([[5]], 4, regex="1", suppress_tokens=[byte_level().convert_tokens_to_ids("1")])
    assert engine.submit([5], 4, regex="1").result(PATIENCE).text == "1"


def test_requests_run_while_the_core_compiles_anothers_grammar(engine, monkeypatch):
    """As in a process of its own, the core has a copy of the compiler, which has yet to see the grammar."""
    compiler, go, compile = pickle.loads(pickle.dumps(engine._inputs.grammars)), threading.Event(), grammar._compile
    monkeypatch.setattr(engine._client.core.matchers, "start", compiler.start)
    wanted = engine.submit([5], 4, regex="7").result(PATIENCE)
    engine._inputs.grammars.compile("regex", Regex("regex", "slow"))
    monkeypatch.setattr(grammar, "_compile", lambda *arguments: go.wait(PATIENCE) and compile(*arguments))
    slow, cancelled = (engine.submit([5], 9, regex="slow") for _ in range(2))
    assert engine.submit([5], 4, regex="7").result(PATIENCE) == wanted
    cancelled.cancel()
    assert cancelled.result(PATIENCE).finish_reason == "cancelled"
    assert not slow._state.tokens
    go.set()
    assert slow.result(PATIENCE).text == "slow"


def test_a_core_that_cannot_compile_ends_only_that_request(engine, monkeypatch):
    monkeypatch.setattr(engine._client.core.matchers, "start", mock.Mock(side_effect=RuntimeError("no thread")))
    with engine.paused():
        bad, plain = engine.submit([5], 4, regex="7"), engine.submit([5], 4, ignore_eos=True)
    with pytest.raises(RuntimeError, match=r"the grammar of prompt failed.*no thread"):
        bad.result(PATIENCE)
    assert plain.result(PATIENCE).finish_reason == "length"


def test_plain_requests_need_no_llguidance(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with engine_for(model := tiny(), tokenizer=byte_level()) as engine:
        assert ids(engine.generate([[5]], 3, ignore_eos=True)) == [stock_tokens(model, [5], 3)]


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


REFUSED = [
    ({"regex": "("}, "regex is refused: unclosed group"),
    ({"regex": "a\\"}, "regex is refused: it ends inside an escape"),
    ({"regex": r"(a)\1"}, "regex is refused: backreferences"),
    ({"regex": "(?=a)a"}, "regex is refused: look-around"),
    ({"regex": r"[^\s\S]"}, "regex is refused: no token can match it"),
    ({"regex": "\ud800"}, "regex is refused: .*surrogates"),
    ({"regex": "a" * 2001}, "regex is refused: .* 2001, but the limit is 2000"),
    ({"regex": re.compile("a")}, "regex must be a string, not Pattern"),
    ({"regex": "a", "json_schema": {}}, "json_schema and regex are both given"),
    ({"json_schema": True}, "json_schema must be a mapping or its JSON text, not bool"),
    ({"json_schema": "[]"}, "json_schema is refused: it is not a JSON object"),
    ({"json_schema": "{"}, "json_schema is refused: Expecting"),
    ({"json_schema": "[" * 9999}, "json_schema is refused: "),
    ({"json_schema": nested(200)}, "json_schema is refused: .*recursion limit"),
    ({"json_schema": {"const": {1}}}, "json_schema is refused: .*set"),
    ({"json_schema": {"const": "\ud800"}}, "json_schema is refused: .*surrogates"),
    ({"json_schema": {"maximum": float("nan")}}, "json_schema is refused: Out of range"),
    ({"json_schema": {"const": 2**53 + 1}}, "json_schema is refused: the size of a whole number"),
    ({"json_schema": {"allOf": [{"multipleOf": 99.73}, {"multipleOf": 9967}]}}, "json_schema is refused: .* 99400891"),
    ({"json_schema": {"type": "text"}}, "json_schema is refused: Invalid type: text$"),
    ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "json_schema is refused: .*uniqueItems"),
    ({"json_schema": {"$ref": "other.json"}}, "json_schema is refused: .*does not fetch"),
    ({"json_schema": {"$ref": "#"}}, "json_schema is refused: no token can match it"),
    ({"json_schema": {"enum": []}}, "json_schema is refused: Unsatisfiable"),
    ({"json_schema": {"title": "a" * 100_000}}, "json_schema is refused: .* the limit is 100000"),
    ({"json_schema": {"items": {"pattern": "a" * 2001}}}, "json_schema is refused: the length of a pattern"),
    ({"json_schema": {"patternProperties": {"a" * 2001: {}}}}, "json_schema is refused: the length of a pattern"),
    ({"json_schema": {"properties": dict.fromkeys(map(str, range(1001)), True)}}, "json_schema is refused: .* keys"),
]


@pytest.mark.parametrize("options, message", REFUSED, ids=range(len(REFUSED)))
def test_a_bad_grammar_is_refused_at_submission(engine, options, message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        engine.submit([5], 4, **options)


def test_schemas_at_the_limits_work(engine):
    """The chain of references overflows a thread's usual stack."""
    links = {f"{at // 1000}": {"$defs": {}} for at in range(2401)}
    for at in range(2400):
        links[f"{at // 1000}"]["$defs"][f"{at}"] = {"$ref": f"#/d/{(at + 1) // 1000}/$defs/{at + 1}"}
    links["2"]["$defs"]["2400"] = {"const": 7}
    chain = {"$defs": links, "$ref": "#/d/0/$defs/0"}
    assert engine.submit([5], 4, json_schema=json.dumps(chain).replace("#/d/", "#/$defs/")).result(PATIENCE).text == "7"
    wide = OBJECT | {"properties": dict.fromkeys(map(str, range(1000)), True), "additionalProperties": False}
    quote = byte_level().convert_tokens_to_ids('"')
    assert engine.submit([5], 4, json_schema=wide, logit_bias={quote: 100}).result(PATIENCE).text.startswith('{"')


@pytest.mark.parametrize("tokenizer, why", [(None, "no name or folder"), (word_ends, "llguidance says")])
def test_a_grammar_needs_a_tokenizer_that_llguidance_reads(tokenizer, why):
    with engine_for(tiny(), tokenizer=tokenizer and tokenizer()) as engine, pytest.raises(ValueError, match=why):
        engine.submit([5], 4, regex="a")


@cache
def with_markers():
    (tokenizer := byte_level()).add_tokens(["</think>"])
    return tokenizer, GrammarCompiler(tokenizer.backend_tokenizer, VOCABULARY, [EOS])


def allows(part, *texts):
    """Whether each mask allows the next token of the texts, which are tokenised apart, and the last allows EOS."""
    tokenizer, compiler = with_markers()
    matcher = compiler.start(compiler.compile("it", part)).result().matcher.deep_copy()
    for token in [*(token for text in texts for token in tokenizer.encode(text, add_special_tokens=False)), EOS]:
        if not np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")[token]:
            return False
        if token == EOS:  # which ends a request
            return not matcher.is_error()
        matcher.consume_token(token)


@pytest.mark.parametrize("marker", ["</think>", "[/THINK]"])
def test_a_schema_can_start_after_reasoning(marker):
    part = [Until(marker), SPACE, Json("json_schema", OBJECT)]
    assert allows(part, f'Not {{JSON}}, 日本\n{marker}\n\n{{"a": 1}}')
    assert allows(part, marker + "{}")
    assert not allows(part, "Hm {}")
    assert not allows(part, f"Hm{marker}Hm{marker}{{}}")
    assert not allows(part, marker[:3], marker[3:] + "Hm", marker + "{}")


def test_parts_spell_tool_calls():
    calls = [[f'<|turn|>{{"name": "{name}", "arguments": ', Json(name, {"const": name}), "}\n"] for name in ("f", "fg")]
    part, call = [Repeat(OneOf(calls)), OneOf(["</s>", "."])], '<|turn|>{{"name": "{}", "arguments": "{}"}}\n'.format
    assert allows(part, call("fg", "fg"), call("f", "f"), ".")
    assert allows(part, call("f", "f"))
    assert not allows(part, call("f", "fg"))
    assert not allows(part, ".")
    with pytest.raises(ValueError, match=r"^tools\[1\] is refused: Invalid type"):
        allows(OneOf([Json("tools[0]", {}), ["a", Json("tools[1]", {"type": "x"})], Json("tools[2]", {})]))
