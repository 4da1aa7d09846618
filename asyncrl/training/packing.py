"""Packs sequences end to end into micro-batches (packs) under a token budget.

A prefix that sequences share is computed once. Each sequence adds a segment to the pack: its tokens past
the prefix that it shares with the one before it. That segment attends to the keys of the whole sequence. On
the plain path nothing is shared and each sequence becomes a padded row, so there the budget counts rows.
"""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct, structs

from asyncrl.training import prefix_tree
from asyncrl.types import Array, ImageSpan


class Datum(Struct, frozen=True, eq=False):
    """A sequence to train on. Each column has a value per target (a token in the loss mask)."""

    tokens: Array
    mask: Array
    columns: dict[str, Array]  # temperature, weights, advantages, sampler_logprobs, lags
    extras: dict[str, Array] = {}
    targets: Array | None = None  # by default, the next tokens
    experts: Array | None = None  # the engine's: (tokens but the last, layers, experts per token)
    images: tuple[ImageSpan, ...] = ()

    @property
    def prompt_length(self) -> int:
        return int(self.mask.argmax())


class Pack(Struct, frozen=True, eq=False):
    tokens: Array
    positions: Array
    query_ends: Array  # segment i's queries are tokens[query_ends[i]:query_ends[i + 1]]
    key_ends: Array
    keys: Array  # token indices: segment i's keys are keys[key_ends[i]:key_ends[i + 1]]
    sources: Array  # for each target, the token whose output predicts it
    targets: Array
    boundaries: Array  # cumulative number of targets per sequence, starting at 0
    columns: dict[str, Array]
    extras: dict[str, Array]
    filler: bool = False  # a dummy, so that every rank runs the same number of packs
    experts: Array | None = None  # as in Datum, with -1 where they are unknown
    images: tuple[ImageSpan, ...] = ()  # by their places in `tokens`

    def sequences(self) -> list[Array]:
        """Returns each segment's keys: the token indices of its whole sequence."""
        return np.split(self.keys, self.key_ends[1:-1])


class _Branch(Struct, frozen=True):
    """A sequence in the batch's prefix tree."""

    number: int  # its place in the batch
    datum: Datum
    shared: int  # tokens, with the branch before it
    experts: Array | None  # a shared token has the same ones in every sequence, however they are packed

    @property
    def length(self) -> int:
        return len(self.datum.tokens) - 1  # the last token predicts nothing


def pack_for_ranks(
    data: Sequence[Datum], budget: int, ranks: int, padded: bool = False, copy_cost: float = 0
) -> list[list[Pack]]:
    """Gives each rank the same number of packs, of similar size. An oversized sequence gets its own.

    `copy_cost` is what a shared token counts against the budget, for each further sequence.
    """
    branches = _branches(data)
    if padded:
        packs = [_pack(rows, shares=False) for rows in _fill_rows(branches, budget, ranks)]
    else:
        lengths, shared = [each.length for each in branches], [each.shared for each in branches]
        runs = prefix_tree.cut(lengths, shared, budget, copy_cost, ranks)
        packs = sorted((_pack(branches[run.start : run.stop]) for run in runs), key=lambda p: -len(p.tokens))
    packs += [_filler() for _ in range(-len(packs) % ranks if packs else ranks)]
    return [packs[rank::ranks] for rank in range(ranks)]


def as_rows(pack: Pack) -> tuple[Array, Array]:
    """Returns the token indices of each sequence, padded with its last, and the row of each target."""
    segments = np.searchsorted(pack.query_ends, pack.sources[pack.boundaries[1:] - 1], side="right") - 1
    starts, ends = pack.key_ends[segments, None], pack.key_ends[segments + 1, None]
    rows = pack.keys[np.minimum(starts + np.arange((ends - starts).max()), ends - 1)]
    return rows, np.repeat(np.arange(len(rows)), np.diff(pack.boundaries))


def _branches(data: Sequence[Datum]) -> list[_Branch]:
    """With router replay only prompts are shared: a sampled token keeps the experts that sampled it."""
    routed = next((datum.experts for datum in data if datum.experts is not None), None)
    numbers: dict[str, int] = {}
    inputs = [_with_image_numbers(datum, numbers)[:-1] for datum in data]
    limits = [len(datum.tokens) if routed is None else datum.prompt_length for datum in data]
    branches: list[_Branch] = []
    for number, shared in zip(*prefix_tree.sort_by_prefix(inputs, limits), strict=True):
        experts = None
        if routed is not None:
            own = data[number].experts
            experts = np.full((len(inputs[number]), *routed.shape[1:]), -1 if own is None else own, np.int16)
            if branches and (before := branches[-1].experts) is not None:
                experts[:shared] = before[:shared]
        branches.append(_Branch(number, data[number], shared, experts))
    return branches


def _with_image_numbers(datum: Datum, numbers: dict[str, int]) -> Array:
    """Images of one size have the same tokens, so here each has a negative number in their place."""
    tokens = datum.tokens.copy() if datum.images else datum.tokens
    for image in datum.images:
        tokens[image.start : image.end] = numbers.setdefault(image.digest, -1 - len(numbers))
    return tokens


def _fill_rows(branches: list[_Branch], budget: int, ranks: int) -> list[list[_Branch]]:
    """Takes the longest first, so that a pack's rows need little padding."""
    budget = min(budget, math.ceil(sum(each.length for each in branches) / ranks)) if ranks > 1 else budget
    bins: list[list[_Branch]] = []
    for branch in sorted(branches, key=lambda each: (-each.length, each.number)):
        if not bins or (len(bins[-1]) + 1) * bins[-1][0].length > budget:
            bins.append([])
        bins[-1].append(branch)
    return bins


def _pack(branches: list[_Branch], *, shares: bool = True, filler: bool = False) -> Pack:
    tokens, positions, keys, experts = [], [], [], []
    images: list[ImageSpan] = []
    sources: dict[int, Array] = {}
    places, used = np.arange(0), 0  # where each token of the current sequence is in the pack
    for branch in branches:
        shared = branch.shared if shares and used else 0
        own = branch.datum.tokens[shared:-1]
        places = np.concatenate([places[:shared], np.arange(used, used := used + len(own))])
        sources[branch.number] = places[branch.datum.mask[1:]]
        if len(own):
            tokens.append(own)
            positions.append(np.arange(shared, len(places)))
            keys.append(places)
            experts += [] if branch.experts is None else [branch.experts[shared:]]
            unshared = (image for image in branch.datum.images if image.start >= shared)
            images += [_moved(image, int(places[image.start])) for image in unshared]
    branches = sorted(branches, key=lambda each: each.number)  # a loss sees the batch's order
    data, ordered = [each.datum for each in branches], [sources[each.number] for each in branches]
    return Pack(
        tokens=np.concatenate(tokens),
        positions=np.concatenate(positions, dtype=np.int32),
        query_ends=_ends(tokens),
        key_ends=_ends(keys),
        keys=np.concatenate(keys, dtype=np.int32),
        sources=np.concatenate(ordered, dtype=np.int32),
        targets=np.concatenate([d.tokens[d.mask] if d.targets is None else d.targets for d in data]),
        boundaries=_ends(ordered),
        columns=_join([datum.columns for datum in data]),
        extras=_join([datum.extras for datum in data]),
        filler=filler,
        experts=np.concatenate(experts) if experts else None,
        images=tuple(images),
    )


def _moved(image: ImageSpan, start: int) -> ImageSpan:
    return structs.replace(image, start=start, end=start + image.end - image.start)


def _filler() -> Pack:
    datum = Datum(np.zeros(2, np.int32), np.array([False, True]), {"temperature": np.ones(1, np.float32)})
    return _pack(_branches([datum]), filler=True)


def _ends(pieces: list[Array]) -> Array:
    return np.cumsum([0, *map(len, pieces)], dtype=np.int32)


def _join(tables: list[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
