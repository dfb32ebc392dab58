"""How each family marks its reasoning and its tool calls. The patterns are for Transformers' response parser."""

import re
from dataclasses import dataclass
from typing import Any

GAP = r"\s{0,8}"  # around a marker, which belongs to no part. Bounded, or a long run would take quadratic time.
THINKING = ("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")
_NAME = r"(?P<name>[\w.-]+)"


@dataclass(frozen=True)
class CallFormat:
    signs: tuple[str, ...]  # a chat template that has all of them uses this format
    opening: str  # a pattern, where calls begin
    closing: str  # the marker that ends them, if it is not the end of the answer
    before_json: str  # a pattern. Unless it captures a name, the JSON has the name as well as the arguments.
    forced: tuple[str, str, str]  # what a grammar writes before the name, between that and the arguments, and after
    parallel: bool = True  # whether `forced` may be repeated
    native: str = ""  # a pattern for a whole call whose arguments are not JSON ...
    arguments: Any = None  # ... and the parser's field for those


def _gemma(opening: str, closing: str, quote: str) -> CallFormat:
    call = rf"\s*{re.escape(opening)}call:{_NAME}"
    return CallFormat(
        signs=(opening, quote),
        opening=GAP + re.escape(opening),
        closing=closing,
        before_json=call,
        forced=(f"{opening}call:", "", closing),
        native=rf"{call}(?P<arguments>\{{.*\}})\s*{re.escape(closing)}",
        arguments={"content": "json", "content_args": {"unquoted_keys": True, "string_delims": [[quote, quote]]}},
    )


def _mistral(signs: tuple[str, ...], forced: tuple[str, str, str], parallel: bool) -> CallFormat:
    before = rf"\s*\[TOOL_CALLS\]\s*(?:{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\])?"
    return CallFormat(signs, GAP + r"\[TOOL_CALLS\]", "", before, forced, parallel)


# gpt-oss's answer is a series of messages. Each one's header has its channel, and for a call a recipient.
_HEADER = r"(?:(?!<\|message\|>).)*"
_PLAIN_HEADER = r"(?:(?!<\|message\|>|to=|analysis).)*"
HARMONY = CallFormat(
    signs=("<|channel|>", "<|message|>"),
    opening=rf"to={_HEADER}<\|message\|>",
    closing="<|end|>",
    before_json=rf"to=functions\.{_NAME}{_HEADER}<\|message\|>",
    forced=("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", ""),
    parallel=False,
)
HARMONY_OPENINGS = {
    "reasoning": rf"\G{_PLAIN_HEADER}analysis{_PLAIN_HEADER}<\|message\|>",
    "text": rf"\G{_PLAIN_HEADER}<\|message\|>",
    "calls": rf"\G(?:(?!<\|message\|>|to=).)*(?P<opening>{HARMONY.opening})",
}
LLAMA = CallFormat(  # nothing need mark a call, so it must be the whole answer
    signs=("<|start_header_id|>", '"parameters": '),
    opening=rf'\A{GAP}(?:<\|python_tag\|>)?{GAP}\{{{GAP}"(?:name|type)"',
    closing="",
    before_json=r"\s*(?:<\|python_tag\|>)?",
    forced=('{"name": "', '", "parameters": ', "}"),
    parallel=False,
)
_XML_CALL = rf"\s*<tool_call>\s*<function={_NAME}>"
_XML_PARAMETER = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))"
CALL_FORMATS = (
    HARMONY,
    CallFormat(  # Qwen3-Coder and Qwen3.5
        signs=("<tool_call>", "<function="),
        opening=GAP + "<tool_call>",
        closing="</tool_call>",
        before_json=_XML_CALL,
        forced=("<tool_call>\n<function=", ">\n", "\n</function>\n</tool_call>"),
        native=rf"{_XML_CALL}\s*(?P<arguments>(?:<parameter=.*</parameter>)?)\s*</function>\s*</tool_call>",
        arguments={"content": "xml-inline", "content_args": {"tag_pattern": _XML_PARAMETER}},
    ),
    CallFormat(  # Qwen2.5 and Qwen3
        signs=("<tool_call>", '"arguments'),
        opening=GAP + "<tool_call>",
        closing="</tool_call>",
        before_json=r"\s*<tool_call>",
        forced=('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>"),
    ),
    _mistral(("[TOOL_CALLS]", "[ARGS]"), ("[TOOL_CALLS]", "[ARGS]", ""), parallel=True),
    _mistral(("[TOOL_CALLS]",), ('[TOOL_CALLS][{"name": "', '", "arguments": ', "}]"), parallel=False),
    _gemma("<|tool_call>", "<tool_call|>", '<|"|>'),
    _gemma("<start_function_call>", "<end_function_call>", "<escape>"),  # FunctionGemma
    LLAMA,
)


def response_fields(
    calls: CallFormat | None, thinking: tuple[str, str] | None, tools: bool, stand_ins: dict[str, str]
) -> dict[str, Any]:
    """The fields of a response template. Calls are left as text, since the parser cannot go on after a bad one.

    stand_ins: the character that the parser sees for each marker that is a token.
    """
    fields: dict[str, Any] = {"text": {}}
    if calls is HARMONY:
        end = re.escape(HARMONY.closing)
        fields = {name: {"open_pattern": opening, "close_pattern": end} for name, opening in HARMONY_OPENINGS.items()}
    elif calls and tools:
        fields["calls"] = {"open_pattern": f"(?P<opening>{calls.opening})"}
        if calls.closing:
            fields["calls"]["close_pattern"] = f"(?<={re.escape(calls.closing)}){GAP}"
    if thinking:
        opening, closing = (GAP + re.escape(marker) + GAP for marker in thinking)
        start = "" if thinking[0].startswith(tuple(stand_ins)) else r"\A"  # later, mere letters are only a mention
        fields["reasoning"] = {"open_pattern": start + opening, "close_pattern": closing}
    if "calls" in fields:
        fields["calls"] |= {"transform": ["{opening}", "{content}"], "content_args": {"strip": False}}
    for field in fields.values():
        for key in field.keys() & {"open_pattern", "close_pattern"}:
            for marker, stand_in in stand_ins.items():
                field[key] = field[key].replace(re.escape(marker), stand_in)
    return fields
