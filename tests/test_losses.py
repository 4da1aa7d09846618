"""Each loss against a value and a gradient worked out by hand, and against other ways to cut the batch."""

import math

import pytest
import torch

from asyncrl import ConfigError, MicroBatch, losses
from asyncrl.advantages import centred, leave_one_out
from asyncrl.config.lr_schedules import rate_at
from tests.helpers.batches import make_group

LOG = math.log(0.2)  # the learner's logprob of every token


def apply(loss, tokens, boundaries=None):
    """Each token is (r, w, advantage): the learner over the step's start, and that over the sampler."""
    r, w, advantages = torch.tensor(tokens, dtype=torch.float64).T
    logprobs = torch.full_like(r, LOG, requires_grad=True)
    start = LOG - r.log()
    edges = torch.tensor(boundaries or [0, len(tokens)])
    batch = MicroBatch(edges, start - w.log(), advantages, {}, start, torch.full_like(r, math.log(0.4)))
    values, metrics = loss.function(logprobs, batch)
    values.sum().backward()
    return values.tolist(), logprobs.grad.tolist(), metrics["clipped"].tolist()


@pytest.mark.parametrize(
    ("loss", "token", "value", "gradient", "clipped"),
    [
        (losses.ppo(0.9, 1.1), (1.1, 1.1, 2), -2.2, 0, True),
        (losses.decoupled_ppo(), (1.1, 3, 2), -6.6, -6.6, False),
        (losses.decoupled_ppo(), (1.5, 0.1, 2), -0.256, 0, True),
        (losses.decoupled_ppo(), (0.5, 2, -1), 1.6, 0, True),
        (losses.decoupled_ppo(), (1, 6, 2), 0, 0, True),
        (losses.truncated_is(), (1.1, 1.5, 2), -3.3, -3.3, False),
        (losses.truncated_is(), (1.1, 6, -1), 2.2, 2.2, True),
        (losses.masked_is(), (1.1, 0.6, 2), -1.32, -1.32, False),
        (losses.masked_is(), (1.1, 0.4, 2), 0, 0, True),
        (losses.masked_is(), (1, math.exp(89), 0), 0, 0, True),
        (losses.cispo(), (1.5, 2, 2), -6 * LOG, -6, False),
        (losses.cispo(), (2, 4, -1), 5 * LOG, 5, True),
        (losses.with_kl(losses.ppo(), 0.1), (1, 1, 2), -2 + 0.1 * (1 - math.log(2)), -2.1, False),
    ],
)
def test_a_tokens_loss(loss, token, value, gradient, clipped):
    values, gradients, was_clipped = apply(loss, [token])
    assert values == [pytest.approx(value)]
    assert gradients == [pytest.approx(gradient)]
    assert was_clipped == [clipped]


def test_gspo_clips_whole_sequences():
    """Geometric means of 1.1 and 2. The first sequence's own tokens are far outside the bounds."""
    tokens = [(4, 1, 2), (1.21 / 4, 1, 2), (1, 1, 1), (8, 1, 1), (1, 1, 1)]
    values, gradient, clipped = apply(losses.gspo(0.8, 1.2), tokens, [0, 2, 5])
    assert values == pytest.approx([-2.2] * 2 + [-1.2] * 3)
    assert gradient == pytest.approx([-2.2] * 2 + [0] * 3)
    assert clipped == [False] * 2 + [True] * 3
    assert losses.gspo().reduction == "sequence_mean"


def test_bounds_that_are_the_wrong_way_round_are_refused():
    with pytest.raises(ConfigError, match="either side of 1"):
        losses.gspo(3e-4, 4e-4)


def test_the_other_advantages():
    group = make_group([1] * 4, [1, 0, 0, 3])
    assert centred(group) == [0, -1, -1, 2]
    assert leave_one_out(group) == pytest.approx([1 - 3 / 3, 0 - 4 / 3, 0 - 4 / 3, 3 - 1 / 3])


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.854, 0.5, 0.146])],
)
def test_schedules(schedule, rates):
    assert [rate_at(step, 5, 1, schedule) for step in range(1, 6)] == pytest.approx([0.5, *rates], abs=1e-3)
