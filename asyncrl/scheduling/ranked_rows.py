"""Reorders the rows within each epoch of each list, as a curriculum ranks them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from asyncrl.scheduling.ledger import RowId
from asyncrl.scheduling.row_sampler import RowSampler
from asyncrl.types import Array

SavedOrder = tuple[str, int, bytes]  # a source, an epoch, and its last rows' numbers
Rank = Callable[[str, int, Array], Array | None]  # gives a key for each number, or None if it has failed
_NUMBER = "<i4"


class RankedRows:
    """The sources take turns as in the RowSampler, and each epoch still has each row once.

    Ranks cannot be computed again later, so checkpoints keep the orders. An epoch that was begun in such an
    order must go on from it, even in a run that now has no curriculum.
    """

    def __init__(self, rows: RowSampler, rank: Rank | None, saved: Sequence[SavedOrder], taken: int) -> None:
        """The first `taken` rows were used before the checkpoint, and are not ranked again."""
        self._unranked, self._rank, self._taken = rows, rank, taken
        # An order may begin within its epoch, so it is indexed from the end.
        self._orders: dict[tuple[str, int], Array] = {
            (source, epoch): np.frombuffer(numbers, _NUMBER) for source, epoch, numbers in saved
        }
        self._kept = set(self._orders)

    def __iter__(self) -> Iterator[RowId]:
        counts: Counter[str] = Counter()
        ranked: dict[str, int] = {}  # each source's latest epoch
        for position, row in enumerate(self._unranked):
            size, key = self._unranked.sizes.get(row.source), (row.source, row.epoch)
            counts[row.source] += 1
            if size is None or position < self._taken:
                yield row
                continue
            from_end = (counts[row.source] - 1) % size - size
            if ranked.get(row.source) != row.epoch and key not in self._kept:
                self._sort(*key, from_end)
            ranked[row.source] = row.epoch
            yield row._replace(number=int(self._orders[key][from_end])) if key in self._orders else row

    def rank_again(self) -> None:
        """For a new curriculum: it also orders what is left of the epochs that have begun."""
        self._kept.clear()

    def used(self, row: RowId) -> None:
        """Forgets the order of the epoch before this row's, to which no resume can go back."""
        self._orders.pop((row.source, row.epoch - 1), None)

    def save(self) -> list[SavedOrder]:
        return [(*key, numbers.astype(_NUMBER).tobytes()) for key, numbers in self._orders.items()]

    def _sort(self, source: str, epoch: int, from_end: int) -> None:
        if self._rank:
            order = self._orders.get((source, epoch))
            left = (self._unranked.order(source, epoch) if order is None else order)[from_end:]
            if (keys := self._rank(source, epoch, left)) is not None:
                self._orders[source, epoch] = left[np.argsort(keys, kind="stable")]
