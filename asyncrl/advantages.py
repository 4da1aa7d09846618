"""Advantage estimators."""

import statistics
from collections.abc import Callable, Sequence

from msgspec import Struct

from asyncrl.types import Array, Group

__all__ = ["Advantage", "centred", "group_relative", "leave_one_out"]

AdvantageFunction = Callable[[Group], Sequence[float | Sequence[Array]]]


class Advantage(Struct, frozen=True):
    """Wraps a function that takes a group and returns one entry for each trajectory.

    An entry is one number for all of its tokens, or a per-token array for each of its sequences.
    If the loss needs rewards, the function sees only trajectories that have one.
    """

    function: AdvantageFunction
    needs_group: bool = True  # it compares trajectories, so a group needs at least two


def group_relative(group: Group) -> list[float]:
    """GRPO: (reward - group mean) / group standard deviation."""
    rewards = [reward for reward in group.rewards if reward is not None]
    # `statistics` is exact, so equal rewards give exactly 0 and no rounding residue becomes the divisor.
    mean, spread = statistics.mean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (spread + 1e-6) for reward in rewards]


def centred(group: Group) -> list[float]:
    """Dr. GRPO: reward - group mean."""
    rewards = [reward for reward in group.rewards if reward is not None]
    mean = statistics.mean(rewards)
    return [reward - mean for reward in rewards]


def leave_one_out(group: Group) -> list[float]:
    """RLOO: reward - mean of the group's other rewards."""
    advantages = centred(group)
    return [advantage * len(advantages) / (len(advantages) - 1) for advantage in advantages]
