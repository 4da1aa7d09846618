"""Messages and tool calls as chat templates read them, and as text for templates without tool support."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from asyncrl.data.image_parts import Part, as_part, parts_of, text_of
from asyncrl.utils.json_depth import check_depth

Message = dict[str, Any]
Tools = Sequence[Mapping[str, Any]]

REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "thinking", "reasoning")  # of a message; clients and templates differ
_INSTRUCTIONS = (
    "You may call these tools:\n{tools}\n"
    'To call one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>'
)


class ToolCall(Struct, frozen=True):
    name: str
    arguments: dict[str, Any]

    def as_dict(self) -> dict[str, Any]:
        return {"name": self.name, "arguments": self.arguments}


def normalise(message: Mapping[str, Any]) -> Message:
    """Converts a message from OpenAI's or a data set's format to the one that chat templates read.

    Its content becomes text or, if it has images, a list of parts.
    """
    plain = {key: value for key, value in dict(message).items() if value is not None}
    content = plain.get("content", "")
    if not isinstance(content, str):
        content = _normal_content(content, plain.get("role"))
    if not isinstance(role := plain.get("role"), str):
        raise ValueError("a message must have a role")
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = [_normal_call(dict(call)) for call in calls]
    if thoughts := [text for key in REASONING_KEYS if isinstance(text := plain.pop(key, None), str)]:
        plain[REASONING] = thoughts[0]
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


def spell_out_lone_results(messages: Sequence[Message]) -> list[Message]:
    """Rewrites the results that follow no call, such as the error for a call that could not be read."""
    turns, was_called = [], False
    for message in messages:
        is_result = message["role"] == "tool"
        was_called = was_called if is_result else "tool_calls" in message
        turns += spell_out([message]) if is_result and not was_called else [message]
    return turns


def describe_tools(turns: Sequence[Message], tools: Tools) -> list[Message]:
    """Adds the tools, and how to call them, to the system message."""
    instructions = _INSTRUCTIONS.format(tools="\n".join(_json(function_of(tool)) for tool in tools))
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": instructions}, *turns]
    return [turns[0] | {"content": f"{turns[0]['content']}\n\n{instructions}"}, *turns[1:]]


def _normal_content(content: Any, role: Any) -> str | list[Part]:
    parts = [*map(as_part, content if isinstance(content, Iterable) else [content])]
    if not all(parts):
        raise ValueError("a message's content must be text or images")
    if not any(part and "image" in part for part in parts):
        return text_of(parts)
    if role == "assistant":
        raise ValueError("an assistant's message cannot hold an image")
    return parts_of(parts)


def _normal_call(call: dict[str, Any]) -> dict[str, Any]:
    function = dict(call["function"])
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        check_depth(arguments.encode(), "the JSON of a tool call's arguments")
        arguments = json.loads(arguments)
    return call | {"function": {"name": function["name"], "arguments": arguments}}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
