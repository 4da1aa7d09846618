"""Renders a conversation with a model's chat template, and makes up for what the template leaves out.

Templates drop tools, calls and system messages without an error, so each is tested on a sample conversation.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from asyncrl.models.reasoning import ends_reasoning, opens_reasoning, split_reasoning, without_markers
from asyncrl.models.tool_calls import (
    REASONING,
    REASONING_KEYS,
    Message,
    ToolCall,
    Tools,
    describe_tools,
    function_of,
    spell_out,
    spell_out_lone_results,
)

_EMPTY_BLOCK = re.compile(r"(<[^<>/\s]+>|\[\w+\])\s*(</[^<>\s]+>\s*|\[/\w+\]\s*)?\Z")  # open or closed
_MARK, _OTHER_MARK = "m7310594", "m2846017"
_USER: Message = {"role": "user", "content": "?"}
_SYSTEM: Message = {"role": "system", "content": _MARK}
_CALL = {"id": "123456789", "type": "function", "function": {"name": _MARK, "arguments": {}}}
_TOOL_USE: list[Message] = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "name": "f", "tool_call_id": _CALL["id"], "content": _OTHER_MARK},
]


def split_prefill(messages: Sequence[Message]) -> tuple[Sequence[Message], str]:
    """Returns the finished turns, and the start of the assistant's turn if the conversation ends with one."""
    last = messages[-1]
    if last["role"] == "assistant" and last.get("prefix", "tool_calls" not in last):
        return messages[:-1], last["content"]
    return messages, ""


class Template:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._native_tools = lru_cache(maxsize=256)(self._find_native_tools)

    def render(self, messages: Sequence[Message], tools: Tools) -> str:
        """Ends with the generation prompt, or with the prefill. With no template, joins the contents."""
        messages, prefill = split_prefill(messages)
        if prefill and not (opens_reasoning(prefill, prefill) or ends_reasoning(prefill)):
            # It starts the answer, for which a template may skip its reasoning or name a channel.
            marked = self._render_turns([*messages, {"role": "assistant", "content": _MARK}], tools)
            if _MARK in marked:
                return marked.rpartition(_MARK)[0] + prefill
        text = self._render_turns(messages, tools)
        if prefill and (tag := _EMPTY_BLOCK.search(text)) and opens_reasoning(tag[1]) and tag[1] in prefill:
            text = text[: tag.start()]  # the prefill opens the reasoning itself
        return text + prefill

    def shows_tools(self, tools: Tools) -> bool:
        return any(self._native_tools(json.dumps(tools), has_system) for has_system in (False, True))

    def with_call(self, call: ToolCall, tools: Tools) -> tuple[str, str]:
        """Returns a prompt, and the same conversation once the assistant has made this call."""
        called = _TOOL_USE[0] | {"tool_calls": [_CALL | {"function": call.as_dict()}]}
        return self._try([_USER], tools), self._try([_USER, called], tools, prompts=False)

    def _render_turns(self, messages: Sequence[Message], tools: Tools) -> str:
        messages = [self._place_reasoning(each) if each["role"] == "assistant" else each for each in messages]
        has_system = bool(messages) and messages[0]["role"] == "system" and self._shows_system
        native = self._native_tools(json.dumps(tools), has_system) if tools else []
        has_calls = any(each["role"] == "tool" or "tool_calls" in each for each in messages)
        if tools and not native:
            messages = describe_tools(messages, tools)
        elif has_calls and all(
            mark in self._try([_USER, *_TOOL_USE], native) for mark in (_MARK, _OTHER_MARK)
        ):
            with suppress(Exception):  # some templates refuse calls without an id, or several at once
                shown = messages if self._shows_lone_results else spell_out_lone_results(messages)
                return self._apply(self._place_system(shown), native)
        return self._apply(self._place_system(spell_out(messages) if has_calls else messages), native)

    def _find_native_tools(self, dumped: str, has_system: bool) -> Tools:
        """Returns the tools in a form that the template shows, or none if it shows no form."""
        tools, sample = json.loads(dumped), [_SYSTEM, _USER] if has_system else [_USER]
        functions = [function_of(tool) for tool in tools]
        names, without = [function["name"] for function in functions], self._try(sample, [])
        for form in (tools, [{"type": "function", "function": each} for each in functions]):
            text = self._try(sample, form)
            if all(text.count(name) > without.count(name) for name in names):
                return list(form)
        return []

    def _place_reasoning(self, message: Message) -> Message:
        """Moves the reasoning to the key that the template reads it from, if there is one."""
        thoughts, said = split_reasoning(message["content"])
        answer = without_markers(said, reasoning=False)
        if not (said or ends_reasoning(thoughts) or "tool_calls" in message):
            return message  # it was cut off while reasoning
        if (answer == message["content"] and REASONING not in message) or not self._reasoning_key:
            return message
        reasoning = message.get(REASONING) or without_markers(thoughts).strip()
        return message | {"content": answer.lstrip(), self._reasoning_key: reasoning}

    @cached_property
    def _reasoning_key(self) -> str | None:
        """Some templates show the reasoning only of a turn with calls, or only of the last turn."""
        for key in REASONING_KEYS:
            turns = [
                each | {key: _OTHER_MARK} for each in (_TOOL_USE[0], {"role": "assistant", "content": "."})
            ]
            if any(_OTHER_MARK in self._try([_USER, turn], [], prompts=False) for turn in turns):
                return key
        return None

    @cached_property
    def _shows_lone_results(self) -> bool:
        return _OTHER_MARK in self._try([_USER, {"role": "assistant", "content": "."}, _TOOL_USE[1]], [])

    @cached_property
    def _shows_system(self) -> bool:
        return _MARK in self._try([_SYSTEM, _USER], [])

    def _place_system(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Joins the system message to the first user message, if the template has no such role."""
        if not messages or messages[0]["role"] != "system" or self._shows_system:
            return messages
        system, *rest = messages
        if rest and rest[0]["role"] == "user":
            return [rest[0] | {"content": f"{system['content']}\n\n{rest[0]['content']}"}, *rest[1:]]
        return [system | {"role": "user"}, *rest]

    def _try(self, messages: Sequence[Message], tools: Tools, *, prompts: bool = True) -> str:
        try:
            return self._apply(messages, tools, prompts=prompts)
        except Exception:  # a template may raise anything
            return ""

    def _apply(self, messages: Sequence[Message], tools: Tools, *, prompts: bool = True) -> str:
        """With `prompts`, the text ends with the generation prompt."""
        if not self._tokenizer.chat_template:
            return "".join(message["content"] for message in messages)
        return self._call(_in_parts(messages) if self._needs_parts else messages, tools, prompts)

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates of vision-language models drop a content that is not a list of parts."""
        sample = [_USER | {"content": _MARK}]
        with suppress(Exception):
            return _MARK not in self._call(sample, []) and _MARK in self._call(_in_parts(sample), [])
        return False

    def _call(self, messages: Sequence[Message], tools: Tools, prompts: bool = True) -> str:
        text: str = self._tokenizer.apply_chat_template(
            messages, tools=tools or None, tokenize=False, add_generation_prompt=prompts, **self._options
        )
        return text


def _in_parts(messages: Sequence[Message]) -> list[Message]:
    return [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
