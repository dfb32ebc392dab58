"""From conversations to requests: the chat template, and the grammar of what must be answered."""

import inspect
import re
import secrets
from collections.abc import Collection, Mapping
from functools import cache, cached_property
from itertools import groupby
from typing import Any

import transformers

from warploom.engine.chat_formats import CALL_FORMATS, HARMONY, LLAMA, THINKING, response_fields
from warploom.engine.conversations import checked_messages, checked_tools, function_of
from warploom.engine.generation_config import read_json
from warploom.engine.grammar import SPACE, Json, OneOf, Part, Regex, Repeat, Until, constraint
from warploom.engine.inputs import InputProcessor
from warploom.engine.reply import ReplyFormat
from warploom.engine.request import RequestState
from warploom.engine.text import Codec
from warploom.runtime.checks import check_flag, choice

# Goes inside a control token that a message spells, so that the tokenizer never sees it whole. Digits survive filters.
_CUT = str(secrets.randbits(128))
_FIRST_STAND_IN = 0xD800  # surrogates, which are in no decoded text
_TAIL = 16  # of a prompt's tokens: enough for a marker and the whitespace after it
_PLAIN = transformers.PreTrainedTokenizerBase
_NOT_OPTIONS = {
    *inspect.signature(_PLAIN.apply_chat_template).parameters,
    *_PLAIN.SPECIAL_TOKENS_ATTRIBUTES,
    "messages",
    "conversations",
}
_PARSED = "Qwen, Llama 3, Mistral, Gemma and gpt-oss"
Tools = dict[str, dict[str, Any]]


def _any_of(words: Collection[str]) -> str:
    """A pattern in the form of a trie, since there may be thousands."""
    if "" in words:
        return ""
    groups = groupby(sorted(words), lambda word: word[0])
    return "(?:" + "|".join(re.escape(first) + _any_of([word[1:] for word in own]) for first, own in groups) + ")"


class Chat:
    """A tokenizer's chat format. Any thread may use it."""

    def __init__(self, codec: Codec, context: int) -> None:
        self.codec, self.context, self.template = codec, context, codec.template
        self.controls = codec.control_tokens()
        spellings = [spelling for spelling in self.controls if len(spelling) > 1]
        # With no template the format is code, which keeps text as text by itself.
        self.spelled = re.compile(f"(?={_any_of(spellings)})(.)" if self.template and spellings else "(?!)(.)", re.S)
        signs = self.template or " ".join(self.controls)
        self.calls = next((each for each in CALL_FORMATS if all(sign in signs for sign in each.signs)), None)
        self.thinking = next(
            (pair for pair in THINKING if any(each in signs or each in self.controls for each in pair)), None
        )
        # The parser must see every token that the format's patterns name, though it is special.
        known = "".join(self.thinking or ()) + (repr(self.calls).replace("\\", "") if self.calls else "")
        markers = [spelling for spelling in spellings if spelling in known]
        self.stand_ins = {marker: chr(_FIRST_STAND_IN + at) for at, marker in enumerate(markers)}
        self.marking = codec.marking({self.controls[marker]: each for marker, each in self.stand_ins.items()})
        self.spellings = {ord(each): marker for marker, each in self.stand_ins.items()}
        self.shown = {at: name * len(codec.visible([self.controls[name]])) for at, name in self.spellings.items()}

    def encode(self, name: str, messages: Any, tools: Any = None, template_options: Any = None) -> list[int]:
        """The prompt for the assistant's next turn."""
        return self._encode(name, messages, checked_tools(tools), template_options)

    def _encode(self, name: str, messages: Any, tools: Tools, options: Any) -> list[int]:
        messages, options = checked_messages(name, messages, self.template), {} if options is None else options
        if not isinstance(options, Mapping):
            raise TypeError(f"template_options must be a mapping, not {type(options).__name__}")
        if taken := _NOT_OPTIONS.intersection(options):
            raise ValueError(f"template_options cannot set {min(taken)}")
        if self.template and "reasoning_effort" in options and "reasoning_effort" not in self.template:
            raise ValueError("reasoning_effort is given, but the model's chat template ignores it")
        if (tools or any("tool_calls" in each or each["role"] == "tool" for each in messages)) and not self._has_tools:
            subject = "tools are given" if tools else f"{name} holds tool calls or their results"
            raise ValueError(f"{subject}, but the model's chat template ignores tools")
        if self.template and "tool_calls" not in self.template and any("tool_calls" in each for each in messages):
            raise ValueError(f"{name} holds tool_calls, which the model's chat template ignores: put them in content")
        given = {"tools": [{"type": "function", "function": each} for each in tools.values()]} if tools else {}
        try:
            messages, given = self._cut(name, messages), self._cut("tools", given)
            given |= self._cut("template_options", options)
        except RecursionError:
            raise ValueError(f"{name}, tools or template_options is nested too deeply") from None
        if not self.template:
            return self.codec.apply_template(name, messages, return_dict=False, **given)
        text = self.codec.apply_template(name, messages, tokenize=False, **given)
        return self.codec.encode_pieces(name, text.split(_CUT), self.context)

    def _cut(self, name: str, value: Any) -> Any:
        if isinstance(value, str):
            self.codec.check(name, value, self.context)
            return self.spelled.sub(rf"\g<1>{_CUT}", value)
        if isinstance(value, Mapping):
            return {self._cut(name, key): self._cut(name, each) for key, each in value.items()}
        return [self._cut(name, each) for each in value] if isinstance(value, list | tuple) else value

    @cached_property
    def _has_tools(self) -> bool:
        if not self.template:
            return True
        tools = [{"type": "function", "function": each} for each in checked_tools([{"name": "a_probe"}]).values()]
        return "a_probe" in self.codec.apply_template(
            "tools", [{"role": "user", "content": "?"}], tools=tools, tokenize=False
        )

    def requests(
        self,
        inputs: InputProcessor,
        conversations: Mapping[str, Any],
        *,
        tools: Any = None,
        tool_choice: Any = "auto",
        parallel_tool_calls: Any = True,
        template_options: Any = None,
        json_schema: Any = None,
        regex: Any = None,
        **options: Any,
    ) -> list[RequestState]:
        """conversations: by what an error should call them. The options are those of `Engine.chat`."""
        check_flag("parallel_tool_calls", parallel_tool_calls)
        offered = checked_tools(tools)
        allowed, required = _chosen(offered, tool_choice)
        offered = offered if allowed else {}
        prompts = {name: self._encode(name, each, offered, template_options) for name, each in conversations.items()}
        if offered and not self.calls:
            raise ValueError(f"tools are given, but this model's calls cannot be parsed: only those of {_PARSED} can")
        parallel = parallel_tool_calls and not isinstance(tool_choice, Mapping)
        schema = constraint(json_schema, regex)
        answer = self._answer(schema, allowed, required, parallel)
        subject = "tools" if required or schema is None else schema.name
        fields = response_fields(self.calls, self.thinking, bool(allowed), self.stand_ins)

        @cache
        def grammar(opened: bool, closed: bool) -> str | None:
            if answer is None:
                return None
            return inputs.grammars.compile(subject, answer if closed else [self._reasoning(opened), answer])

        requests = []
        for plain in inputs.requests(prompts, **options):
            tail = self.marking.decode(self.marking.visible(plain.add.prompt[-_TAIL:])).rstrip()
            opened, closed = [tail.endswith(self._marked(each)) for each in self.thinking or ()] or [False, False]
            add = plain.add._replace(grammar=grammar(opened, closed))
            prefix = self._marked(self.thinking[0]) if self.thinking and opened else ""
            reply = ReplyFormat(fields, prefix, self.spellings, self.shown, self.calls, allowed, parallel)
            requests.append(RequestState(add, self.marking, tuple(map(self._marked, plain.stops)), reply))
        return requests

    def _marked(self, text: str) -> str:
        for marker, stand_in in self.stand_ins.items():
            text = text.replace(marker, stand_in)
        return text

    def _reasoning(self, opened: bool) -> Part:
        """What may come before the answer."""
        if self.calls is HARMONY:
            return OneOf([["<|channel|>analysis<|message|>", Until("<|end|>"), "<|start|>assistant"], []])
        if not self.thinking:
            return []
        rest: list[Part] = [Until(self.thinking[1]), SPACE]
        return rest if opened else OneOf([[self.thinking[0], *rest], []])

    def _answer(self, schema: Part | None, tools: Tools, required: bool, parallel: bool) -> Part | None:
        """None if it may be anything."""
        if schema is None and not required and not any(tool.get("strict") for tool in tools.values()):
            return None
        # Any text, in which no marker can be. Llama's calls have no marker but their brace.
        free = Regex("tools", r"\s*(?:[^\s{](?s:.*))?" if self.calls is LLAMA else "(?s:.*)")
        text: Part = ["<|channel|>final<|message|>" if self.calls is HARMONY else [], schema or free]
        if not (tools and self.calls):
            return text
        before, between, after = self.calls.forced
        call = OneOf(
            [
                [before + name + between, Json(f"tools: the parameters of {name}", tool["parameters"]), after]
                for name, tool in tools.items()
            ]
        )
        calls: Part = [call, OneOf([Repeat([SPACE, call]), []])] if parallel and self.calls.parallel else call
        if required:
            return calls
        if not (schema or self.calls is LLAMA or before.startswith(tuple(self.stand_ins))):
            raise ValueError("strict tools need tool_choice='required' here, as no token marks this model's calls")
        return OneOf([text, calls if schema or self.calls in (HARMONY, LLAMA) else [free, calls]])


def find_chat(codec: Codec, context: int) -> Chat | None:
    """A multimodal model's template may be only its processor's, as in Mistral Small 3.1."""
    if codec.name and not codec.chats:
        codec.template = read_json(codec.name, codec.revision, "chat_template.json").get("chat_template")
    return Chat(codec, context) if codec.chats else None


def _chosen(tools: Tools, tool_choice: Any) -> tuple[Tools, bool]:
    """The tools that may be called, and whether one must be."""
    if isinstance(tool_choice, Mapping):
        if (name := function_of("tool_choice", tool_choice)["name"]) not in tools:
            raise ValueError(f"tool_choice names {name}, which is not among the tools")
        return {name: tools[name]}, True
    choice("tool_choice", "auto" if tool_choice is None else tool_choice, ("auto", "none", "required"))
    if tool_choice == "required" and not tools:
        raise ValueError("tool_choice is 'required', but there are no tools")
    return {} if tool_choice == "none" else tools, tool_choice == "required"
