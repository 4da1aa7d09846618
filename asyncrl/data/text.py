"""Reads a text file as lines or as JSONL."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import msgspec

from asyncrl.errors import ConfigError

MAX_LINE = 16 << 20  # characters
MAX_DOCUMENT = 1 << 30  # bytes, for a JSON array
_PIECE = 1 << 20  # characters

Numbered = Iterator[tuple[int, dict[str, Any]]]

_UNDECODED = re.compile("[\udc80-\udcff\0]")


def open_text(file: io.BufferedReader, encoding: str | None) -> io.TextIOWrapper:
    wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    try:
        codec = "utf-16" if wide else encoding or "utf-8"
        text = io.TextIOWrapper(file, codec, "surrogateescape", newline="")
    except LookupError:
        raise ConfigError(f"there is no encoding named {encoding!r}") from None
    return text


def lines(text: io.TextIOWrapper, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise _too_long(name, number, MAX_LINE)
        if not line.isascii() or "\0" in line:
            _require_decoded(line, name, number, text.encoding)
        yield line.removeprefix("\ufeff")


def pieces(text: io.TextIOWrapper, name: str) -> Iterator[str]:
    """Yields lines, and a long one in several pieces: a JSON document is often one line."""
    number, length = 1, 0
    for piece in iter(partial(text.readline, _PIECE), ""):
        if not piece.isascii() or "\0" in piece:
            _require_decoded(piece, name, number, text.encoding)
        if length + len(piece) > MAX_DOCUMENT:
            raise _too_long(name, number, MAX_DOCUMENT)
        yield piece if length else piece.removeprefix("\ufeff")
        number, length = (number + 1, 0) if ends_line(piece) else (number, length + len(piece))


def ends_line(piece: str) -> bool:
    return piece.endswith(("\n", "\r"))


def joined(source: Iterable[str]) -> Iterator[str]:
    """Turns pieces into lines."""
    line = []
    for piece in source:
        line.append(piece)
        if ends_line(piece):
            yield "".join(line)
            line = []
    if line:
        yield "".join(line)


def _too_long(name: str, number: int, limit: int) -> ConfigError:
    return ConfigError(f"{name}, line {number} is longer than the limit of {limit >> 20} MiB")


def _require_decoded(line: str, name: str, number: int, encoding: str) -> None:
    if bad := _UNDECODED.search(line):
        before = line[max(0, bad.start() - 20) : bad.start()]
        fault = "has a NUL character" if bad[0] == "\0" else f"is not {encoding.upper()} text"
        advice = "save it as UTF-8, or name its encoding, as in --encoding cp1252"
        raise ConfigError(f"{name}, line {number} {fault} after {before!r}; {advice}")


def json_lines(source: Iterable[str], name: str) -> Numbered:
    for number, line in enumerate(source, 1):
        if line.strip():
            yield number, as_row(_parse(line, name, number), f"{name}, line {number}")


def is_object(line: str) -> bool:
    try:
        return isinstance(_parse(line, "", 1), dict)
    except ConfigError:
        return False


def _parse(text: str, name: str, first_line: int) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        pass
    try:
        return json.loads(text.rstrip())  # slower, but accepts NaN and reports where an error is
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ConfigError(f"{name}, line {line} is not JSON ({error.msg}, at column {error.colno})") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{name}, line {first_line} cannot be read: {error}") from None


def as_row(row: Any, where: str) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise ConfigError(f"{where} holds a {type(row).__name__}; each row must be an object")
    return row
