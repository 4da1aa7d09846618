"""Advantages: how much better each trajectory did than could be expected."""

import statistics
from collections.abc import Callable, Sequence

from msgspec import Struct

from asyncrl.messages import Array, Group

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
