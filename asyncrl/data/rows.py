"""Rows on disk, so that memory does not grow with a data set."""

import itertools
import operator
import pickle
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, TypeVar, overload

from asyncrl.utils.shared_file import SharedFile

T = TypeVar("T")

_ENTRY = struct.Struct("qqq")  # a row's offset, its size, and its line number in the source file
_BLOCK_ROWS, _BLOCK_BYTES = 256, 1 << 20  # what is written or read at once, unless one row is larger
SMALL = 32 << 20  # bytes


class Rows(Sequence[dict[str, Any]]):
    """A read-only list. A copy in another process on the same machine also sees rows added later."""

    def __init__(self, place: str = "") -> None:
        """`place` prefixes line numbers in errors, as in "train.csv, line". Empty if rows may be added."""
        self._place = place
        # Loads the file as the first release did. Its runs have the checksum of those rows.
        self._verbatim: Callable[[], Rows] | None = None
        self._data, self._index = SharedFile(), SharedFile()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickles a small file's rows by value, so the reader needs no access to this process's files."""
        if self._place and self._data.size <= SMALL:
            return list, (list(self),)
        return super().__reduce_ex__(protocol)

    def __len__(self) -> int:
        return self._index.size // _ENTRY.size

    @overload
    def __getitem__(self, which: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, which: slice) -> list[dict[str, Any]]: ...
    def __getitem__(self, which: int | slice) -> Any:
        chosen = range(len(self))[which]
        if isinstance(chosen, range):
            return [self[n] for n in chosen]
        return next(self._read(self._entries(chosen, 1)))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for first in range(0, len(self), _BLOCK_ROWS):
            for entries in _blocks(self._entries(first, _BLOCK_ROWS), lambda entry: entry[1]):
                yield from self._read(entries)

    def __add__(self, other: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
        return [*self, *other]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | Rows):
            return False
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        return f"<{len(self)} rows>"

    def where(self, number: int) -> str:
        """Returns the row's file and line, or "" if it did not come from a file."""
        return self._place and f"{self._place} {self._entries(number, 1)[0][2]}"

    def _extend(self, numbered: Iterable[tuple[int, dict[str, Any]]]) -> None:
        pickled = ((line, pickle.dumps(row)) for line, row in numbered)
        for block in _blocks(pickled, lambda pair: len(pair[1])):
            starts = itertools.accumulate((len(data) for _, data in block), initial=self._data.size)
            placed = zip(starts, block, strict=False)
            entries = [_ENTRY.pack(at, len(data), line) for at, (line, data) in placed]
            self._data.append(b"".join(data for _, data in block))
            self._index.append(b"".join(entries))  # second, so that a reader never sees half a row

    def _entries(self, first: int, count: int) -> list[tuple[int, ...]]:
        return list(_ENTRY.iter_unpack(self._index.read(first * _ENTRY.size, count * _ENTRY.size)))

    def _read(self, entries: list[tuple[int, ...]]) -> Iterator[dict[str, Any]]:
        base = entries[0][0]
        data = self._data.read(base, entries[-1][0] + entries[-1][1] - base)
        return (pickle.loads(data[start - base : start - base + size]) for start, size, _ in entries)


def name_of(rows: object, otherwise: str) -> str:
    """Returns the file that the rows came from, for errors."""
    return (isinstance(rows, Rows) and rows._place.rpartition(", ")[0]) or otherwise


def place_of(name: str, rows: object, number: int) -> str:
    """Names a row for an error, by its file and line if it has them."""
    return f"{(isinstance(rows, Rows) and rows.where(number)) or name}, row {number}"


def _blocks(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    block, size = [], 0
    for item in items:
        block.append(item)
        size += size_of(item)
        if size >= _BLOCK_BYTES or len(block) == _BLOCK_ROWS:
            yield block
            block, size = [], 0
    if block:
        yield block
