"""Renders a conversation with a model's chat template, and makes up for what the template leaves out.

Templates drop tools, calls and system messages without an error, so each is tested on a sample conversation.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from asyncrl.models.image_marks import (
    ImageSyntax,
    fill_placeholders,
    has_marks,
    hide_placeholders,
    split_parts,
)
from asyncrl.models.reasoning import (
    ends_reasoning,
    opener_closed_in,
    opens_reasoning,
    split_reasoning,
    without_channels,
    without_markers,
)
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
_FUNCTION = {"name": "f", "description": "F.", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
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
    def __init__(self, tokenizer: Any, options: Mapping[str, Any], images: ImageSyntax | None = None) -> None:
        self._tokenizer, self._options, self._images = tokenizer, options, images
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

    def render_finished(self, messages: Sequence[Message], tools: Tools) -> str:
        """Ends with the last turn."""
        return self._render_turns(messages, tools, prompts=False)

    def shows_tools(self, tools: Tools) -> bool:
        return any(self._native_tools(json.dumps(tools), has_system) for has_system in (False, True))

    def with_call(self, call: ToolCall, tools: Tools) -> tuple[str, str]:
        """Returns a prompt, and the same conversation once the assistant has made this call."""
        called = _TOOL_USE[0] | {"tool_calls": [_CALL | {"function": call.as_dict()}]}
        return self._try([_USER], tools), self._try([_USER, called], tools, prompts=False)

    def _render_turns(self, messages: Sequence[Message], tools: Tools, *, prompts: bool = True) -> str:
        messages = [self._place_reasoning(each) if each["role"] == "assistant" else each for each in messages]
        has_system = bool(messages) and messages[0]["role"] == "system" and self._shows_system
        native = self._native_tools(json.dumps(tools), has_system) if tools else []
        has_calls = any(each["role"] == "tool" or "tool_calls" in each for each in messages)
        if tools and not native:
            messages = describe_tools(messages, tools)
        elif has_calls and self._shows_calls(native):
            with suppress(Exception):  # some templates refuse calls without an id, or several at once
                shown = messages if self._shows_lone_results else spell_out_lone_results(messages)
                return self._apply(self._place_system(shown), native, prompts=prompts)
        shown = spell_out(messages) if has_calls else messages
        return self._apply(self._place_system(shown), native, prompts=prompts)

    def _shows_calls(self, tools: Tools) -> bool:
        """Whether the template writes both a call and its result."""
        text = self._try([_USER, *_TOOL_USE], tools)
        return _MARK in text and _OTHER_MARK in text

    def _find_native_tools(self, dumped: str, has_system: bool) -> Tools:
        """Returns the tools in a form that the template shows, or none if it shows no form."""
        tools, sample = json.loads(dumped), [_SYSTEM, _USER] if has_system else [_USER]
        functions = [function_of(tool) for tool in tools]
        names, without = [function["name"] for function in functions], self._try(sample, [])
        nested = [{"type": "function", "function": each} for each in functions]
        described = [each | {"function": {"description": "", **each["function"]}} for each in nested]  # type: ignore[dict-item]
        for form in (tools, nested, described):
            text = self._try(sample, form)
            if all(text.count(name) > without.count(name) for name in names):
                return list(form)
        return []

    def _place_reasoning(self, message: Message) -> Message:
        """Moves reasoning that has the template's own markers to the key that the template reads."""
        content, has_calls = message["content"], "tool_calls" in message
        has_channels = content.startswith("<|channel|>")
        if not (has_calls or has_channels or REASONING in message or ends_reasoning(content)):
            return message
        key, sample = self._reasoning
        if not key:
            return message
        opener = opener_closed_in(content, sample)
        thoughts, said = split_reasoning(content, opener) if opener or has_channels else ("", content)
        reasoning, answer = message.get(REASONING) or without_markers(thoughts), without_channels(said)
        if has_calls and not self._shows_words_before_calls:
            reasoning, answer = "\n".join(filter(None, [reasoning, answer.strip()])), ""
        if (reasoning, answer) == ("", content):
            return message
        return message | {"content": answer.lstrip(), key: reasoning}

    @cached_property
    def _reasoning(self) -> tuple[str, str]:
        """The key, and a sample of what it gives. Some templates show it only with calls, or at the end."""
        for key in REASONING_KEYS:
            for turn in (_TOOL_USE[0], {"role": "assistant", "content": "."}):
                text = self._try([_USER, turn | {key: _OTHER_MARK}], _TOOLS, prompts=False)
                if _OTHER_MARK in text:
                    return key, text
        return "", ""

    @cached_property
    def _shows_words_before_calls(self) -> bool:
        """Gemma 4 would put them after the results and end the turn, and gpt-oss would raise."""
        called = _TOOL_USE[0] | {"content": "Some words.", self._reasoning[0]: "Why."}
        return "Some words." in self._try([_USER, called, _TOOL_USE[1]], _TOOLS).partition(_OTHER_MARK)[0]

    @cached_property
    def _shows_lone_results(self) -> bool:
        return _OTHER_MARK in self._try([_USER, {"role": "assistant", "content": "."}, _TOOL_USE[1]], _TOOLS)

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
        if self._images and any(has_marks(each["content"]) for each in messages):
            shown = [self._with_image_parts(each, self._images) for each in messages]
            contents = [each["content"] for each in messages]
            return fill_placeholders(self._call(shown, tools, prompts), contents, self._images)
        return self._call(_in_parts(messages) if self._needs_parts else messages, tools, prompts)

    def _with_image_parts(self, message: Message, syntax: ImageSyntax) -> Message:
        """Also hides any placeholder in its texts, such as one that the model sampled while reasoning."""
        texts = {key: each for key, each in message.items() if isinstance(each, str)}
        shown = message | {key: hide_placeholders(text, syntax) for key, text in texts.items()}
        if (content := message["content"]) and (self._needs_parts or has_marks(content)):
            shown["content"] = [*split_parts(content, syntax)]
        return shown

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
