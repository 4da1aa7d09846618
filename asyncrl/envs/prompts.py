"""Builds an episode's prompt from a row."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec import Struct

from asyncrl.data.columns import PROMPTS, find, require_column
from asyncrl.errors import ConfigError, require
from asyncrl.models.chat import Messages, as_messages
from asyncrl.types import Row

_BRACES = re.compile(r"(\\[a-zA-Z]{2,})?\{([^\W\d][\w .-]*)\}")  # group 1 marks a LaTeX argument, not a field
_MESSAGES = re.compile(r"""\[\s*\{\s*['"](role|content)['"]""")


class Prompt(Struct, frozen=True, kw_only=True):
    """Which column holds the prompt, and what goes around it.

    In `template`, `{name}` stands for a column, and `{prompt}` for the prompt, whatever its column is named.
    Braces that follow a backslashed word, as in `\\boxed{answer}`, stay as they are.
    """

    column: str | None = None
    system: str | None = None  # used if the row has no system message
    template: str | None = None

    def __post_init__(self) -> None:
        valid = self.template is None or any(not latex for latex, _ in _BRACES.findall(self.template))
        require(valid, f"the prompt template {self.template!r} names no column; write {{prompt}} in it")

    def __call__(self, row: Row) -> str | Messages:
        prompt = self._from_column(row) if self.template is None else self._fill(self.template, row)
        if self.system is None:
            return prompt
        messages = as_messages(prompt)
        has_own = messages[0]["role"] == "system"
        return messages if has_own else [{"role": "system", "content": self.system}, *messages]

    def _from_column(self, row: Row) -> str | Messages:
        names = (self.column,) if self.column else PROMPTS
        column, prompt = require_column(row, names, "name it with --prompt-column")
        if isinstance(prompt, str) and _MESSAGES.match(prompt):
            prompt = _parse_messages(column, prompt)
        if isinstance(prompt, str) and prompt.strip():
            more = column.casefold() == "instruction" and find(row, ("input",))  # Alpaca's two columns
            return f"{prompt}\n\n{more[1]}" if more and more[1] else prompt
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not (isinstance(prompt, list | tuple) and prompt and all(map(_is_message, prompt))):
            raise ConfigError(f"{column!r} must be text or a list of messages of text, not {prompt!r:.60}")
        require(prompt[-1]["role"] != "assistant", f"{column!r} ends with the assistant's own turn")
        return prompt

    def _fill(self, template: str, row: Row) -> str | Messages:
        own = self._from_column(row) if "{prompt}" in template else ""

        def value(field: re.Match[str]) -> str:
            latex, name = field.groups()
            if latex:
                return field[0]
            if name == "prompt":
                return own if isinstance(own, str) else str(own[-1]["content"])
            return str(require_column(row, (name,), "the prompt template names it")[1])

        text = _BRACES.sub(value, template)
        return text if isinstance(own, str) else [*own[:-1], {**own[-1], "content": text}]


def _parse_messages(column: str, cell: str) -> Any:
    """Parses messages stored in a CSV cell as JSON, or as pandas prints them (possibly without commas)."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError):
        return ast.literal_eval(re.sub(r"\}\n \{", "}, {", cell))
    raise ConfigError(f"{column!r} looks like a list of messages, but cannot be read as one: {cell!r:.60}")


def _is_message(message: object) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    if isinstance(content, list):
        return all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content)
    return isinstance(content, str) or bool(message.get("tool_calls"))
