"""A chat's answer as it grows, divided into text, reasoning and tool calls."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser, parse_response

from warploom.engine.chat_formats import CallFormat

_ID_LENGTH = 9  # letters and digits, as Mistral's templates demand
_NO_ANCHOR = {"start_anchor": "\0"}  # no prefix of ours holds an earlier turn
_SPACE = re.compile(r"\s*")


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ReplyFormat:
    """Of one request. In its text each marker is one stand-in character, so text that only spells one stays text."""

    fields: dict[str, Any]  # of the response template
    prefix: str  # what the chat template has written of the answer
    spellings: dict[int, str]  # of the stand-ins
    shown: dict[int, str]  # the same, but nothing for a special token
    calls: CallFormat | None
    tools: dict[str, dict[str, Any]]
    parallel: bool
    salt: bytes = field(default_factory=secrets.token_bytes)  # so that each reader gives a call the same id


def _json_calls(form: CallFormat, text: str) -> Iterator[tuple[str, Any]]:
    before, at = re.compile(form.before_json, re.DOTALL), 0
    after = re.compile(rf"[\s;]*(?:</function>\s*)?(?:{re.escape(form.closing)})?")
    while at < len(text):
        if not (head := before.match(text, at)):
            raise ValueError("not a call")
        value, at = json.JSONDecoder().raw_decode(text, _end(_SPACE, text, head.end()))
        at = _end(after, text, at)
        if name := head.groupdict().get("name"):
            yield name, value
        else:
            for call in value if isinstance(value, list) else [value]:
                # A name beside other keys is data, such as an answer to a schema, and no call.
                bare: Any = {} if set(call) == {"name"} else None
                arguments = call["arguments"] if "arguments" in call else call.get("parameters", bare)
                yield call["name"], json.loads(arguments) if isinstance(arguments, str) else arguments


def _end(optional: re.Pattern[str], text: str, at: int) -> int:
    return found.end() if (found := optional.match(text, at)) else at


def _resolved(schema: Any, root: Mapping[str, Any]) -> Any:
    """The parser casts an argument by its type, but follows no $ref."""
    if not isinstance(schema, Mapping):
        return schema
    if "$ref" in schema:
        _, *path = schema["$ref"].split("/")
        schema = root
        for key in path:
            schema = schema[key]
    return {**schema, "anyOf": [_resolved(each, root) for each in schema.get("anyOf", schema.get("oneOf", ()))]}


def _native_call(form: CallFormat, text: str, tools: Mapping[str, Any]) -> tuple[str, Any]:
    if not (form.native and (found := re.fullmatch(form.native, text, re.DOTALL))):
        raise ValueError("not a call")
    name, root = found["name"], tools[found["name"]]["parameters"]
    types = {key: _resolved(schema, root) for key, schema in root.get("properties", {}).items()}
    tool = {"name": name, "parameters": {"properties": types if form.arguments["content"] != "json" else {}}}
    fields = {"call": form.arguments | {"transform": {"function": {"name": name, "arguments": "{content}"}}}}
    parsed = parse_response(found["arguments"], {**_NO_ANCHOR, "fields": fields}, prefix="", tools=[tool])
    return name, parsed["call"]["function"]["arguments"] if parsed else {}


class Reply:
    """A whole answer and a stream are both built from the parser's events, so the pieces join to the whole."""

    def __init__(self, form: ReplyFormat) -> None:
        self.form, self.calls = form, 0
        self.parser = ResponseParser({**_NO_ANCHOR, "fields": form.fields}, prefix=form.prefix)

    def add(self, marked: str, last: bool) -> tuple[str, str, list[ToolCall]]:
        """The text, the reasoning and the calls that this makes certain."""
        parts, calls = {"text": "", "reasoning": ""}, []
        for event in self.parser.feed(marked) + (self.parser.finalize()[1] if last else []):
            if event["type"] == "region_chunk" and event["field"] in parts:
                parts[event["field"]] += event["text"]
            elif event["type"] == "region_close" and event["field"] == "calls":
                written = "".join(event["value"])
                if not (found := self._read(written.translate(self.form.spellings))):
                    parts["text"] += written
                for name, arguments in found:
                    if self.form.parallel or not self.calls:
                        self.calls += 1
                        digest = hashlib.sha256(self.form.salt + b"%d" % self.calls).hexdigest()
                        calls.append(ToolCall(digest[:_ID_LENGTH], name, arguments))
        return parts["text"].translate(self.form.shown), parts["reasoning"].translate(self.form.shown), calls

    def _read(self, text: str) -> list[tuple[str, Any]]:
        """Nothing, unless it is whole and well formed, and calls only the tools on offer."""
        form, tools = self.form.calls, self.form.tools
        assert form
        try:
            try:
                calls = list(_json_calls(form, text))
            except ValueError:
                calls = [_native_call(form, text, tools)]
            json.dumps(calls, allow_nan=False)
            return calls if all(name in tools and isinstance(arguments, dict) for name, arguments in calls) else []
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):  # the model may write anything
            return []
