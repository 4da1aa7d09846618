"""Splits a model's turn into its reasoning, its answer and its tool calls."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import msgspec
from msgspec import Struct

from asyncrl.models.argument_types import typed
from asyncrl.models.call_syntax import JSON_IN_TAGS, SYNTAXES, Calls, Syntax, read_json
from asyncrl.models.reasoning import (
    is_closed,
    opener_closed_in,
    split_reasoning,
    without_channels,
    without_markers,
)
from asyncrl.models.template import Template
from asyncrl.models.tool_calls import ToolCall, Tools, function_of

MISREAD = "the model's tool calls may be misread: {}"

# Special tokens around a bare call, such as Llama's <|python_tag|> and Mistral's [TOOL_CALLS].
_CALL_TOKENS = re.compile(r"\A\s*(<\|\w+\|>|\[[A-Z_]+\])|<\|/?\w+\|>\s*\Z")
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, SyntaxError, RecursionError)

_ARGUMENTS = {
    "code": "007",
    "text": ' a "b"\n\\ c\'s ',
    "count": 3,
    "exact": True,
    "more": {"é": [1.5, None]},
}
_KINDS = {"code": "string", "text": "string", "count": "integer", "exact": "boolean", "more": "object"}
_SCHEMA = {"type": "object", "properties": {name: {"type": kind} for name, kind in _KINDS.items()}}
_TOOL = {"type": "function", "function": {"name": "look_up", "description": "Looks.", "parameters": _SCHEMA}}
_SIMPLE, _HARD = ToolCall("look_up", {"code": "007", "count": 3}), ToolCall("look_up", _ARGUMENTS)


class Found(Struct, frozen=True):
    words: str  # what is left of the text
    calls: tuple[ToolCall, ...] = ()
    broken: bool = False  # a call was started, and cannot be read


Finder = Callable[[str, Tools], Found]


class ParsedReply(Struct, frozen=True):
    reasoning: str
    answer: str
    found: Found  # its words include the reasoning, as the model wrote it


class ReplyParser:
    """Chooses the syntax of calls by having the chat template write one, and trying to read it back."""

    def __init__(self, tokenizer: Any, template: Template) -> None:
        self._tokenizer, self._template = tokenizer, template

    def parse(self, text: str, tools: Tools, opener: str = "", *, is_cut: bool = False) -> ParsedReply:
        """Without `tools`, nothing is a call. `opener` is the marker of reasoning that the prompt opened."""
        thoughts, said = split_reasoning(text, opener)
        found = Found(said)
        if tools and (said or is_closed(thoughts)):
            found = self._find(said, tools)
        elif tools and not is_cut and (within := self._find(thoughts, tools)).calls:
            # The model made a call, and never closed its reasoning.
            return ParsedReply(without_markers(within.words), "", within)
        answer = without_channels(found.words)
        answer = answer.strip() if thoughts or found.calls else answer
        words = (thoughts + found.words).strip() if found.calls else text
        return ParsedReply(without_markers(thoughts), answer, Found(words, found.calls, found.broken))

    @property
    def fault(self) -> str | None:
        """Why the model's calls may be misread, if so."""
        return self._choice[1]

    def _find(self, text: str, tools: Tools) -> Found:
        found = self._choice[0](text, tools)
        return found if found.calls or not (as_json := find_json(text, tools)).calls else as_json

    @cached_property
    def _choice(self) -> tuple[Finder, str | None]:
        if not self._template.shows_tools([_TOOL]):
            return find_json, None  # which the system prompt then asks for
        simple, hard = self._written(_SIMPLE), self._written(_HARD)
        if _SIMPLE.name not in simple:
            fault = "its chat template lists tools but never writes a call, so only JSON is read as one"
            return find_json, fault
        able = [find for find in self._finders() if find(simple, [_TOOL]).calls == (_SIMPLE,)]
        able = [find for find in able if find("No call.", [_TOOL]) == Found("No call.")]
        if exact := next((find for find in able if find(hard, [_TOOL]).calls == (_HARD,)), None):
            return exact, None
        if able:
            return able[0], f"arguments may change, since its chat template writes {_ARGUMENTS} as {hard!r}"
        return find_json, f"its chat template writes them in an unknown syntax: {simple!r}"

    def _finders(self) -> Iterator[Finder]:
        if getattr(self._tokenizer, "response_template", None):
            yield self._find_by_response_template
        yield find_json
        yield from (partial(find, syntax) for syntax in SYNTAXES.values())

    def _written(self, call: ToolCall) -> str:
        """Returns the turn that makes this call, as the model would sample it."""
        prompt, whole = self._template.with_call(call, [_TOOL])
        same = os.path.commonprefix([prompt, whole])  # noqa: RUF071 (they are no paths)
        start = len(same) if same == prompt else max(same.rfind("<"), 0)  # or it would be inside a token
        turn = whole[start:].rstrip().removesuffix(getattr(self._tokenizer, "eos_token", None) or "")
        return split_reasoning(turn, opener_closed_in(turn, turn))[1]

    def _find_by_response_template(self, text: str, tools: Tools) -> Found:
        try:
            message = self._tokenizer.parse_response(text, prefix="", tools=tools)
            functions = [call["function"] for call in message.get("tool_calls", ())]
            calls = _checked([(each["name"], each["arguments"]) for each in functions], tools, has_types=True)
        except _MALFORMED:
            return Found(text, broken=True)
        return Found(message.get("content", "") if calls else text, calls)


def find(syntax: Syntax, text: str, tools: Tools) -> Found:
    calls: list[ToolCall] = []
    broken: list[str] = []

    def take(match: re.Match[str]) -> str:
        with suppress(*_MALFORMED):
            calls.extend(_checked(syntax.read(match[1]), tools, has_types=syntax.has_types))
            return ""
        broken.append(match[0])
        return match[0]

    words = re.sub(syntax.pattern, take, text, flags=re.DOTALL)
    return Found(words, tuple(calls), bool(broken))


def find_json(text: str, tools: Tools) -> Found:
    """A call is JSON in <tool_call> tags (Qwen, Hermes), or is the whole reply (Llama)."""
    if (found := find(JSON_IN_TAGS, text, tools)).calls:
        return found
    with suppress(*_MALFORMED):
        bare = read_json(_CALL_TOKENS.sub("", text), needs_arguments=True)
        return Found("", _checked(bare, tools, has_types=True)) if bare else found
    return Found(text, broken=found.broken or text.lstrip().startswith(("<|python_tag|>", "[TOOL_CALLS]")))


def _checked(calls: Calls, tools: Tools, *, has_types: bool) -> tuple[ToolCall, ...]:
    if not all(isinstance(name, str) and isinstance(arguments, dict) for name, arguments in calls):
        raise TypeError("a call has a name and named arguments")
    msgspec.json.encode(calls)  # which refuses half a surrogate pair, as the tokenizer would
    schemas = {function["name"]: function.get("parameters") for function in map(function_of, tools)}
    return tuple(
        ToolCall(name, typed(given, schemas.get(name), has_types=has_types)) for name, given in calls
    )
