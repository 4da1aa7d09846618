"""The syntaxes in which model families write tool calls.

Most checkpoints have no response template for transformers to parse with, so the common syntaxes are here.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from msgspec import Struct

Calls = list[tuple[Any, Any]]  # names and arguments, not yet validated


class Syntax(Struct, frozen=True):
    pattern: str  # finds one call or one block of calls, and captures its body; it need not be closed
    read: Callable[[str], Calls]  # raises if the body is malformed
    has_types: bool = True  # False if the number 7 and the string "7" are written alike


def read_json(body: str, *, needs_arguments: bool = False) -> Calls:
    found, calls = json.loads(body), []
    for each in found if isinstance(found, list) else [found]:
        name = each["name"]
        given = each.get("arguments", each.get("parameters", None if needs_arguments else {}))
        calls.append((name, json.loads(given) if isinstance(given, str) else given))
    return calls


def _named(pattern: str, arguments: Callable[[str], Any]) -> Callable[[str], Calls]:
    """For a body of one call. `pattern` captures its name and the text of its arguments."""

    def read(body: str) -> Calls:
        if not (found := re.fullmatch(pattern, body.strip(), re.DOTALL)):
            raise ValueError(body)
        return [(found[1], arguments(found[2]))]

    return read


def _tags(pattern: str) -> Callable[[str], dict[str, str]]:
    """For arguments in tags. `pattern` captures a name and a value."""
    argument = re.compile(rf"\s*{pattern}\s*", re.DOTALL)

    def read(text: str) -> dict[str, str]:
        arguments, place = {}, 0
        while place < len(text.rstrip()):
            if not (found := argument.match(text, place)):
                raise ValueError(text)
            arguments[found[1]], place = found[2], found.end()
        return arguments

    return read


def _as_json(text: str, string: str, unquote: Callable[[str], str], changes: dict[str, str]) -> Any:
    """Parses a dialect of JSON, after making the `changes` to all that is outside its strings."""
    pieces = re.split(f"({string})", text, flags=re.DOTALL)
    for old, new in (_CONSTANTS | changes).items():
        pieces[::2] = [re.sub(old, new, piece) for piece in pieces[::2]]
    pieces[1::2] = [json.dumps(unquote(piece)) for piece in pieces[1::2]]
    return json.loads("".join(pieces))


def _gemma_arguments(text: str) -> Any:
    bare_keys = {r"([{,])\s*+([^{}\[\],:]+):": r'\1"\2":'}
    return _as_json(text, r'<\|"\|>.*?<\|"\|>', lambda string: string[5:-5], bare_keys)


def _python_string(quoted: str) -> Any:
    """As in Python, a backslash that starts no escape is kept."""
    changes = {"\\'": "'", '"': '\\"', "\\": "\\\\"}
    escaped = re.sub(
        r"""\\['"\\/bfnrtu]|["\\]""", lambda found: changes.get(found[0], found[0]), quoted[1:-1]
    )
    return json.loads(f'"{escaped}"', strict=False)


def _python_calls(body: str) -> Calls:
    """Python's own parser would refuse names such as `get-weather` and `from`."""
    changes = {
        r"\)[\s,]*(?=[\w.-]+\()": "),",
        r"(?<![\w.-])([\w.-]+)\(": r'["\1",{',
        r"(?<![\w.-])([\w.-]+)\s*=": r'"\1":',
        r"\)": "}]",
    }
    calls = _as_json(f"[{body}]", r""""(?:[^"\\]|\\.?)*+"?|'(?:[^'\\]|\\.?)*+'?""", _python_string, changes)
    return [(name, arguments) for name, arguments in calls]


_CONSTANTS = {
    rf"\b{python}\b(?!\s*[:=(])": js
    for python, js in [("True", "true"), ("False", "false"), ("None", "null")]
}
_TAGGED = r"<tool_call>(.*?)(?:</tool_call>|\Z)"
_NAME = r"([\w.:-]++)"

JSON_IN_TAGS = Syntax(_TAGGED, read_json)
SYNTAXES = {
    "Qwen2.5, Qwen3, Hermes": JSON_IN_TAGS,
    "Qwen3.5, Qwen3-Coder, Nemotron 3": Syntax(
        _TAGGED,
        _named(
            rf"<function={_NAME}>(.*)</function>",
            _tags(r"<parameter=([^>\n]+)>\n?((?:(?!\n<parameter=).)*?)\n?</parameter>"),
        ),
        has_types=False,
    ),
    "GLM": Syntax(
        r"<tool_call>(.*?(?:</tool_call>|\Z))",  # only the closing tag shows that no argument is missing
        _named(
            rf"{_NAME}(.*)</tool_call>", _tags(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>")
        ),
        has_types=False,
    ),
    "Gemma 4": Syntax(
        r"<\|tool_call>(.*?)(?:<tool_call\|>(?:<\|tool_response>)?|\Z)",
        _named(rf"call:{_NAME}(.*)", _gemma_arguments),
    ),
    "Mistral": Syntax(
        r"\[TOOL_CALLS\](.*?)(?=\[TOOL_CALLS\]|\Z)",
        _named(rf"{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\](.*)", json.loads),
    ),
    "gpt-oss": Syntax(
        r"(?:<\|channel\|>\w+)? ?\bto=functions\.(.*?)(?:<\|call\|>|<\|end\|>|\Z)",
        _named(rf"{_NAME}[^{{]*<\|message\|>(.*)", json.loads),
    ),
    "Olmo 3": Syntax(r"<function_calls>(.*?)(?:</function_calls>|\Z)", _python_calls),
    "LFM2": Syntax(r"<\|tool_call_start\|>\[(.*?)(?:\]<\|tool_call_end\|>|\Z)", _python_calls),
}
