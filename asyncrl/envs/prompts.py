"""Builds an episode's prompt and tools from a row."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from asyncrl.data.columns import PROMPTS, AnyCase, find, require_column
from asyncrl.data.image_columns import TAG, images_in, place_images
from asyncrl.data.image_parts import as_part, images_of, text_of
from asyncrl.data.nested import as_list, parse_cell, without_nulls
from asyncrl.errors import ConfigError, require
from asyncrl.models.chat import Messages, as_messages
from asyncrl.models.reasoning import opens_reasoning
from asyncrl.models.tool_calls import Message, Tools, function_of, normalise
from asyncrl.types import Row

_BRACES = re.compile(r"(\\[a-zA-Z]{2,})?\{([^\W\d][\w .-]*)\}")  # group 1 marks a LaTeX argument, not a field
_OBJECTS = re.compile(r"""\s*\[\s*['"]?\{\s*\\?['"](\w+)""")  # group 1 is the first key
_OPENING_TAG = re.compile(r"<(answer|solution|reasoning)>\s*\Z")
_TAG_AT_LINE_START = re.compile(r"^\s*(<[^<>\s]+>|\[\w+\])", re.MULTILINE)
_ROLES = ("system", "developer", "user", "human")  # with which a conversation may start


class Prompt(Struct, frozen=True, kw_only=True):
    """Which column holds the prompt, and what goes around it.

    In `template`, `{name}` stands for a column, and `{prompt}` for the prompt, whatever its column is named.
    Braces that follow a backslashed word, as in `\\boxed{answer}`, stay as they are.
    """

    column: str | None = None
    system: str | None = None  # used if the row has no system message
    template: str | None = None
    continue_final_message: bool = False  # an assistant's message at the end is a prefill, not an answer

    def __post_init__(self) -> None:
        valid = self.template is None or any(not latex for latex, _ in _BRACES.findall(self.template))
        require(valid, f"the prompt template {self.template!r} names no column; write {{prompt}} in it")

    def __call__(self, row: Row) -> str | Messages:
        prompt = self._before_images(row)
        return place_images(as_messages(prompt), images) if (images := images_in(row)) else prompt

    def _before_images(self, row: Row) -> str | Messages:
        """Returns the prompt before the row's `images` or `image` is put into it."""
        prompt = self._from_column(row) if self.template is None else self._fill(self.template, row)
        if self.system is None:
            return prompt
        messages = as_messages(prompt)
        has_own = messages[0]["role"] in ("system", "developer")
        return messages if has_own else [{"role": "system", "content": self.system}, *messages]

    def _from_column(self, row: Row) -> str | Messages:
        names = (self.column,) if self.column else PROMPTS
        column, prompt = require_column(row, names, "name it with --prompt-column")
        if isinstance(prompt, str):
            prompt = _parse_messages(column, prompt)
        if isinstance(prompt, str) and prompt.strip():
            more = column.casefold() == "instruction" and find(row, ("input",))  # Alpaca's two columns
            return f"{prompt}\n\n{more[1]}" if more and more[1] else prompt
        prompt = as_list(prompt)
        messages = [*map(as_message, prompt)] if isinstance(prompt, list | tuple) else []
        if not (messages and all(messages)):
            raise ConfigError(f"{column!r} must be text or a list of messages of text, not {prompt!r:.60}")
        if messages[-1]["role"] == "assistant" and not (messages[:-1] and self._is_prefill(messages[-1])):
            advice = "if the model should go on from it, pass --continue-final-message; if not, remove it"
            raise ConfigError(f"{column!r} ends with the assistant's own turn; {advice}")
        return messages

    def _is_prefill(self, message: Message) -> bool:
        plain = normalise(message)
        told = plain.get("prefix", self.continue_final_message or _is_unfinished(plain["content"]))
        return bool(told) and "tool_calls" not in plain

    def _fill(self, template: str, row: Row) -> str | Messages:
        own = self._from_column(row) if "{prompt}" in template else ""
        messages = as_messages(own)
        place = max((n for n, message in enumerate(messages) if message["role"] == "user"), default=0)

        def value(field: re.Match[str]) -> str:
            latex, name = field.groups()
            if latex:
                return field[0]
            return text_of(messages[place].get("content"), TAG) if name == "prompt" else _as_text(row, name)

        text = _BRACES.sub(value, template)
        filled, images = {**messages[place], "content": text}, images_of([messages[place]])
        messages[place] = place_images([filled], images)[0] if images else filled
        return text if isinstance(own, str) else messages


def tools_in(row: Row) -> Tools:
    """Returns the JSON schemas in the row's `tools`. If that holds plain text or names, it is other data."""
    column, tools = find(row, ("tools",)) or ("", ())
    if isinstance(tools, str) and (_OBJECTS.match(tools) or _OBJECTS.match(f"[{tools}")):
        tools = parse_cell(cell := tools)
        require(tools, f"{column!r} looks like a list of tools, but cannot be read as one: {cell!r:.60}")
    tools = [tools] if isinstance(tools, Mapping) else as_list(tools)
    if not isinstance(tools, list | tuple):
        return ()
    schemas = [without_nulls(parse_cell(tool) if isinstance(tool, str) else tool) for tool in tools]
    if not any(isinstance(schema, dict) for schema in schemas):
        return ()
    if not any(isinstance(schema, dict) and {"name", "function"} & schema.keys() for schema in schemas):
        fault = f"{column!r} holds no JSON schemas with names"
        warnings.warn(f"{fault}, so the model is not shown it", stacklevel=1)
        return ()
    try:
        return [_with_parsed_parameters(schema) for schema in schemas]
    except ValueError as error:
        raise ConfigError(f"in {column!r}, {error}; rename the column if it is not for the model") from None


def _with_parsed_parameters(tool: Any) -> Any:
    """Parquet files often hold a tool's parameters as JSON text."""
    function: Any = function_of(tool)
    if isinstance(text := function.get("parameters"), str):
        function["parameters"] = without_nulls(parse_cell(text) or text)
    return tool


def _is_unfinished(text: str) -> bool:
    """Only if there is no doubt: a reference answer must not reach the model."""
    in_reasoning = opens_reasoning(text, text) and any(map(opens_reasoning, _TAG_AT_LINE_START.findall(text)))
    return in_reasoning or opens_reasoning(text) or bool(_OPENING_TAG.search(text))


def _as_text(row: Row, name: str) -> str:
    """A null is empty, as it is in a CSV file."""
    if name in AnyCase(row) and not find(row, (name,)):
        return ""
    return str(as_list(require_column(row, (name,), "the prompt template names it")[1]))


def _parse_messages(column: str, cell: str) -> Any:
    """Returns the messages that this text holds, as a CSV cell may, or else the text."""
    if not (found := _OBJECTS.match(cell)):
        return cell
    parsed, expected = parse_cell(cell), found[1] in ("role", "content")
    if isinstance(parsed, list):
        first = parse_cell(parsed[0]) if isinstance(parsed[0], str) else parsed[0]
        # With ShareGPT's keys too, so that they are refused as they are in a JSON file.
        has_roles = isinstance(first, dict) and any(
            first.get(role) in _ROLES and text in first
            for role, text in (("role", "content"), ("from", "value"))
        )
        return parsed if expected or has_roles else cell
    fault = f"{column!r} looks like a list of messages, but cannot be read as one"
    require(not expected, f"{fault}: {cell!r:.60}")
    return cell


def looks_like_messages(value: Any) -> bool:
    """A list does, and so does text that starts as a list of messages, which a CSV cell may hold."""
    if isinstance(value, str):
        found = _OBJECTS.match(value)
        return bool(found and found[1] in ("role", "content", "from", "value", "tool_calls"))
    return isinstance(as_list(value), list | tuple)


def as_message(message: Any) -> Message:
    """Returns a message of plain data, or an empty dict if this is not a message of text or images."""
    message = parse_cell(message) if isinstance(message, str) else message
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return {}
    plain = {key: without_nulls(value) for key, value in message.items()}
    if isinstance(content := plain.get("content"), list):
        valid = all(map(as_part, content))
    else:
        valid = isinstance(content, str) or bool(plain.get("tool_calls"))
    return plain if valid else {}
