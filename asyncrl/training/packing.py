"""Packs sequences end to end into micro-batches (packs) under a token budget.

Sequences that share a prompt form a prefix group, and their prompt is computed once: a pack holds the
prompt and then the rest of each sequence, which attends to the prompt's keys followed by its own. On the
plain path each sequence becomes a padded row, so there the budget counts rows.
"""

import heapq
import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from asyncrl.types import Array


class Datum(Struct, frozen=True, eq=False):
    """A sequence to train on. Each column has a value per target (a token in the loss mask)."""

    tokens: Array
    mask: Array
    columns: dict[str, Array]  # temperature, weights, advantages, sampler_logprobs, lags
    extras: dict[str, Array] = {}
    targets: Array | None = None  # by default, the next tokens
    experts: Array | None = None  # the engine's: (tokens but the last, layers, experts per token)

    @property
    def prompt_length(self) -> int:
        return int(self.mask.argmax())


class Pack(Struct, frozen=True, eq=False):
    tokens: Array
    positions: Array
    query_ends: Array  # cu_seqlens_q: segment i's queries are tokens[query_ends[i]:query_ends[i + 1]]
    key_ends: Array
    keys: Array  # token indices: segment i's keys are keys[key_ends[i]:key_ends[i + 1]]
    sources: Array  # for each target, the token whose output predicts it
    targets: Array
    boundaries: Array  # cumulative number of targets per sequence, starting at 0
    columns: dict[str, Array]
    extras: dict[str, Array]
    filler: bool = False  # a dummy, so that every rank runs the same number of packs
    experts: Array | None = None  # as in Datum, with -1 where they are unknown


class _PrefixGroup(Struct):
    first: Datum  # with this prompt, in the whole batch. All take its experts there, however they are packed
    members: list[Datum]
    size: int


def pack_for_ranks(data: Sequence[Datum], budget: int, ranks: int, padded: bool = False) -> list[list[Pack]]:
    """Gives each rank the same number of packs, of similar size. An oversized sequence gets its own."""
    groups = sorted(_prefix_groups(data, -1 if padded else budget), key=lambda group: -group.size)
    bins = _fill_rows(groups, budget, ranks) if padded else _balance(groups, budget, ranks)
    packs = [_pack(chosen) if chosen else _filler() for chosen in bins]
    return [packs[rank::ranks] for rank in range(ranks)]


def as_rows(pack: Pack) -> tuple[Array, Array]:
    """Returns the token indices of each sequence, padded with its last, and the row of each target."""
    segments = np.searchsorted(pack.query_ends, pack.sources[pack.boundaries[1:] - 1], side="right") - 1
    starts, ends = pack.key_ends[segments, None], pack.key_ends[segments + 1, None]
    rows = pack.keys[np.minimum(starts + np.arange((ends - starts).max()), ends - 1)]
    return rows, np.repeat(np.arange(len(rows)), np.diff(pack.boundaries))


def _prefix_groups(data: Sequence[Datum], budget: int) -> list[_PrefixGroup]:
    groups = []
    newest: dict[bytes, _PrefixGroup] = {}
    for datum in data:
        shared = datum.prompt_length
        own = len(datum.tokens) - 1 - shared  # the last token predicts nothing
        group = newest.get(prompt := datum.tokens[:shared].tobytes())
        if group is None or group.size + own > budget:
            groups.append(group := _PrefixGroup(group.first if group else datum, [], shared))
            newest[prompt] = group
        group.members.append(datum)
        group.size += own
    return groups


def _fill_rows(groups: list[_PrefixGroup], budget: int, ranks: int) -> list[list[_PrefixGroup]]:
    """Takes the longest first, so that a bin's rows need little padding."""
    budget = min(budget, math.ceil(sum(group.size for group in groups) / ranks)) if ranks > 1 else budget
    bins: list[list[_PrefixGroup]] = []
    for group in groups:
        if not bins or (len(bins[-1]) + 1) * bins[-1][0].size > budget:
            bins.append([])
        bins[-1].append(group)
    return bins + [[]] * (-len(bins) % ranks)


def _balance(groups: list[_PrefixGroup], budget: int, ranks: int) -> list[list[_PrefixGroup]]:
    needed = math.ceil(sum(min(group.size, budget) for group in groups) / budget)
    count = ranks * max(1, math.ceil(needed / ranks))
    while (bins := _spread(groups, count, budget)) is None:
        count += ranks
    return bins


def _spread(groups: list[_PrefixGroup], count: int, budget: int) -> list[list[_PrefixGroup]] | None:
    """Puts each prefix group in the emptiest of `count` bins. Returns None if one does not fit."""
    bins: list[list[_PrefixGroup]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for group in groups:
        load, number = loads[0]
        if load and load + group.size > budget:
            return None
        bins[number].append(group)
        heapq.heapreplace(loads, (load + group.size, number))
    return bins


def _pack(groups: list[_PrefixGroup], *, filler: bool = False) -> Pack:
    tokens, positions, keys, sources = [], [], [], []
    used = 0
    for group in groups:
        shared = group.members[0].prompt_length
        prompt = np.arange(used, used := used + shared)
        tokens.append(group.members[0].tokens[:shared])
        positions.append(np.arange(shared))
        keys.append(prompt)
        for datum in group.members:
            own = datum.tokens[shared:-1]
            places = np.concatenate([prompt, np.arange(used, used := used + len(own))])
            sources.append(places[datum.mask[1:]])
            if len(own):
                tokens.append(own)
                positions.append(np.arange(shared, len(places)))
                keys.append(places)
    data = [datum for group in groups for datum in group.members]
    return Pack(
        tokens=np.concatenate(tokens),
        positions=np.concatenate(positions, dtype=np.int32),
        query_ends=_ends(tokens),
        key_ends=_ends(keys),
        keys=np.concatenate(keys, dtype=np.int32),
        sources=np.concatenate(sources, dtype=np.int32),
        targets=np.concatenate([d.tokens[d.mask] if d.targets is None else d.targets for d in data]),
        boundaries=_ends(sources),
        columns=_join([datum.columns for datum in data]),
        extras=_join([datum.extras for datum in data]),
        filler=filler,
        experts=_experts(groups),
    )


def _experts(groups: list[_PrefixGroup]) -> Array | None:
    pieces = []
    for group in groups:
        shared = group.first.prompt_length
        pieces += [
            (group.first, 0, shared),
            *((datum, shared, len(datum.tokens) - 1) for datum in group.members),
        ]
    shape = next((datum.experts.shape[1:] for datum, _, _ in pieces if datum.experts is not None), None)
    if shape is None:
        return None
    parts = [
        np.full((end - start, *shape), -1) if d.experts is None else d.experts[start:end]
        for d, start, end in pieces
    ]
    return np.concatenate(parts, dtype=np.int16)


def _filler() -> Pack:
    datum = Datum(np.zeros(2, np.int32), np.array([False, True]), {"temperature": np.ones(1, np.float32)})
    return _pack([_PrefixGroup(datum, [datum], 1)], filler=True)


def _ends(pieces: list[Array]) -> Array:
    return np.cumsum([0, *map(len, pieces)], dtype=np.int32)


def _join(tables: list[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
