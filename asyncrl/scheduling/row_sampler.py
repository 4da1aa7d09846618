"""The order in which rows are leased. The sources and the seed alone fix it, so a resume repeats it."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from msgspec import Struct

from asyncrl.scheduling.ledger import RowId
from asyncrl.types import Row
from asyncrl.utils.seeds import derive_seed


class Shelf(Struct, frozen=True):
    """A source, as the buffer holds it."""

    name: str
    rows: Sequence[Row]
    weight: float | None = None
    left_out: frozenset[int] = frozenset()
    growing: bool = False  # an iterator's rows, which the driver adds to
    ended: bool = False

    @property
    def size(self) -> int:
        return len(self.rows) - len(self.left_out)


class Mix:
    """Sources take turns by weight, and each starts a new epoch when its rows run out.

    The order ends when every list has been through `epochs`. With no weights, each source weighs its size,
    so that all end their epochs together.
    """

    def __init__(self, shelves: Sequence[Shelf], epochs: int | None, seed: int | None) -> None:
        """Without a seed, rows come in their own order."""
        self.rows = {shelf.name: shelf.rows for shelf in shelves}
        self.drawn: Counter[str] = Counter()  # from each iterator
        self.growing = {shelf.name for shelf in shelves if shelf.growing and not shelf.ended}
        self._shelves, self._epochs, self._seed = shelves, epochs, seed

    @property
    def waits_for(self) -> list[str]:
        """The iterators that have yet to give their next row. Until they do, the order cannot go on."""
        return [name for name in self.growing if len(self.rows[name]) <= self.drawn[name]]

    def __iter__(self) -> Iterator[RowId]:
        lists = {shelf.name: shelf.size for shelf in self._shelves if not shelf.growing}
        by_size = len(lists) == len(self._shelves) and all(shelf.weight is None for shelf in self._shelves)
        turns = (
            _timed(self._stream(s) if s.growing else self._cycle(s), s.size if by_size else s.weight or 1)
            for s in self._shelves
        )
        left = self._epochs * sum(lists.values()) if self._epochs and lists else None
        for _, row in heapq.merge(*turns):
            yield row
            due = left and row.source in lists and row.epoch < (self._epochs or 0)
            if left and due and not (left := left - 1):
                return

    def _cycle(self, shelf: Shelf) -> Iterator[RowId]:
        for epoch in itertools.count():
            numbers = np.delete(np.arange(len(shelf.rows), dtype=np.int32), list(shelf.left_out))
            if self._seed is not None:
                np.random.default_rng(derive_seed(self._seed, shelf.name, epoch)).shuffle(numbers)
            for number in numbers:
                yield RowId(epoch, int(number), shelf.name)

    def _stream(self, shelf: Shelf) -> Iterator[RowId]:
        while (number := self.drawn[shelf.name]) < len(shelf.rows):
            self.drawn[shelf.name] += 1
            yield RowId(0, number, shelf.name)
        assert shelf.name not in self.growing, "the order went on while it was waiting for a row"


def count_rows(lists: Sequence[Shelf], epochs: int) -> int:
    """About how many rows the order has."""
    if all(shelf.weight is None for shelf in lists):
        return epochs * sum(shelf.size for shelf in lists)
    longest = max(shelf.size / (shelf.weight or 1) for shelf in lists)
    return round(epochs * longest * sum(shelf.weight or 1 for shelf in lists))


def _timed(rows: Iterable[RowId], weight: float) -> Iterator[tuple[float, RowId]]:
    return (((turn + 0.5) / weight, row) for turn, row in enumerate(rows))
