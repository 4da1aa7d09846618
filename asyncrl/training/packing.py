"""Packs sequences end to end into micro-batches (packs) under a token budget.

Sequences that share a prompt form a prefix group, and their prompt is computed once: a pack holds the
prompt and then the rest of each sequence, which attends to the prompt's keys followed by its own.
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


class _PrefixGroup(Struct):
    members: list[Datum]
    size: int


def pack_for_ranks(data: Sequence[Datum], budget: int, ranks: int) -> list[list[Pack]]:
    """Gives each rank the same number of packs, of similar size. An oversized sequence gets its own."""
    groups = sorted(_prefix_groups(data, budget), key=lambda group: -group.size)
    needed = math.ceil(sum(min(group.size, budget) for group in groups) / budget)
    count = ranks * max(1, math.ceil(needed / ranks))
    while (bins := _spread(groups, count, budget)) is None:
        count += ranks
    packs = [_pack(chosen) if chosen else _filler() for chosen in bins]
    return [packs[rank::ranks] for rank in range(ranks)]


def _prefix_groups(data: Sequence[Datum], budget: int) -> list[_PrefixGroup]:
    groups = []
    newest: dict[bytes, _PrefixGroup] = {}
    for datum in data:
        shared = datum.prompt_length
        own = len(datum.tokens) - 1 - shared  # the last token predicts nothing
        group = newest.get(prompt := datum.tokens[:shared].tobytes())
        if group is None or group.size + own > budget:
            groups.append(group := _PrefixGroup([], shared))
            newest[prompt] = group
        group.members.append(datum)
        group.size += own
    return groups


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
    )


def _filler() -> Pack:
    datum = Datum(np.zeros(2, np.int32), np.array([False, True]), {"temperature": np.ones(1, np.float32)})
    return _pack([_PrefixGroup([datum], 1)], filler=True)


def _ends(pieces: list[Array]) -> Array:
    return np.cumsum([0, *map(len, pieces)], dtype=np.int32)


def _join(tables: list[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
