"""The environment protocol, and the single-turn task that is built on it."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from msgspec import structs

from asyncrl.data.columns import require_column
from asyncrl.envs.prompts import Prompt, tools_in
from asyncrl.models.tool_calls import Tools
from asyncrl.rewards import RewardError, Rewards, RewardSpec
from asyncrl.rollout.policy import Policy
from asyncrl.types import Row, Score, Trajectory

Rollout = Callable[[Row, Policy], Awaitable[Score] | Score]
GroupScorer = Callable[[Sequence[Trajectory], Row], Awaitable[Sequence[Score | RewardError]]]


class Env(Protocol):
    """One instance serves all of a generator's episodes at once, so keep an episode's state in locals.

    It may also have `check`, `prompt`, `tool_schemas`, `try_out`, `score_group` and `aclose`, which
    docs/environments.md describes.
    """

    async def rollout(self, row: Row, policy: Policy) -> Score:
        """Play one episode. Return its reward, or None to leave that to a later stage."""


class SingleTurn:
    """Samples one completion for the row's prompt, and scores it with one or more rewards."""

    def __init__(
        self, reward: RewardSpec = None, *, prompt: Prompt | None = None, answer_column: str | None = None
    ) -> None:
        """Rewards also see the value of `answer_column` as `row["answer"]`."""
        self.prompt = prompt or Prompt()
        # TRL-style rewards get text or messages as the row has them, so leave out the system prompt.
        self._bare_prompt = structs.replace(self.prompt, system=None)._before_images
        self._rewards = Rewards(reward)
        self._answer_column = answer_column
        self._settings_ = {"rewards": self._rewards.all, "prompt": self.prompt, "answer": answer_column}

    def check(self, row: Row) -> None:
        if self._rewards.all:
            self._rewards.check(self._with_answer(row))

    async def rollout(self, row: Row, policy: Policy) -> Score:
        await self._play(row, policy)
        if not self._rewards.all or self._rewards.need_group:
            return None
        trajectory = policy.trajectory()
        with policy._timers.reward:
            [score] = await self._score([trajectory], row)
        if isinstance(score, RewardError):
            raise score
        return score

    @property
    def score_group(self) -> GroupScorer | None:
        """None unless a reward needs the whole group, so that each completion is scored as it ends."""
        return self._score if self._rewards.need_group else None

    async def try_out(self, rows: Sequence[Row]) -> None:
        await self._rewards.trial([(self._with_answer(row), self._bare_prompt(row)) for row in rows])

    async def aclose(self) -> None:
        await self._rewards.close()

    async def _play(self, row: Row, policy: Policy) -> None:
        await policy.chat(self.prompt(row), tools=self._tools_for(row))

    def _tools_for(self, row: Row) -> Tools:
        return tools_in(row)

    async def _score(self, trajectories: Sequence[Trajectory], row: Row) -> Sequence[Score | RewardError]:
        prompt = self._bare_prompt(row) if self._rewards.need_group else ""
        return await self._rewards.score(trajectories, self._with_answer(row), prompt)

    def _with_answer(self, row: Row) -> Row:
        if self._answer_column is None:
            return row
        return {**row, "answer": require_column(row, (self._answer_column,), "see --answer-column")[1]}
