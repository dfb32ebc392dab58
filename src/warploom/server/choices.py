"""One choice of a reply in OpenAI's shape: from a whole result, or from each piece of a stream in turn."""

from collections.abc import Sequence
from dataclasses import dataclass

from warploom.engine.logprobs import Logprob
from warploom.engine.request import Result
from warploom.engine.text import Codec, StreamedText
from warploom.server.bodies import Completion, Object
from warploom.server.errors import to_json

_IMPOSSIBLE = -9999.0  # OpenAI's logprob for it, since JSON has no infinity


def _name(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:  # part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class ChatChoice:
    operation, prefix, whole, chunk = "chat", "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, codec: Codec, index: int, streamed: bool) -> None:
        self.codec, self.index, self.streamed = codec, index, streamed
        self.calls = 0

    def opening(self) -> Object:
        """A stream's first delta. OpenAI's client would count twice any logprobs that came with it."""
        return {
            "index": self.index,
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }

    def _token(self, token: int, logprob: float) -> Object:
        spelling = self.codec.token_bytes(token)
        return {"token": _name(spelling), "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(spelling)}

    def _scored(self, entry: Logprob) -> Object:
        top = [self._token(*each) for each in entry.top.items()]
        return self._token(entry.token_id, entry.logprob) | {"top_logprobs": top}

    def render(self, result: Result) -> Object | None:
        """None for a piece with nothing to tell."""
        message: Object = {} if self.streamed else {"role": "assistant", "content": None if result.tool_calls else ""}
        if result.text:
            message["content"] = result.text
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        for call in result.tool_calls:
            function = {"name": call.name, "arguments": to_json(call.arguments)}
            place = {"index": self.calls} if self.streamed else {}
            message.setdefault("tool_calls", []).append(
                place | {"id": call.id, "type": "function", "function": function}
            )
            self.calls += 1
        if not (message or result.logprobs or result.finish_reason):
            return None
        logprobs = {"content": list(map(self._scored, result.logprobs)), "refusal": None} if result.logprobs else None
        key = "delta" if self.streamed else "message"
        return {"index": self.index, key: message, "logprobs": logprobs, "finish_reason": result.finish_reason}


class TextChoice:
    operation, prefix, whole, chunk = "text_completion", "cmpl", "text_completion", "text_completion"

    def __init__(self, codec: Codec, index: int, body: Completion, given: object, prompt: Sequence[int]) -> None:
        """given: the prompt as it was sent."""
        self.codec, self.index, self.body, self.prompt = codec, index, body, prompt
        self.echo = ""
        if body.echo or body.logprobs is not None:
            text = given if isinstance(given, str) else codec.answer([], prompt)
            self.echo = text if body.echo else ""
            self.answer = _Offsets(StreamedText(codec, prompt, ()), len(text))

    def _top(self, entry: Logprob) -> dict[str, float]:
        """With the token itself. Of two that are spelled alike, the likelier stays."""
        top: dict[str, float] = {}
        for token, logprob in (*entry.top.items(), (entry.token_id, entry.logprob)):
            top.setdefault(_name(self.codec.token_bytes(token)), max(logprob, _IMPOSSIBLE))
        return top

    def _logprobs(self, result: Result) -> Object:
        echoed = self.prompt if result.prompt_logprobs else ()
        offsets = _Offsets(StreamedText(self.codec, [], ()), 0).of(echoed) if echoed else []
        entries = [*(result.prompt_logprobs or ()), *(result.logprobs or ())]
        return {
            "tokens": [_name(self.codec.token_bytes(token)) for token in (*echoed, *result.token_ids)],
            "token_logprobs": [entry and max(entry.logprob, _IMPOSSIBLE) for entry in entries],
            "top_logprobs": [entry and self._top(entry) for entry in entries],
            "text_offset": offsets + self.answer.of(result.token_ids),
        }

    def render(self, result: Result) -> Object | None:
        """None for a piece with nothing to tell."""
        text, self.echo = self.echo + (result.text or ""), ""
        logprobs = None if self.body.logprobs is None else self._logprobs(result)
        if not (text or logprobs or result.finish_reason):
            return None
        return {"index": self.index, "text": text, "logprobs": logprobs, "finish_reason": result.finish_reason}


@dataclass
class _Offsets:
    """Where each token begins, in characters from the start of the prompt."""

    text: StreamedText
    length: int

    def of(self, tokens: Sequence[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self.length)
            self.length += len(self.text.add([token]))
        return offsets


Choice = ChatChoice | TextChoice
