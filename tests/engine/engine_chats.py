"""A small tokenizer and chat template in the manner of each family, and answers from a script."""

from functools import cache
from types import SimpleNamespace

import transformers
from engine_helpers import SHAPE
from engine_tokenizers import byte_level

from warploom.engine.chat import Chat
from warploom.engine.inputs import InputProcessor
from warploom.engine.messages import Finished
from warploom.engine.request import Request
from warploom.engine.text import Codec

ROOM = 4096
_TURNS = """{{ bos_token }}{% for tool in tools or () %}{{ tool | tojson }}{% endfor %}
{%- for m in messages %}<|turn|>{{ m.role }}:{{ m.reasoning_content }}{{ m.content }}
{%- for call in m.tool_calls %}{% for key, value in call.function.arguments.items() %}{{ key }}={{ value }};
{%- endfor %}{% endfor %}{% endfor %}<|turn|>assistant"""
_THINKS = "{{ '<think>\n' if opened }}{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}"
_QWEN = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
_HARMONY = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
# What else its template has, its special tokens, and its other added tokens.
FAMILIES = {
    "plain": ("", [], []),
    "qwen": ('{# <tool_call> "arguments" </tool_call> #}' + _THINKS, [], _QWEN),
    "spelled": ('{# <tool_call> "arguments" </tool_call> #}' + _THINKS, [], []),
    "xml": ("{# <tool_call><function= </tool_call> #}" + _THINKS, [], _QWEN),
    "llama": ('{# <|start_header_id|> "parameters": #}', ["<|python_tag|>"], []),
    "mistral": ("{# [TOOL_CALLS] #}", ["[TOOL_CALLS]"], []),
    "ministral": ("{# [TOOL_CALLS][ARGS] #}", ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"], []),
    "gemma": ('{# <|tool_call> <|"|> #}', ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"], []),
    "gpt-oss": ("{# <|channel|><|message|> #}", _HARMONY, []),
}


def tokenizer_of(family, make=byte_level):
    tokenizer, (template, special, added) = make(), FAMILIES[family]
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens(added)
    tokenizer.chat_template = _TURNS + template
    return tokenizer


class Scripted:
    """Requests without a model."""

    def __init__(self, tokenizer):
        config = transformers.LlamaConfig(**SHAPE | {"vocab_size": len(tokenizer) + 3})
        self.tokenizer, self.chat = tokenizer, Chat(Codec(tokenizer), ROOM)
        self.inputs = InputProcessor(config, transformers.GenerationConfig(), self.chat.codec, ROOM, ROOM)

    def state(self, messages=({"role": "user", "content": "a"},), **options):
        return self.chat.requests(self.inputs, {"messages": messages}, **options)[0]

    def tokens(self, script):
        """A ~ keeps apart the letters of what would be one token."""
        return [token for part in script.split("~") for token in self.tokenizer.encode(part, add_special_tokens=False)]

    def answer(self, script, reason="stop", **options):
        """The whole result, having checked that streams of any pace join to it."""
        for pace in 1, 3, ROOM:
            state, tokens, pieces = self.state(**options), self.tokens(script), []
            request = Request(state, SimpleNamespace(cancel=None, check_may_wait=lambda _: None))
            stream = request.stream()
            for start in range(0, len(tokens), pace):
                if not any([state.accept(token) for token in tokens[start : start + pace]]) and not state.stopped:
                    pieces.append(next(stream))
            state.end(Finished(state.add.id, reason), None)
            pieces, whole = [*pieces, *stream], request.result()
            assert "".join(piece.text for piece in pieces) == whole.text
            assert "".join(piece.reasoning or "" for piece in pieces) == (whole.reasoning or "")
            assert [call for piece in pieces for call in piece.tool_calls] == whole.tool_calls
            assert pieces[-1].finish_reason == whole.finish_reason
        return whole

    def allows(self, script, **options):
        """Whether the request's grammar takes it as a whole answer."""
        matcher = self.inputs.grammars.start(self.state(**options).add.grammar).result().matcher.deep_copy()
        return matcher.consume_tokens(self.tokens(script)) and matcher.is_accepting()


@cache
def scripted(family):
    return Scripted(tokenizer_of(family))
