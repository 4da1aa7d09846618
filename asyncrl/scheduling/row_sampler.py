"""The order in which rows are leased. It depends only on the sources and seed, so a resume repeats it."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from msgspec import Struct

from asyncrl.data.sources import checksum
from asyncrl.scheduling.ledger import RowId
from asyncrl.types import Array, Row
from asyncrl.utils.seeds import derive_seed


class SourceRows(Struct, frozen=True):
    """The buffer's view of a data source."""

    name: str
    rows: Sequence[Row]
    weight: float | None = None
    left_out: frozenset[int] = frozenset()
    growing: bool = False  # True for an iterator, whose rows the driver keeps adding
    ended: bool = False

    @property
    def size(self) -> int:
        return len(self.rows) - len(self.left_out)


class RowSampler:
    """Interleaves the sources by weight. Each starts a new epoch when its rows run out.

    It ends when every list has completed `epochs`. With no weights, each source is weighted by its size,
    so that all end their epochs together.
    """

    def __init__(self, sources: Sequence[SourceRows], epochs: int | None, seed: int | None) -> None:
        """Without a seed, rows are not shuffled."""
        self.rows = {source.name: source.rows for source in sources}
        self.drawn: Counter[str] = Counter()  # rows taken from each iterator
        self.checksums: Counter[str] = Counter()  # of those rows
        self.growing = {source.name for source in sources if source.growing and not source.ended}
        self.sizes = {source.name: source.size for source in sources if not source.growing}  # of the lists
        self._sources, self._epochs, self._seed = sources, epochs, seed

    @property
    def epoch_length(self) -> int:
        """About how many rows it takes for every list to complete an epoch. 0 if there is no list."""
        if rows := count_rows(self._sources, 1):
            return rows
        longest = max(self.sizes.get(source.name, 0) / (source.weight or 1) for source in self._sources)
        return round(longest * sum(source.weight or 1 for source in self._sources))

    @property
    def waits_for(self) -> list[str]:
        """The iterators whose next row has not arrived. Do not take another row until this is empty."""
        return [name for name in self.growing if len(self.rows[name]) <= self.drawn[name]]

    def __iter__(self) -> Iterator[RowId]:
        lists = self.sizes
        by_size = len(lists) == len(self._sources) and all(source.weight is None for source in self._sources)
        turns = (
            _keyed(self._stream(s) if s.growing else self._cycle(s), s.size if by_size else s.weight or 1)
            for s in self._sources
        )
        left = self._epochs * sum(lists.values()) if self._epochs and lists else None
        for _, row in heapq.merge(*turns):
            yield row
            due = left and row.source in lists and row.epoch < (self._epochs or 0)
            if left and due and not (left := left - 1):
                return

    def order(self, name: str, epoch: int) -> Array:
        """The numbers of a list's rows, as they come in this epoch."""
        source = next(each for each in self._sources if each.name == name)
        numbers = np.delete(np.arange(len(source.rows), dtype=np.int32), list(source.left_out))
        if self._seed is not None:
            np.random.default_rng(derive_seed(self._seed, name, epoch)).shuffle(numbers)
        return numbers

    def _cycle(self, source: SourceRows) -> Iterator[RowId]:
        for epoch in itertools.count():
            for number in self.order(source.name, epoch):
                yield RowId(epoch, int(number), source.name)

    def _stream(self, source: SourceRows) -> Iterator[RowId]:
        while (number := self.drawn[source.name]) < len(source.rows):
            self.drawn[source.name] += 1
            self.checksums[source.name] = checksum([source.rows[number]], self.checksums[source.name])
            yield RowId(0, number, source.name)
        assert source.name not in self.growing, "the order went on while it was waiting for a row"


def count_rows(lists: Sequence[SourceRows], epochs: int | None) -> int | None:
    """Estimates how many rows a RowSampler will yield. None if it never ends, or an iterator decides."""
    if epochs is None or any(source.growing for source in lists):
        return None
    if all(source.weight is None for source in lists):
        return epochs * sum(source.size for source in lists)
    longest = max(source.size / (source.weight or 1) for source in lists)
    return round(epochs * longest * sum(source.weight or 1 for source in lists))


def _keyed(rows: Iterable[RowId], weight: float) -> Iterator[tuple[float, RowId]]:
    return (((turn + 0.5) / weight, row) for turn, row in enumerate(rows))
