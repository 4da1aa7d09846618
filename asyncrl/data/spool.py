"""Values that a reader must see again, kept on disk if they are large."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

_IN_MEMORY = 1 << 20  # bytes


class Spool(Generic[T]):
    """It can be iterated any number of times, once everything has been appended."""

    def __init__(self, values: Iterable[T] = ()) -> None:
        self._file, self._size = tempfile.SpooledTemporaryFile(_IN_MEMORY), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for value in values:
            self.append(value)

    def append(self, value: T) -> None:
        self._size += self._file.write(pickle.dumps(value))

    def __iter__(self) -> Iterator[T]:
        place = 0
        while place < self._size:
            self._file.seek(place)
            value = pickle.load(self._file)
            place = self._file.tell()
            yield value
