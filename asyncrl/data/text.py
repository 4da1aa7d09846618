"""Reads a text file as lines, JSONL or JSON."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import msgspec

from asyncrl.errors import ConfigError, require

MAX_LINE = 16 << 20  # characters
MAX_DOCUMENT = 1 << 30  # bytes, for a JSON array, which is read whole

Numbered = Iterator[tuple[int, dict[str, Any]]]

_UNDECODED = re.compile("[\udc80-\udcff\0]")
_WRAPPERS = ("data", "rows", "records", "examples", "items", "train")


def open_text(file: io.BufferedReader, encoding: str | None) -> io.TextIOWrapper:
    wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    try:
        codec = "utf-16" if wide else encoding or "utf-8"
        text = io.TextIOWrapper(file, codec, "surrogateescape", newline="")
    except LookupError:
        raise ConfigError(f"there is no encoding named {encoding!r}") from None
    return text


def lines(text: io.TextIOWrapper, name: str, limit: int = MAX_LINE) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, limit + 1), ""), 1):
        if len(line) > limit:
            raise ConfigError(f"{name}, line {number} is longer than the limit of {limit >> 20} MiB")
        if (not line.isascii() or "\0" in line) and (bad := _UNDECODED.search(line)):
            before = line[max(0, bad.start() - 20) : bad.start()]
            fault = "has a NUL character" if bad[0] == "\0" else f"is not {text.encoding.upper()} text"
            advice = "save it as UTF-8, or name its encoding, as in --encoding cp1252"
            raise ConfigError(f"{name}, line {number} {fault} after {before!r}; {advice}")
        yield line.removeprefix("\ufeff")


def json_lines(source: Iterable[str], name: str) -> Numbered:
    for number, line in enumerate(source, 1):
        if line.strip():
            yield number, _object(_parse(line, name, number), f"{name}, line {number}")


def json_document(source: Iterable[str], name: str) -> Numbered:
    """Yields the rows of a JSON array, which may be wrapped in an object under a key such as "data"."""
    document = _parse("".join(source), name, 1, list[msgspec.Raw] | dict[str, Any])
    if isinstance(document, dict):
        inside = [document[key] for key in _WRAPPERS if isinstance(document.get(key), list)]
        by_column = bool(document) and all(isinstance(value, dict | list) for value in document.values())
        valid = inside or not by_column or "messages" in document or "prompt" in document
        keys = ", ".join(itertools.islice(document, 5))
        require(valid, f"{name} holds an object with the keys {keys}, not an array of rows")
        document = inside[0] if inside else [document]
    require(isinstance(document, list), f"{name} holds a {type(document).__name__}, not an array of rows")
    for number, item in enumerate(document, 1):
        row = _parse(bytes(item), name, 1) if isinstance(item, msgspec.Raw) else item
        yield number, _object(row, f"{name}, item {number}")


def is_object(line: str) -> bool:
    try:
        return isinstance(_parse(line, "", 1), dict)
    except ConfigError:
        return False


def _parse(text: str | bytes, name: str, first_line: int, shape: Any = Any) -> Any:
    try:
        return msgspec.json.decode(text, type=shape)
    except (msgspec.DecodeError, RecursionError):
        pass
    try:
        return json.loads(text.rstrip())  # slower, but accepts NaN and reports where an error is
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ConfigError(f"{name}, line {line} is not JSON ({error.msg}, at column {error.colno})") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{name}, line {first_line} cannot be read: {error}") from None


def _object(row: Any, where: str) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise ConfigError(f"{where} holds a {type(row).__name__}; each row must be an object")
    return row
