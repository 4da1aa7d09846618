import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from asyncrl import Advantage, Loss, MicroBatch
from asyncrl.advantages import group_relative
from asyncrl.losses import ppo
from asyncrl.training.batching import prepare
from asyncrl.training.packing import pack_for_ranks
from tests.helpers.batches import make_group

GRPO = Advantage(group_relative)


def advantages(rewards):
    return group_relative(make_group([1] * len(rewards), rewards))


def test_equal_rewards_give_exactly_no_advantage():
    assert advantages([0.35] * 8) == [0] * 8


def test_advantages_are_standard_scores():
    assert advantages([0.35] * 7 + [0.95]) == pytest.approx([-(8**-0.5)] * 7 + [7 * 8**-0.5], rel=1e-4)


@given(st.lists(st.floats(-1e9, 1e9), min_size=2, max_size=8))
def test_advantages_are_bounded(rewards):
    assert all(abs(value) <= 2 * math.sqrt(len(rewards)) for value in advantages(rewards))


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [
        (1.1, 2, -2.2, -2.2),
        (0.5, 2, -1.0, -1.0),
        (1.5, 2, -2.56, 0),
        (0.5, -1, 0.8, 0),
        (3.0, -1, 3.0, 3.0),
        (9.0, -1, 5.0, 0),
        (math.exp(89), -1, 5.0, 0),
        (math.exp(89), 0, 0, 0),
    ],
)
def test_the_default_loss(ratio, advantage, loss, gradient):
    logprobs = torch.tensor([-2.0], requires_grad=True)
    batch = MicroBatch(
        torch.tensor([0, 1]), torch.tensor([-2 - math.log(ratio)]), torch.tensor([advantage]), {}
    )
    losses, _ = ppo().function(logprobs, batch)
    losses.sum().backward()
    assert losses.item() == pytest.approx(loss, abs=1e-5)
    assert logprobs.grad.item() == pytest.approx(gradient, abs=1e-5)


def test_a_token_without_a_finite_logprob_carries_no_loss():
    group = make_group([4, 2], [0, 1])
    group.trajectories[0].sequences[0].logprobs[-3:] = [np.nan, -np.inf, np.inf]
    data = prepare([group], GRPO, ppo())
    assert [datum.mask.sum() for datum in data] == [1, 2]
    assert all(np.isfinite(column).all() for datum in data for column in datum.columns.values())


def test_a_group_without_signal_counts_but_is_not_computed():
    flat, varied = make_group([3, 3], [1, 1]), make_group([1, 3], [0, 1])
    data = prepare([flat, varied], GRPO, ppo())
    assert np.concatenate([datum.columns["weights"] for datum in data]) == pytest.approx([0.1] * 4)
    assert len(prepare([flat, flat], GRPO, ppo())) == 2
    assert len(prepare([flat, varied], GRPO, Loss(ppo().function, ("rewards", "every_group")))) == 4


@pytest.mark.parametrize(
    ("reduction", "weights"),
    [("token_mean", [1 / 4] * 2), ("sequence_mean", [1 / 2, 1 / 6]), ("sum", [1, 1]), (10, [1 / 20] * 2)],
)
def test_reductions(reduction, weights):
    data = prepare([make_group([1, 5, 3], [0, None, 1])], GRPO, Loss(ppo().function, reduction=reduction))
    assert [datum.columns["weights"][0] for datum in data] == pytest.approx(weights)


def test_an_advantage_may_differ_by_token():
    by_place = Advantage(lambda group: [[np.arange(len(t.sequences[0].tokens))] for t in group.trajectories])
    data = prepare([make_group([1, 2], [0, 1], prompt=3)], by_place, ppo())
    assert [datum.columns["advantages"].tolist() for datum in data] == [[3], [3, 4]]


@given(
    lengths=st.lists(st.lists(st.integers(1, 40), min_size=2, max_size=4), min_size=1, max_size=5),
    budget=st.integers(8, 100),
    ranks=st.integers(1, 4),
)
def test_packing_keeps_every_target_and_the_ranks_in_step(lengths, budget, ranks):
    groups = [make_group(each, range(len(each)), seed=seed) for seed, each in enumerate(lengths)]
    data = prepare(groups, GRPO, ppo())
    shares = pack_for_ranks(data, budget, ranks)
    assert len({len(packs) for packs in shares}) == 1
    packs = [pack for packs in shares for pack in packs if not pack.filler]
    assert all(len(pack.tokens) <= budget or len(pack.boundaries) == 2 for pack in packs)
    packed = [piece.tolist() for pack in packs for piece in np.split(pack.targets, pack.boundaries[1:-1])]
    assert sorted(packed) == sorted(datum.tokens[datum.mask].tolist() for datum in data)


def test_a_group_computes_its_prompt_once():
    [[pack]] = pack_for_ranks(prepare([make_group([3, 4, 5], [0, 1, 1], prompt=50)], GRPO, ppo()), 1000, 1)
    assert len(pack.tokens) == 50 + 2 + 3 + 4
