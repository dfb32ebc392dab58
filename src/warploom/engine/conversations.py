"""From messages and tools, as OpenAI's API spells them, to what chat templates expect."""

import json
import re
from collections.abc import Mapping
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from warploom.engine.inputs import listed
from warploom.runtime.checks import choice

_ROLES = "system", "developer", "user", "assistant", "tool"
_UNSUPPORTED = "audio", "function_call", "prefix", "refusal"  # in a message, whose template would drop them
_TOOL_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)


def _given(name: str, value: Any) -> dict[str, Any]:
    """Without the nulls, since templates ask only whether a key is there."""
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a mapping, not {type(value).__name__}")
    return {key: each for key, each in value.items() if each is not None}


def _string(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    return value


def _text(name: str, content: Any) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for at, part in enumerate(listed(name, content, "text parts, or a string")):
        if (kind := _given(f"{name}[{at}]", part).get("type")) != "text":
            raise ValueError(f"{name}[{at}] has the type {kind!r}, but only text is supported")
        texts.append(_string(f"{name}[{at}].text", part.get("text")))
    return "\n".join(texts)


def function_of(name: str, value: Any) -> dict[str, Any]:
    """Of a tool, a call or a choice of tool. It may be bare, or inside {"type": "function", "function": ...}."""
    outer = _given(name, value._asdict() if hasattr(value, "_asdict") else value)
    if outer.get("type", "function") != "function":
        raise ValueError(f"{name} has the type {outer['type']!r}, but only functions are supported")
    function = _given(f"{name}.function", outer.get("function", outer))
    if not _TOOL_NAME.fullmatch(_string(f"the name of {name}", function.get("name"))):
        raise ValueError(f"the name of {name} must be 1 to 128 letters, digits, underscores, dots and hyphens")
    return function | ({"id": outer["id"]} if "id" in outer else {})


def _call(name: str, value: Any) -> dict[str, Any]:
    function = function_of(name, value)
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the arguments of {name} are not JSON: {error}") from None
    if not isinstance(arguments, Mapping):
        raise TypeError(f"the arguments of {name} must be an object, not {type(arguments).__name__}")
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return call | ({"id": function["id"]} if "id" in function else {})


def _message(name: str, value: Any, template: str) -> dict[str, Any]:
    message = _given(name, value)
    if key := next(filter(message.get, _UNSUPPORTED), None):
        raise ValueError(f"{name}.{key} is not supported")
    choice(f"{name}.role", role := _string(f"{name}.role", message.get("role")), _ROLES)
    if role == "developer" and not re.search("['\"]developer['\"]", template):
        message["role"] = "system"
    message["content"] = _text(f"{name}.content", message.get("content", "" if role == "assistant" else None))
    if calls := listed(f"{name}.tool_calls", message.pop("tool_calls", ()), "calls"):
        message["tool_calls"] = [_call(f"{name}.tool_calls[{at}]", call) for at, call in enumerate(calls)]
    if reasoning := _string(f"{name}.reasoning", message.get("reasoning", message.get("reasoning_content", ""))):
        message["reasoning"] = message["reasoning_content"] = reasoning
        if not (calls and message["content"]):  # gpt-oss's name for it, whose template refuses all three together
            message["thinking"] = reasoning
    return message


def checked_messages(name: str, messages: Any, template: str) -> list[dict[str, Any]]:
    if not (given := listed(name, messages, "messages")):
        raise ValueError(f"{name} is empty")
    return [_message(f"{name}[{at}]", message, template) for at, message in enumerate(given)]


def checked_tools(tools: Any) -> dict[str, dict[str, Any]]:
    """Each one's function, by its name."""
    functions = {}
    for at, tool in enumerate(listed("tools", () if tools is None else tools, "tools")):
        try:
            tool = get_json_schema(tool) if callable(tool) else tool
        except Exception as error:  # its classes have no common base
            raise ValueError(f"tools[{at}] cannot be described: {error}") from error
        function = function_of(f"tools[{at}]", tool)
        _string(f"the description of tools[{at}]", function.setdefault("description", ""))
        parameters = function.get("parameters") or {"type": "object", "properties": {}, "additionalProperties": False}
        if _given(f"the parameters of tools[{at}]", parameters).get("type", "object") != "object":
            raise ValueError(f"the parameters of tools[{at}] must be the schema of an object")
        if function["name"] in functions:
            raise ValueError(f"tools has two that are called {function['name']}")
        functions[function["name"]] = function | {"parameters": {"type": "object", **parameters}}
    return functions
