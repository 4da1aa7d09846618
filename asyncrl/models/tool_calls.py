"""Parses tool calls from a reply, and writes them as text for chat templates without tool support."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

Message = dict[str, Any]
Tools = Sequence[Mapping[str, Any]]

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
# Special tokens around a bare call, such as Llama's <|python_tag|> and Mistral's [TOOL_CALLS].
_CALL_TOKENS = re.compile(r"\A\s*(<\|\w+\|>|\[[A-Z_]+\])|<\|/?\w+\|>\s*\Z")
_INSTRUCTIONS = (
    "You may call these tools:\n{tools}\n"
    'To call one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>'
)


class ToolCall(Struct, frozen=True):
    name: str
    arguments: dict[str, Any]

    def as_dict(self) -> dict[str, Any]:
        return {"name": self.name, "arguments": self.arguments}


def parse_calls(text: str) -> tuple[str, tuple[ToolCall, ...]]:
    """Returns (text, calls). A call is JSON in <tool_call> tags (Qwen, Hermes) or the whole reply (Llama)."""
    thoughts, end, said = text.rpartition("</think>")
    calls: list[ToolCall] = []

    def take(tagged: re.Match[str]) -> str:
        calls.extend(found := _calls(tagged[1]))
        return "" if found else tagged[0]

    words = _TAGGED.sub(take, said)
    if not calls and (bare := _calls(_CALL_TOKENS.sub("", said), bare=True)):
        words, calls = "", bare
    return ((thoughts + end + words).strip(), tuple(calls)) if calls else (text, ())


def normalise(message: Mapping[str, Any]) -> Message:
    """Converts a message from OpenAI's or a data set's format to the one that chat templates read."""
    plain = {key: value for key, value in dict(message).items() if value is not None}
    content = plain.get("content", "")
    if not isinstance(content, str):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("a message's content must be text")
        content = "".join(part["text"] for part in content)
    if not isinstance(role := plain.get("role"), str):
        raise ValueError("a message must have a role")
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = [_normal_call(dict(call)) for call in calls]
    return plain | {"role": "system" if role == "developer" else role, "content": content}


def calls_of(message: Message) -> tuple[ToolCall, ...]:
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return tuple(ToolCall(function["name"], function["arguments"]) for function in functions)


def function_of(tool: Any) -> Mapping[str, Any]:
    """Returns a tool's name, description and parameters, which OpenAI's format nests under "function"."""
    function = tool.get("function") or tool if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool must be a JSON schema with a name, not {tool!r:.60}")
    return function


def spell_out(messages: Sequence[Message]) -> list[Message]:
    """Rewrites calls and results as plain assistant and user messages."""
    turns: list[Message] = []
    for before, message in zip([{"role": ""}, *messages], messages, strict=False):
        if message["role"] != "tool":
            calls = [f"<tool_call>{_json(call.as_dict())}</tool_call>" for call in calls_of(message)]
            plain = {key: value for key, value in message.items() if key != "tool_calls"}
            turns.append(plain | {"content": "\n".join(filter(None, [message["content"], *calls]))})
            continue
        if before["role"] != "tool":
            turns.append({"role": "user", "content": ""})
        turns[-1]["content"] += f"<tool_response>{message['content']}</tool_response>"
    return turns


def describe_tools(turns: Sequence[Message], tools: Tools) -> list[Message]:
    """Adds the tools, and how to call them, to the system message."""
    instructions = _INSTRUCTIONS.format(tools="\n".join(_json(function_of(tool)) for tool in tools))
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": instructions}, *turns]
    return [turns[0] | {"content": f"{turns[0]['content']}\n\n{instructions}"}, *turns[1:]]


def has_broken_call(text: str) -> bool:
    return "<tool_call>" in parse_calls(text)[0].rpartition("</think>")[2]


def _calls(text: str, *, bare: bool = False) -> list[ToolCall]:
    """Parses calls from JSON. If `bare` (no tags), an object needs arguments as well as a name to count."""
    try:
        found = json.loads(text)
        calls = []
        for each in found if isinstance(found, list) else [found]:
            name, given = each["name"], each.get("arguments", each.get("parameters", None if bare else {}))
            calls.append(ToolCall(name, json.loads(given) if isinstance(given, str) else given))
    except (ValueError, TypeError, LookupError, RecursionError):
        return []
    return calls if all(isinstance(c.name, str) and isinstance(c.arguments, dict) for c in calls) else []


def _normal_call(call: dict[str, Any]) -> dict[str, Any]:
    function = dict(call["function"])
    arguments = function.get("arguments") or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return call | {"function": {"name": function["name"], "arguments": arguments}}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
