"""Decides whether a group that its generator and stages have finished can train."""

from collections.abc import Sequence

from asyncrl.types import is_valid
from asyncrl.wire import GroupResult, TrajectorySummary

FLAT = "its rewards have no variance"


def usable_of(trajectories: Sequence[TrajectorySummary], rewards_needed: int) -> list[TrajectorySummary]:
    return [t for t in trajectories if t.sequences and (is_valid(t.reward) or not rewards_needed)]


def judge(
    result: GroupResult, usable: Sequence[TrajectorySummary], rewards_needed: int, *, filter_flat: bool
) -> GroupResult:
    """Returns the result with its final verdict."""
    if result.verdict != "finished":
        return result
    if len(usable) < max(1, rewards_needed):
        found = f"{len(usable)} of {result.lease.group_size} episodes have a valid reward"
        cause = result.reason or "Does the environment or a stage give rewards?"
        return result.ended("failed", f"{found}, and {rewards_needed} must. {cause}")
    return result.ended("filtered", FLAT) if filter_flat and len({t.reward for t in usable}) == 1 else result
