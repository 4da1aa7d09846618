"""Scores rows' own answers as if they were replies, which tells a broken reward from a task that is hard."""

from collections.abc import Sequence

from msgspec import structs

from asyncrl.data import columns
from asyncrl.envs import SingleTurn
from asyncrl.errors import ConfigError
from asyncrl.rewards import RewardError
from asyncrl.rewards.combined import _made_up
from asyncrl.types import Row

_FORMATS = ("{0}", "The answer is \\boxed{{{0}}}.\n#### {0}", "<answer>{0}</answer>")


async def best_answer_reward(env: SingleTurn, rows: Sequence[Row]) -> float | None:
    """Returns None if the rows have no answers, or if the reward fails on all of them."""
    rewards = []
    try:
        for row in rows:
            try:
                answer = columns.answer(env._with_answer(row))[1]
            except ConfigError:
                continue
            replies = [structs.replace(_made_up(), text=text.format(answer)) for text in _FORMATS]
            scores = zip(replies, await env._score(replies, row), strict=True)
            rewards += [r.scored(score).reward for r, score in scores if not isinstance(score, RewardError)]
    finally:
        await env.aclose()
    return max((reward for reward in rewards if reward is not None), default=None)
