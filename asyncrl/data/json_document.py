"""Reads a JSON document one row at a time, so that memory does not grow with the file."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from asyncrl.data.spool import Spool
from asyncrl.data.text import Numbered, as_row
from asyncrl.errors import ConfigError, require

_WRAPPERS = ("data", "rows", "records", "examples", "items", "train")
_READ = 1 << 20  # characters
_TOKEN = 16  # a number, keyword or escape that is cut short fails, or ends, within this many characters
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_DECODER = json.JSONDecoder()


def json_document(pieces: Iterator[str], name: str) -> Numbered:
    """Yields the rows of a JSON array, which may be wrapped in an object under a key such as "data"."""
    for number, item in enumerate(_items(_Scanner(pieces, name), name), 1):
        yield number, as_row(item, f"{name}, item {number}")


class _Scanner:
    """Finds the brackets and commas around values, which `json` parses. Its errors are worded as json's."""

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces, self._name = pieces, name
        self._text, self._place, self._ended = "", 0, False
        self._line, self._column = 1, 0  # of the start of `_text`

    def peek(self) -> str:
        """Returns the next character that is not a space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._place)):
            if self._ended:
                return ""
            self._read()
        self._place = found.start()
        return found[0]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._place)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos + _TOKEN > len(self._text)
                if self._ended or not cut:
                    self._fail(error.msg, error.pos)
            except (ValueError, RecursionError) as error:
                line, _ = self._locate(self._place)
                raise ConfigError(f"{self._name}, line {line} cannot be read: {error}") from None
            else:
                if self._ended or end + _TOKEN <= len(self._text):
                    self._place = end
                    return value
            self._read()

    def items(self) -> Iterator[Any]:
        """Yields the values of the array that comes next."""
        return (self.value() for _ in self._entries("]"))

    def names(self) -> Iterator[str]:
        """Yields the keys of the object that comes next. The caller reads the value after each."""
        for _ in self._entries("}"):
            if self.peek() != '"':
                self._fail("Expecting property name enclosed in double quotes", self._place)
            key = self.value()
            self._expect(":")
            yield key

    def finish(self) -> None:
        self.peek()
        while not self._text[self._place :].strip():
            if self._ended:
                return
            self._read()
        self._fail("Extra data", self._place)

    def _entries(self, closer: str) -> Iterator[None]:
        self._place += 1
        if self.peek() != closer:
            yield
            while self.peek() != closer:
                self._expect(",")
                yield
        self._place += 1

    def _expect(self, delimiter: str) -> None:
        if self.peek() != delimiter:
            self._fail(f"Expecting {delimiter!r} delimiter", self._place)
        self._place += 1

    def _read(self) -> None:
        """Drops what has been parsed, and at least doubles the rest: a long value is parsed few times."""
        self._line, self._column = self._locate(self._place)
        parts = [self._text[self._place :]]
        self._text, self._place, wanted = "", 0, max(_READ, len(parts[0]))
        while wanted > 0 and (piece := next(self._pieces, None)) is not None:
            parts.append(piece)
            wanted -= len(piece)
        self._text, self._ended = "".join(parts), wanted > 0
        if self._ended:  # so that a file that ends too soon is faulted at its last character
            self._text = self._text.rstrip()

    def _locate(self, place: int) -> tuple[int, int]:
        """Returns the line, and how many characters come before `place` on it."""
        if breaks := self._text.count("\n", 0, place):
            return self._line + breaks, place - self._text.rfind("\n", 0, place) - 1
        return self._line, self._column + place

    def _fail(self, fault: str, place: int) -> NoReturn:
        line, before = self._locate(place)
        message = f"{self._name}, line {line} is not JSON ({fault}, at column {before + 1})"
        raise ConfigError(message) from None


class _Member(NamedTuple):
    """An array or an object inside the outermost object, as a range of a spool."""

    kind: type
    start: int
    stop: int


def _items(scanner: _Scanner, name: str) -> Iterator[Any]:
    if scanner.peek() == "[":
        yield from scanner.items()
        scanner.finish()
    elif scanner.peek() == "{":
        yield from _unwrapped(scanner, name)
    else:
        document = scanner.value()
        scanner.finish()
        raise ConfigError(f"{name} holds a {type(document).__name__}, not an array of rows")


def _unwrapped(scanner: _Scanner, name: str) -> Iterator[Any]:
    """Only the end of an object shows which array holds the rows, or that the object is itself one row."""
    spool: Spool[Any] = Spool()
    document: dict[str, Any] = {}
    count = 0
    for key in scanner.names():
        if kind := {"[": list, "{": dict}.get(scanner.peek()):
            start = count
            for item in scanner.items() if kind is list else ((k, scanner.value()) for k in scanner.names()):
                spool.append(item)
                count += 1
            document[key] = _Member(kind, start, count)
        else:
            document[key] = scanner.value()
    scanner.finish()

    members = {key: value for key, value in document.items() if isinstance(value, _Member)}
    if inside := [members[key] for key in _WRAPPERS if key in members and members[key].kind is list]:
        return itertools.islice(spool, inside[0].start, inside[0].stop)
    by_column = bool(document) and len(members) == len(document)
    keys = ", ".join(itertools.islice(document, 5))
    valid = not by_column or "messages" in document or "prompt" in document
    require(valid, f"{name} holds an object with the keys {keys}, not an array of rows")
    items = list(spool)
    return iter([document | {key: kind(items[start:stop]) for key, (kind, start, stop) in members.items()}])
