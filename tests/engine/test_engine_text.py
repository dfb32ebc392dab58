"""Prompts become exactly their tokens, and answers exactly their text."""

import random
import threading

import pytest
import torch
from engine_helpers import PATIENCE, engine_for, tiny, watch_requests
from engine_tokenizers import SPECIAL, WORDS, byte_fallback, byte_level, sentencepiece, word_ends
from tokenizers import pre_tokenizers, processors

from warploom.engine.chat import Chat
from warploom.engine.text import Codec, StopWatcher, StreamedText, before_stop

ROOM = 1000
STOPS = [(), ("日本 ", "end."), ("ab",), (" the",), ("a ",), ("🙂\n", "\n\n")]


@pytest.fixture(scope="module", params=[byte_level, byte_fallback, sentencepiece, word_ends])
def tokenizer(request):
    return request.param()


def spelled(tokenizer, tokens):
    return tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=True)


def sentence(tokenizer, rng, words):
    """Whole characters, among which come runs of special tokens and of ids that the tokenizer lacks."""
    tokens = tokenizer.encode("".join(rng.choices(words, k=rng.randint(2, 20))))
    for _ in range(rng.randrange(3)):
        at = rng.randrange(len(tokens))
        tokens[at:at] = [rng.choice([tokenizer.eos_token_id, 3, len(tokenizer) + 5])] * rng.choice([1, 20])
    return tokens


def test_prompt_and_answer_spell_the_whole_wherever_they_meet(tokenizer):
    codec, rng = Codec(tokenizer), random.Random(0)
    for _ in range(60):
        tokens = sentence(tokenizer, rng, WORDS[:-1])
        whole = spelled(tokenizer, tokens)
        for cut in range(1, len(tokens)):
            # All that the prompt finishes, though the tokenizer may lose it to one unfinished character.
            prompt = max((spelled(tokenizer, tokens[:end]).rstrip("\ufffd") for end in range(cut + 1)), key=len)
            assert prompt + codec.answer(tokens[:cut], tokens[cut:]) == whole


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_an_answer_that_is_cut_inside_a_character_keeps_those_before(make):
    tokenizer = make()
    codec, prompt, tokens = Codec(tokenizer), tokenizer.encode("a日"), tokenizer.encode("a日\n𓀀𓀁")
    texts = [codec.answer(prompt, tokens[len(prompt) : end]) for end in range(len(prompt) + 1, len(tokens) + 1)]
    assert [text.rstrip("\ufffd") for text in texts] == ["\n"] * 4 + ["\n𓀀"] * 4 + ["\n𓀀𓀁"]
    assert [text.endswith("\ufffd") for text in texts] == [False, True, True, True] * 2 + [False]


def test_a_prompt_keeps_its_own_replacement_characters(tokenizer):
    prompt, tokens = tokenizer.encode("a\ufffd\ufffd"), tokenizer.encode("a\ufffd\ufffd the")
    assert Codec(tokenizer).answer(prompt, tokens[len(prompt) :]) == " the"


@pytest.mark.parametrize("stops", STOPS)
def test_streams_and_stops_agree_with_the_whole_answer_on_any_tokens(tokenizer, stops):
    codec, rng = Codec(tokenizer), random.Random(1)
    for _ in range(25):
        tokens = [token for token in sentence(tokenizer, rng, WORDS) if rng.random() < 0.9] + [tokenizer.encode("b")[1]]
        cut = rng.randrange(len(tokens))
        prompt, tokens = [1, *tokens[:cut]], tokens[cut:]
        watcher, stream, shown, unread = StopWatcher(codec, prompt, stops), StreamedText(codec, prompt, stops), "", 0
        for count, token in enumerate(tokens, 1):
            text = codec.answer(prompt, tokens[:count])
            stopped = any(stop in text for stop in stops)
            assert watcher.stops_at(token) == stopped
            if stopped or count == len(tokens) or rng.random() < 0.7:
                shown, unread = shown + stream.add(tokens[unread:count]), count
            assert before_stop(text, stops).startswith(shown)
            if stopped:
                break
        assert shown + ("" if stopped else stream.held) == before_stop(text, stops)


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_a_stream_decodes_few_tokens_however_long_a_model_babbles(make):
    tokenizer = make()
    codec, stray_byte = Codec(tokenizer), tokenizer.encode("𓀀")[-1]
    for token in stray_byte, tokenizer.eos_token_id, tokenizer.encode("b")[-1]:
        stream = StreamedText(codec, tokenizer.encode("a"), ())
        shown = "".join(stream.add([token]) for _ in range(200))
        assert len(stream.window) < 32 and shown in (codec.piece(token) * 200, "\ufffd" * 197)


def test_a_stop_may_be_a_special_token_but_not_hold_one(tokenizer):
    codec = Codec(tokenizer)
    assert codec.special_stops([" ", "b b", "𓀀", *SPECIAL[2:]], ROOM) == {2, 3}
    with pytest.raises(ValueError, match="only alone"):
        codec.special_stops(["<|turn|>user"], ROOM)


def test_a_rendered_chat_has_the_tokens_of_its_messages():
    tokenizer, messages = byte_fallback(), [{"role": "user", "content": "the end"}]
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }}<|turn|>{% endfor %}"
    around = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer.backend_tokenizer.post_processor = around
    codec = Codec(tokenizer)
    tokens = Chat(codec, ROOM).encode("chat", messages)
    assert codec.encode("text", tokenizer.apply_chat_template(messages, tokenize=False), ROOM) == tokens
    assert (tokens.count(1), tokens[-1]) == (1, 3)
    for text, count in ("the end", 1), ("<s><s>a", 2), ("a<s>", 2):
        tokens = codec.encode("text", text, ROOM)
        assert (tokens[0], tokens.count(1)) == (1, count)


def test_a_rendered_chat_is_refused_where_its_special_tokens_would_be_plain_text(monkeypatch):
    tokenizer = byte_level()
    encode = tokenizer.encode  # as mistral-common's does
    monkeypatch.setattr(tokenizer, "encode", lambda text, **given: encode(text, split_special_tokens=True, **given))
    with pytest.raises(ValueError, match=r"text begins with <s>.*pass token ids"):
        Codec(tokenizer).encode("text", "<s>[INST]a", ROOM)
    tokenizer.split_special_tokens = True  # which asks for just that
    assert Codec(tokenizer).encode("text", "<s>a", ROOM) == encode("<s>a")


def test_the_engine_keeps_an_answers_first_space():
    tokenizer, model = byte_fallback(), tiny()
    the = tokenizer.convert_tokens_to_ids("▁the")
    model.lm_head.bias = torch.nn.Parameter(torch.eye(len(model.lm_head.weight))[the] * 100)
    with engine_for(model, tokenizer=tokenizer) as engine:
        request = engine.submit("a", 2)
        assert "".join(piece.text for piece in request.stream()) == request.result().text == " the the"
        stopped = engine.submit("a", 2, stop=" the").result()
    assert (stopped.token_ids, stopped.text, stopped.finish_reason) == ([the], "", "stop")


def test_nothing_done_to_the_callers_tokenizer_changes_a_prompt():
    tokenizer, text, done = byte_level(), "the end<|turn|> 日本 ab", threading.Event()
    wanted = tokenizer.encode(text)
    tokenizer(text, truncation=True, max_length=2)

    def use():
        while not done.wait(0.001):
            tokenizer(text, truncation=True, padding="max_length", max_length=4)

    with engine_for(tiny(), tokenizer=tokenizer) as engine:
        assert tokenizer.backend_tokenizer.truncation["max_length"] == 2
        tokenizer.add_tokens(["the end"])
        tokenizer.split_special_tokens, tokenizer.backend_tokenizer.post_processor = True, processors.ByteLevel()
        states, thread = watch_requests(engine), threading.Thread(target=use)
        thread.start()
        try:
            engine.generate([text] * 20, 1)
        finally:
            done.set()
            thread.join(PATIENCE)
    assert [state.add.prompt.tolist() for state in states] == [wanted] * 20


def test_a_tokenizer_that_cannot_be_copied_is_refused():
    tokenizer = byte_level()
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.PreTokenizer.custom(object())
    with pytest.raises(TypeError, match="tokenizer cannot be copied"):
        engine_for(tiny(), tokenizer=tokenizer)
