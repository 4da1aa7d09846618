"""The environment protocol, and the single-turn task that is built on it."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol

from asyncrl.chat import Messages
from asyncrl.errors import ConfigError
from asyncrl.messages import Row, Score
from asyncrl.policy import Policy
from asyncrl.rewards import Reward, RewardFunction

Rollout = Callable[[Row, Policy], Awaitable[Score]]

PROMPT_COLUMNS = ("prompt", "question")


class Env(Protocol):
    """One instance serves all of a generator's episodes at once, so keep an episode's state in locals.

    It may also have `check(row)`, which sees every row before the run and raises ValueError to refuse one.
    """

    async def rollout(self, row: Row, policy: Policy) -> Score:
        """Play one episode. Return its reward, or None to leave that to a later stage."""


class SingleTurn:
    """Asks the row's `prompt` or `question` once, and gives the answer to `reward`, if there is one.

    A reward that has a `check(row)` attribute is asked about every row before the run.
    """

    def __init__(self, reward: RewardFunction | str | None = None) -> None:
        self._reward = None if reward is None else Reward(reward)
        self._settings_ = {"reward": self._reward and self._reward.source}  # for run.json

    def check(self, row: Row) -> None:
        _prompt(row)
        if self._reward and hasattr(self._reward.source, "check"):
            self._reward.source.check(row)

    async def rollout(self, row: Row, policy: Policy) -> Score:
        await policy.chat(_prompt(row))
        return await self._reward(policy.trajectory(), row) if self._reward else None


def _prompt(row: Row) -> str | Messages:
    column = next((name for name in PROMPT_COLUMNS if row.get(name) is not None), None)
    if column is None:
        raise ConfigError(f"no 'prompt' or 'question' column; it has {', '.join(map(repr, row)) or 'none'}")
    prompt: str | Messages = row[column]
    if isinstance(prompt, str):
        valid = bool(prompt.strip())
    else:
        valid = isinstance(prompt, list | tuple) and bool(prompt) and all(map(_is_message, prompt))
    if not valid:
        raise ConfigError(f"{column!r} must be text or a list of messages, not {prompt!r:.60}")
    return prompt


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and "role" in message and "content" in message
