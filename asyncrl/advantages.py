"""Advantages: how much better each trajectory did than could be expected."""

import statistics
from collections.abc import Callable, Sequence

from msgspec import Struct

from asyncrl.types import Array, Group

__all__ = ["Advantage", "centred", "group_relative", "leave_one_out"]

AdvantageFunction = Callable[[Group], Sequence[float | Sequence[Array]]]


class Advantage(Struct, frozen=True):
    """A function from a group to one entry for each trajectory.

    An entry is a number for all of its tokens, or an array for each of its sequences with a value for each
    token. Where the loss needs rewards, the function sees only trajectories that have one.
    """

    function: AdvantageFunction
    needs_group: bool = True  # it compares trajectories, so it needs two


def group_relative(group: Group) -> list[float]:
    """GRPO's: the reward less the group's mean, over the group's standard deviation."""
    rewards = [reward for reward in group.rewards if reward is not None]
    # `statistics` is exact, so equal rewards give exactly 0 and no rounding residue becomes the divisor.
    mean, spread = statistics.mean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (spread + 1e-6) for reward in rewards]


def centred(group: Group) -> list[float]:
    """Dr. GRPO's: the reward less the group's mean."""
    rewards = [reward for reward in group.rewards if reward is not None]
    mean = statistics.mean(rewards)
    return [reward - mean for reward in rewards]


def leave_one_out(group: Group) -> list[float]:
    """RLOO's: the reward less the mean of the others."""
    advantages = centred(group)
    return [advantage * len(advantages) / (len(advantages) - 1) for advantage in advantages]
