"""Packs against the sequences that went into them. A vocabulary of three makes them share prefixes."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.training import TrainerPath
from asyncrl.training.packing import Datum, pack_for_ranks


def datum(tokens, prompt=1, experts=None):
    tokens, mask = np.int32(tokens), np.arange(len(tokens)) >= prompt
    return Datum(tokens, mask, {"length": np.full(mask.sum(), len(tokens))}, experts=experts)


@st.composite
def batches(draw):
    sequences = draw(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=12), min_size=1, max_size=12))
    return [datum(tokens, draw(st.integers(1, len(tokens) - 1))) for tokens in sequences]


def contexts(pack, values):
    """For each target, the `values` of the tokens that its source attends to."""
    for source in pack.sources:
        segment = np.searchsorted(pack.query_ends, source, side="right") - 1
        keys = pack.keys[pack.key_ends[segment] : pack.key_ends[segment + 1]]
        assert pack.positions[keys].tolist() == list(range(len(keys)))
        assert keys[pack.positions[source]] == source
        yield tuple(values[keys[: pack.positions[source] + 1]].ravel())


def real_packs(data, *arguments, **options):
    shares = pack_for_ranks(data, *arguments, **options)
    assert len({len(packs) for packs in shares}) == 1
    return [pack for packs in shares for pack in packs if not pack.filler]


@given(batches(), st.integers(1, 60), st.integers(1, 4), st.booleans(), st.sampled_from([0, 0.25, 1]))
def test_every_target_sees_its_own_sequence_within_the_budget(data, budget, ranks, padded, copy_cost):
    seen = []
    for pack in real_packs(data, budget, ranks, padded, copy_cost):
        copies = len(pack.keys) - len(pack.tokens)
        assert len(pack.tokens) + copy_cost * copies <= budget or len(pack.boundaries) == 2
        seen += zip(contexts(pack, pack.tokens), pack.targets, pack.columns["length"], strict=True)
    wanted = [(tuple(d.tokens[:n]), d.tokens[n], len(d.tokens)) for d in data for n in np.flatnonzero(d.mask)]
    assert sorted(seen) == sorted(wanted)


@given(batches())
def test_a_pack_computes_each_prefix_once_and_keeps_the_batchs_order(data):
    [pack] = real_packs(data, 1000, 1)
    assert len(pack.tokens) == len({tuple(d.tokens[:n]) for d in data for n in range(1, len(d.tokens))})
    assert pack.targets.tolist() == [token for d in data for token in d.tokens[d.mask]]


@given(batches(), st.integers(1, 60), st.integers(1, 3), st.booleans())
def test_a_sampled_token_keeps_its_experts_and_a_prompt_has_the_same_in_any_packing(
    data, budget, ranks, padded
):
    data = [
        datum(d.tokens, d.prompt_length, np.full((len(d.tokens) - 1, 1, 1), n)) for n, d in enumerate(data)
    ]
    for number, each in enumerate(data):
        each.columns["number"] = np.full(each.mask.sum(), number)

    def experts_seen(packs):
        return sorted(
            pair for p in packs for pair in zip(p.columns["number"], contexts(p, p.experts), strict=True)
        )

    seen = experts_seen(real_packs(data, budget, ranks, padded))
    assert seen == experts_seen(real_packs(data, 1000, 1))
    assert all(set(experts[data[number].prompt_length :]) <= {number} for number, experts in seen)


def groups(count, prompt, own, system=0):
    return [
        datum([0] * system + [1 + group] * prompt + [100 + member] * (own + 1), system + prompt)
        for member in range(8)
        for group in range(count)
    ]


def test_a_long_prompt_is_not_computed_twice_to_fill_a_pack():
    assert [len(pack.tokens) for pack in real_packs(groups(3, 200, 50), 1000, 1)] == [600] * 3


def test_a_short_prompt_is():
    packs = real_packs(groups(3, 10, 74), 1000, 1)
    assert (len(packs), sum(len(pack.tokens) for pack in packs)) == (2, 3 * 602 + 10)


def test_groups_share_a_system_prompt():
    assert [len(pack.tokens) for pack in real_packs(groups(4, 10, 5, system=800), 1000, 1)] == [1000]


def test_ranks_get_even_shares():
    assert [len(pack.tokens) for pack in real_packs(groups(8, 20, 10), 700, 4)] == [200] * 4


def test_sequences_over_the_budget_share_their_prompt_only_if_the_budget_may_grow():
    def sizes(grows):
        return [
            len(pack.tokens) for pack in TrainerPath(100, budget_grows=grows).pack(groups(1, 200, 5), 1)[0]
        ]

    assert (sizes(False), sizes(True)) == ([205] * 8, [240])
