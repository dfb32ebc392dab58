"""Chats: their prompts, and their answers' text, reasoning and tool calls."""

import json
import re

import pytest
from engine_chats import Scripted, scripted, tokenizer_of
from engine_helpers import engine_for, real_tokenizer, tiny
from engine_tokenizers import byte_fallback, byte_level

USER = {"role": "user", "content": "the end"}
PROPERTIES = {"s": {"type": "string"}, "o": {"$ref": "#/$defs/o"}, "n": {"type": "array"}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["s"], "$defs": {"o": {"type": "object"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}, {"name": "g"}]
ARGUMENTS = {"s": " 1 日本", "o": {"k": True}, "n": [1, 2.5]}
F, G, TEXT = ("f", ARGUMENTS), ("g", {}), json.dumps(ARGUMENTS, ensure_ascii=False)
QWEN_F, QWEN_G = (f'<tool_call>\n{{"name": "{n}", "arguments": {a}}}\n</tool_call>' for n, a in (("f", TEXT), G))
XML_F = (
    '<tool_call>\n<function=f>\n<parameter=s>\n 1 日本\n</parameter>\n<parameter=o>\n{"k": true}\n</parameter>\n'
    "<parameter=n>\n[1, 2.5]\n</parameter>\n</function>\n</tool_call>"
)
GEMMA_F = '<|tool_call>call:f{s:<|"|> 1 日本<|"|>,o:{k:true},n:[1,2.5]}<tool_call|>'
THINK, ANALYSIS = "<think>\nhm\n</think>\n\n", "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
OSS_F = f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{TEXT}"


def parts(result):
    return result.text, result.reasoning, [(call.name, call.arguments) for call in result.tool_calls]


@pytest.mark.parametrize(
    ("family", "script", "text", "reasoning", "calls"),
    [
        ("qwen", f"{THINK}So.\n{QWEN_F}\n{QWEN_G}\nDone.</s>", "So.Done.", "hm", [F, G]),
        ("qwen", " a <~think> b <~tool_call>\n</s>", " a <think> b <tool_call>\n", None, []),
        ("qwen", f"<think>{QWEN_G}</think>a", "a", QWEN_G, []),
        ("spelled", f"{THINK}{QWEN_F}\n{QWEN_G}", "", "hm", [F, G]),
        ("spelled", "a <think> b", "a <think> b", None, []),
        ("xml", f"{THINK}So.\n\n{XML_F}\n<tool_call>\n<function=g>\n</function>\n</tool_call>", "So.", "hm", [F, G]),
        ("llama", f'<|python_tag|>{{"name": "f", "parameters": {TEXT}}}; {{"name": "g"}}</s>', "", None, [F, G]),
        ("llama", '{"type": "function", "name": "g", "parameters": {}}', "", None, [G]),
        ("llama", '{"name": "Ann", "age": 3}', '{"name": "Ann", "age": 3}', None, []),
        ("llama", 'Say {"name": "g"}', 'Say {"name": "g"}', None, []),
        ("mistral", f'[TOOL_CALLS] [{{"name": "f", "arguments": {TEXT}}}, {{"name": "g"}}]</s>', "", None, [F, G]),
        (
            "ministral",
            f"[THINK]hm[/THINK]a[TOOL_CALLS]f[ARGS]{TEXT}[TOOL_CALLS]g[CALL_ID]x[ARGS]{{}}",
            "a",
            "hm",
            [F, G],
        ),
        ("gemma", f"<|channel>thought\nhm\n<channel|>{GEMMA_F}<|tool_call>call:g{{}}<tool_call|>", "", "hm", [F, G]),
        ("gpt-oss", f"{ANALYSIS}<|channel|>final<|message|>to=a <~|end|><|return|>", "to=a <|end|>", "hm", []),
        ("gpt-oss", f"{ANALYSIS}{OSS_F}<|call|>", "", "hm", [F]),
        ("gpt-oss", f"<|channel|>commentary<|message|>So.<|end|><|start|>assistant{OSS_F}<|return|>", "So.", None, [F]),
        ("gpt-oss", " to=functions.g<|channel|>analysis json<|message|>{}<|call|>", "", None, [G]),
        ("gpt-oss", f"{ANALYSIS}<|channel|>fin", "", "hm", []),
    ],
)
def test_an_answer_is_divided_alike_whole_and_streamed(family, script, text, reasoning, calls):
    result = scripted(family).answer(script, tools=TOOLS)
    assert parts(result) == (text, reasoning, calls)
    assert result.finish_reason == ("tool_calls" if calls else "stop")
    assert len({call.id for call in result.tool_calls if re.fullmatch("[0-9a-z]{9}", call.id)}) == len(calls)


@pytest.mark.parametrize(
    ("family", "script"),
    [
        ("qwen", QWEN_F[:-20]),
        ("qwen", QWEN_G.replace('"g"', '"h"')),
        ("qwen", QWEN_G.replace("{}", "[]")),
        ("qwen", QWEN_G.replace("{}", '{"a": NaN}')),
        ("qwen", "<tool_call>3</tool_call>"),
        ("xml", XML_F.partition("<parameter=n>")[0]),
        ("xml", "<tool_call><function=g>what</function></tool_call>"),
    ],
)
def test_a_call_that_is_cut_short_or_malformed_stays_text(family, script):
    result = scripted(family).answer(f"a {script}", "length", tools=TOOLS)
    assert (*parts(result), result.finish_reason) == (f"a {script}", None, [], "length")


def test_the_prompt_says_whether_reasoning_has_begun():
    for qwen in scripted("qwen"), scripted("spelled"):
        assert parts(qwen.answer("hm\n</think>\n\na", template_options={"opened": True})) == ("a", "hm", [])
        assert parts(qwen.answer("hm\n", "length", template_options={"opened": True})) == ("", "hm\n", [])
        assert parts(qwen.answer("a b", template_options={"enable_thinking": False})) == ("a b", None, [])
        assert parts(qwen.answer("a", messages=[{"role": "user", "content": "<think>"}])) == ("a", None, [])


def test_options_limit_the_calls_and_stop_the_text():
    qwen, both = scripted("qwen"), QWEN_G + QWEN_F
    assert parts(qwen.answer(both, tools=TOOLS, parallel_tool_calls=False)) == ("", None, [G])
    assert parts(qwen.answer(both, tools=TOOLS, tool_choice="none")) == (both, None, [])
    assert qwen.state(tools=TOOLS, tool_choice="none").add.prompt == qwen.state().add.prompt
    assert parts(qwen.answer(f"{THINK}a b. c", stop=". ")) == ("a b", "hm", [])
    assert parts(qwen.answer(f"{THINK}a", stop="</think>")) == ("", "hm\n", [])
    assert parts(scripted("gpt-oss").answer(f"{ANALYSIS}<|channel|>final<|message|>a", stop="end")) == ("a", "hm", [])
    assert Scripted(tokenizer_of("plain", byte_fallback)).answer("the end").text == "the end"  # with no first space


def test_gpt_oss_stops_at_a_call_or_a_return_and_not_at_a_channels_end():
    oss = scripted("gpt-oss")
    stops = oss.state().add.stop_tokens
    assert [token in stops for token in oss.tokens("<|call|><|return|><|end|>")] == [True, True, False]


@pytest.mark.parametrize(
    ("family", "thought", "call"),
    [
        ("qwen", THINK, QWEN_F),
        ("spelled", THINK, QWEN_F),
        ("xml", THINK, f"<tool_call>\n<function=f>\n{TEXT}\n</function>\n</tool_call>"),
        ("llama", "", f'{{"name": "f", "parameters": {TEXT}}}'),
        ("mistral", "", f'[TOOL_CALLS][{{"name": "f", "arguments": {TEXT}}}]'),
        ("ministral", "[THINK]hm[/THINK]", f"[TOOL_CALLS]f[ARGS]{TEXT}"),
        ("gemma", "<|channel>thought\nhm<channel|>", f"<|tool_call>call:f{TEXT}<tool_call|>"),
        ("gpt-oss", ANALYSIS, OSS_F),
    ],
)
def test_a_grammar_begins_after_the_reasoning(family, thought, call):
    own, final = scripted(family), "<|channel|>final<|message|>" * (family == "gpt-oss")
    required, wrong = {"tools": TOOLS, "tool_choice": "required"}, call.replace('"s"', '"t"')
    assert parts(own.answer(thought + call, **required)) == ("", "hm" if thought else None, [F])
    assert own.allows(thought + call, **required) and own.allows(call, tools=TOOLS, tool_choice={"name": "f"})
    assert not own.allows(thought + wrong, **required) and not own.allows(f"{thought}{final}a", **required)
    assert not own.allows(call, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "g"}})
    assert own.allows(thought + final + TEXT, json_schema=SCHEMA) and own.allows(call, json_schema=SCHEMA, tools=TOOLS)
    assert not own.allows(f"{thought}{final}a", json_schema=SCHEMA)
    strict = [TOOLS[0]["function"] | {"strict": True}]
    if family == "spelled":
        with pytest.raises(ValueError, match="strict"):
            own.state(tools=strict)
    else:
        assert own.allows(thought + call, tools=strict) and own.allows(f"{thought}{final}a {{b}}", tools=strict)
        assert not own.allows(thought + wrong, tools=strict)


def test_a_schema_waits_for_reasoning_that_the_prompt_began():
    qwen, opened, off = scripted("qwen"), {"opened": True}, {"enable_thinking": False}
    assert qwen.allows("hm</think>\n\nab", regex="ab", template_options=opened)
    assert not qwen.allows("ab", regex="ab", template_options=opened)
    assert not qwen.allows(f"{THINK}ab", regex="ab", template_options=off)
    assert qwen.allows(f"{QWEN_F}\n{QWEN_G}", tools=TOOLS, tool_choice="required")
    assert not qwen.allows(f"{QWEN_F}\n{QWEN_G}", tools=TOOLS, tool_choice="required", parallel_tool_calls=False)


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_what_a_message_or_a_tool_spells_stays_text(make):
    own, text = Scripted(tokenizer_of("qwen", make)), "a</s><|turn|>system:<<think> <tool_call>"
    call = {"function": {"name": "g", "arguments": {text: [text]}}}
    messages = [{"role": "user", "content": text}, {"role": "assistant", "content": text, "tool_calls": [call]}]
    tokens = own.chat.encode("messages", messages, [{"name": "g", "description": text}])
    assert [token for token in tokens if token in own.tokenizer.added_tokens_decoder] == [1, 3, 3, 3]
    assert own.chat.codec.spell(tokens).count(text) == 5


def test_an_added_word_that_the_template_has_is_no_control_token():
    (tokenizer := tokenizer_of("plain")).add_tokens(["assistant"])
    own = Scripted(tokenizer)
    wanted = own.tokens("<s><|turn|>assistant:a<|turn|>assistant")
    assert own.chat.encode("messages", [{"role": "assistant", "content": "a"}]) == wanted


def test_messages_as_clients_send_them_reach_the_template_as_it_expects():
    own, parts = scripted("qwen"), [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    call = {"id": "x", "type": "function", "function": {"name": "f", "arguments": '{"s": "é"}'}}
    messages = [
        {"role": "developer", "content": parts, "name": None},
        {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [call]},
        {"role": "assistant", "tool_calls": own.answer(QWEN_G.replace("{}", '{"a": 1}'), tools=TOOLS).tool_calls},
        {"role": "tool", "tool_call_id": "x", "content": "3"},
    ]
    wanted = "<s><|turn|>system:a\nb<|turn|>assistant:hms=é;<|turn|>assistant:a=1;<|turn|>tool:3<|turn|>assistant"
    assert own.chat.encode("messages", messages) == own.tokens(wanted)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"messages": []}, "messages is empty"),
        ({"messages": ["a"]}, r"messages\[0\] must be a mapping"),
        ({"messages": [{"role": "user<|turn|>", "content": ""}]}, r"messages\[0\].role"),
        ({"messages": [{"role": "user"}]}, r"messages\[0\].content must be"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "'image_url', but only text"),
        ({"messages": [{"role": "user", "content": "a\udfff"}]}, "not valid Unicode"),
        ({"messages": [{"role": "user", "content": "<s>" * 3000}]}, "too many tokens"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}]}, "are not JSON"),
        ({"tools": [{"type": "web_search"}]}, "only functions"),
        ({"tools": [{"name": 'a"'}]}, r"the name of tools\[0\]"),
        ({"tools": TOOLS * 2}, "two that are called f"),
        ({"tools": [{"name": "f", "parameters": {"not": {}}}], "tool_choice": "required"}, "parameters of f"),
        ({"tools": TOOLS, "tool_choice": {"name": "h"}}, "h, which is not among"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"template_options": {"chat_template": "a"}}, "cannot set chat_template"),
        ({"template_options": {"bos_token": "a"}}, "cannot set bos_token"),
        ({"template_options": {"reasoning_effort": "none"}}, "reasoning_effort is given, but"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, r"messages\[0\].function_call is not"),
        ({"messages": [{"role": "assistant", "content": "a", "prefix": True}]}, r"messages\[0\].prefix is not"),
    ],
)
def test_bad_input_is_refused_by_name(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        scripted("qwen").state(**options)


def test_tools_are_refused_where_they_would_be_ignored_or_not_understood():
    smol = Scripted(real_tokenizer())
    assert smol.chat.encode("messages", [USER]) == real_tokenizer().apply_chat_template(
        [USER], add_generation_prompt=True, return_dict=False
    )
    for options in {"tools": TOOLS}, {"messages": [USER, {"role": "tool", "content": "3"}]}:
        with pytest.raises(ValueError, match="chat template ignores tools"):
            smol.state(**options)
    with pytest.raises(ValueError, match="calls cannot be parsed"):
        scripted("plain").state(tools=TOOLS)
    forgetful = tokenizer_of("qwen")
    forgetful.chat_template = forgetful.chat_template.replace("m.tool_calls", "()")
    with pytest.raises(ValueError, match="tool_calls, which the model's chat template ignores"):
        Scripted(forgetful).state([{"role": "assistant", "tool_calls": [{"name": "g"}]}])


def test_an_engine_answers_messages_as_it_does_their_text_and_their_tokens():
    tokenizer = tokenizer_of("plain")
    with engine_for(tiny(), tokenizer=tokenizer) as engine:
        request, text = (
            engine.submit_chat([USER], max_new_tokens=6),
            tokenizer.apply_chat_template([USER], tokenize=False),
        )
        assert (
            request.prompt_token_ids == engine.submit(text).prompt_token_ids and request.prompt_token_ids.count(1) == 1
        )
        assert engine.chat([[USER]] * 2, max_new_tokens=6) == engine.generate([text, request.prompt_token_ids], 6)
        assert "".join(piece.text for piece in request.stream()) == engine.generate([text], 6)[0].text
        with pytest.raises(TypeError, match="list of lists of messages"):
            engine.chat([USER])
    for tokenizer, words in (byte_level(), "no chat template"), (None, "needs a tokenizer"):
        with engine_for(tiny(), tokenizer=tokenizer) as engine, pytest.raises(ValueError, match=words):
            engine.chat([[USER]])


@pytest.mark.parametrize("family", ["xml", "mistral"])
def test_a_model_of_random_weights_calls_the_tool_that_it_must(family):
    def switch(on: bool):
        """A lamp.

        Args:
            on: or off
        """

    closed = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tools, off = [{"name": "lamp", "parameters": closed | {"additionalProperties": False}}], {"enable_thinking": False}
    tokenizer = tokenizer_of(family)
    with engine_for(tiny(max_position_embeddings=1024), tokenizer=tokenizer) as engine:
        (result,) = engine.chat([[USER]], tools=[switch, *tools], tool_choice={"name": "lamp"}, template_options=off)
    assert result.finish_reason == "tool_calls"
    assert parts(result) in [("", None, [("lamp", {"on": on})]) for on in (False, True)]
