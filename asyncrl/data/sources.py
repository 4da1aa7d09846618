"""Data sources for a buffer: lists of rows, or iterators."""

import json
import threading
import time
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, structs

from asyncrl.data.image_columns import FOLDER, has_images
from asyncrl.data.image_parts import is_picture
from asyncrl.data.memory import enough_memory
from asyncrl.data.rows import Rows, name_of
from asyncrl.errors import ConfigError, require, require_positive
from asyncrl.types import Row


class RowIterator:
    """Wraps an iterator, which stays in the driver. Its rows are stored in `rows` for the buffer to read."""

    def __init__(self, source: Iterable[Row], name: str) -> None:
        self.rows = Rows()
        self.ended = False
        self._name = name
        self._iterator = iter(source)
        self._drawing = threading.Lock()

    def draw(self, total: int, seconds: float = float("inf")) -> None:
        """Reads until there are `total` rows, the iterator ends, or `seconds` have passed."""
        until = time.monotonic() + seconds
        with self._drawing:
            while not self.ended and (number := len(self.rows)) < total and time.monotonic() < until:
                try:
                    row = next(self._iterator)
                except StopIteration:
                    self.ended = True
                else:
                    check_row(row, self._name, number)
                    self.rows._extend([(number, dict(row))])


class Source(Struct, frozen=True, eq=False):
    """A named list or (possibly endless) iterator of rows. `weight` is its share of a mix's prompts."""

    rows: Any
    name: str = "train"
    weight: float | None = None
    env: Any = None  # overrides the generator's env

    def __post_init__(self) -> None:
        require(self.name and isinstance(self.name, str), f"a source's name must be text, not {self.name!r}")
        require_positive(weight=self.weight)
        structs.force_setattr(self, "rows", adopt(self.rows, f"the data {self.name!r}"))


def iterators_of(sources: Iterable[Source]) -> dict[str, RowIterator]:
    """Returns the sources that are iterators, by name."""
    return {source.name: source.rows for source in sources if isinstance(source.rows, RowIterator)}


def adopt(rows: Any, name: str) -> Any:
    """Validates `rows`, and returns them as a sequence or a RowIterator."""
    if hasattr(rows, "iloc"):  # pandas
        rows = rows.to_dict("records")
    valid = not isinstance(rows, str | bytes | Path | Mapping)
    sized = hasattr(rows, "__len__") and hasattr(rows, "__getitem__")
    valid &= sized or isinstance(rows, Iterable | RowIterator)
    require(valid, f"{name} must be a list of dicts, not a {type(rows).__name__}; load_rows reads a file")
    if sized:
        require(len(rows), f"{name} has no rows")
        for number, row in enumerate(rows if isinstance(rows, list | tuple) else [rows[0]]):
            check_row(row, name, number)
        return rows
    iterator = rows if isinstance(rows, RowIterator) else RowIterator(rows, name)
    iterator.draw(1)
    require(len(iterator.rows), f"{name} has no rows")
    return iterator


def check_row(row: object, name: str, number: int) -> None:
    if not hasattr(row, "keys"):
        raise ConfigError(f"{name}, row {number} is a {type(row).__name__}, not a dict")


def fingerprint(rows: Sequence[Row] | RowIterator, *, as_first_release: bool = False) -> str:
    """Identifies the rows of a run. The first release read some files differently, and skipped arrays."""
    if isinstance(rows, RowIterator):
        return "an iterator"
    if as_first_release and isinstance(rows, Rows) and rows._verbatim:
        rows = rows._verbatim()
    with enough_memory(name_of(rows, "the data")):
        return f"{len(rows)} rows with checksum {checksum(rows, arrays=not as_first_release):08x}"


def checksum(rows: Iterable[Row], start: int = 0, *, arrays: bool = True) -> int:
    """A value that is neither JSON-serializable nor an array or an image counts only by its type."""

    def plain(value: Any) -> Any:
        if arrays and is_picture(value):
            return zlib.crc32(value.tobytes())
        return value.tolist() if arrays and hasattr(value, "tolist") else type(value).__name__

    encoder = msgspec.json.Encoder(enc_hook=plain, order="deterministic")
    for row in map(dict, rows):
        if FOLDER in row and has_images(row):  # the data may move
            del row[FOLDER]
        try:
            encoded = encoder.encode(row)
        except (TypeError, ValueError):  # non-string keys, or a lone surrogate
            encoded = json.dumps(row, skipkeys=True, default=plain).encode()
        start = zlib.crc32(encoded, start)
    return start
