"""Finds the prefixes that sequences share, and cuts the sequences into micro-batches that keep them together.

In sorted order, a sequence shares its longest prefix with the one just before it. So that order, with the
length of each such prefix, describes the whole tree.
"""

import itertools
import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

import numpy as np

from asyncrl.types import Array

_BATCH_COST = 1 / 32  # of the budget: how many tokens are worth computing twice to save a micro-batch
_BUDGET_STEPS = 64


def sort_by_prefix(sequences: Sequence[Array], limits: Sequence[int]) -> tuple[list[int], list[int]]:
    """Returns the order, and how many tokens each takes from the one before it: at most its limit."""
    heads = [np.asarray(each[:limit], np.int32) for each, limit in zip(sequences, limits, strict=True)]
    order = sorted(range(len(heads)), key=lambda number: heads[number].tobytes())
    shared = [_common_length(sequences[before], heads[after]) for before, after in itertools.pairwise(order)]
    return order, [0, *shared][: len(order)]


def cut(
    lengths: Sequence[int], shared: Sequence[int], budget: int, copy_cost: float, ranks: int
) -> list[range]:
    """Returns runs of the sorted sequences. One that is over the budget by itself gets its own.

    A shared token counts `copy_cost` for each further sequence, since a recurrent layer copies it.
    """
    sizes = np.subtract(lengths, (1 - copy_cost) * np.array(shared))
    runs_within = partial(_cheapest_runs, sizes, np.array(lengths))
    runs = runs_within(budget)
    if ranks == 1:
        return runs
    # Every rank runs as many micro-batches as the others, and waits for them. So make those even.
    count = ranks * math.ceil(len(runs) / ranks)
    smaller = [budget * step / _BUDGET_STEPS for step in range(1, _BUDGET_STEPS + 1)]
    first = bisect_left(smaller, True, key=lambda each: len(runs_within(each)) <= count)
    return runs_within(smaller[first])


def _cheapest_runs(sizes: Array, lengths: Array, budget: float) -> list[range]:
    """A dynamic program. The first sequence of a run has none before it, and computes its prefix again."""
    ends, again = np.cumsum(sizes), lengths - sizes
    earliest = np.searchsorted(np.maximum.accumulate(ends - lengths), ends - budget)  # start, for each last
    cost_from = again + _BATCH_COST * budget  # of the best cuts before here, and a run that starts here
    starts = []
    for last in range(len(sizes)):
        low = min(earliest[last], last)
        starts.append(start := low + int(cost_from[low : last + 1].argmin()))
        cost_from[last + 1 : last + 2] += cost_from[start]
    runs, end = [], len(sizes)
    while end:
        runs.append(range(starts[end - 1], end))
        end = runs[-1].start
    return runs[::-1]


def _common_length(one: Array, other: Array) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length
