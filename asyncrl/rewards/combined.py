"""Combines an environment's rewards into a weighted sum, and reports their failures."""

import asyncio
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from asyncrl.errors import ConfigError, NotStarted, one_line
from asyncrl.models.chat import Messages
from asyncrl.rewards.reward import Reward
from asyncrl.types import ACCURACY_KEY, Row, TokenSequence, Trajectory, as_reward
from asyncrl.utils.user_code import explain
from asyncrl.utils.worker_process import WorkerError, WorkerTimeout

_One = Reward | Callable[..., Any] | str
RewardSpec = _One | Sequence[_One] | None
Parts = dict[str, float]

TRIAL_TEXT = "The answer is \\boxed{1}.\n#### 1"
_TIMED_OUT = "reward_timed_out"  # a key of `Trajectory.info`
_UNNAMED = ""  # the part name of a reward that returns a plain number


class RewardError(Exception):
    """A reward raised, timed out or crashed; or, if `invalid`, did not return a finite number."""

    def __init__(self, summary: str, detail: str = "", *, invalid: bool = False) -> None:
        super().__init__(f"{summary}\n{detail}".strip())
        self.summary, self.invalid = summary, invalid
        frames = re.findall(r'File "(.*)", line (\d+)', detail)
        self.place = " ({}, line {})".format(*frames[-1]) if frames else ""


class Rewards:
    def __init__(self, spec: RewardSpec) -> None:
        listed = [] if spec is None else spec if isinstance(spec, list | tuple) else [spec]
        self.all = [each if isinstance(each, Reward) else Reward(each) for each in listed]  # type: ignore[arg-type]
        self.need_group = any(reward.per_group for reward in self.all)
        names = [reward.name for reward in self.all]
        self._names = [name if names.count(name) == 1 else f"{name}-{n}" for n, name in enumerate(names, 1)]
        verl = [n for n, reward in enumerate(self.all) if reward.style == "verl"]
        self._verl_prefixes = {n: f"{self._names[n]}/" if len(verl) > 1 else "" for n in verl}

    def check(self, row: Row) -> None:
        for reward in self.all:
            reward._check(row)

    async def score(
        self, trajectories: Sequence[Trajectory], row: Row, prompt: str | Messages
    ) -> list[float | Parts | RewardError]:
        """Returns a score for each trajectory. With several rewards, each is a named, weighted part."""
        if len(self.all) == 1:
            results = [await self._apply(self.all[0], trajectories, row, prompt)]
        else:
            results = await asyncio.gather(*(self._apply(r, trajectories, row, prompt) for r in self.all))
        for trajectory in trajectories:  # only now: a worker writes back the `info` that it was sent
            self._complete_info(trajectory.info)
        return [self._combine(each) for each in zip(*results, strict=True)]

    async def trial(self, rows: Sequence[tuple[Row, str | Messages]]) -> None:
        """Calls each reward on a dummy completion. Raises ConfigError if one fails on all of these rows."""
        try:
            for reward in (reward for reward in self.all if reward.trial):
                errors = []
                for row, prompt in rows:
                    made_up = [_made_up() for _ in range(2 if reward.per_group else 1)]
                    result = (await self._apply(reward, made_up, row, prompt))[0]
                    # The traceback names NotStarted also where it was wrapped, or is one of a group.
                    if not isinstance(result, RewardError) or NotStarted.__name__ in str(result):
                        break
                    errors.append(result)
                else:
                    fault = f"{errors[0].summary}{errors[0].place}"
                    raise ConfigError(f"in a trial on {TRIAL_TEXT!r}, {fault}") from errors[0]
        finally:
            await self.close()

    async def close(self) -> None:
        for reward in self.all:
            await reward._close()

    async def _apply(
        self, reward: Reward, trajectories: Sequence[Trajectory], row: Row, prompt: str | Messages
    ) -> list[Parts | RewardError]:
        count = len(trajectories)
        if not reward.per_group and count > 1:
            return await self._apply_singly(reward, trajectories, row, prompt)
        failed = f"the reward {reward.name}"
        try:
            values = await reward._call(trajectories, row, prompt)
        except WorkerTimeout as error:
            if reward._on_timeout is not None:
                return await self._after_timeout(reward, trajectories, row, prompt)
            advice = "the episode is dropped unless --reward-on-timeout or on_timeout= gives it a score"
            return [RewardError(f"{failed} failed: {error}; {advice}")] * count
        except WorkerError as error:
            detail = str(error) if "\n" in str(error) else ""
            return [RewardError(f"{failed} failed: {error.last_line}", detail)] * count
        except (Exception, SystemExit) as error:
            return [RewardError(f"{failed} failed: {one_line(error)}", explain(error))] * count
        if not reward.per_group:
            values = [values]
        elif not isinstance(values, list | tuple | np.ndarray) or len(values) != count:
            summary = f"{failed} must give a list of {count}, not {values!r:.60}"
            return [RewardError(summary, invalid=True)] * count
        if reward.style == "verl" and isinstance(values[0], Mapping):  # it trains on `score` alone
            trajectories[0].info.update(self._other_numbers(reward, values[0]))
            values = [values[0].get("score")]
        return [_parts(reward, value) for value in values]

    async def _apply_singly(
        self, reward: Reward, trajectories: Sequence[Trajectory], row: Row, prompt: str | Messages
    ) -> list[Parts | RewardError]:
        singly = await asyncio.gather(*(self._apply(reward, [t], row, prompt) for t in trajectories))
        return [result for [result] in singly]

    async def _after_timeout(
        self, reward: Reward, trajectories: Sequence[Trajectory], row: Row, prompt: str | Messages
    ) -> list[Parts | RewardError]:
        if reward.style == "trl" and len(trajectories) > 1:  # to find the completions that are to blame
            return await self._apply_singly(reward, trajectories, row, prompt)
        for trajectory in trajectories:
            trajectory.info[_TIMED_OUT] = True
        return [_parts(reward, reward._on_timeout)] * len(trajectories)

    def _complete_info(self, info: dict[str, Any]) -> None:
        if any(reward._on_timeout is not None for reward in self.all):
            info.setdefault(_TIMED_OUT, False)
        if found := [name for prefix in self._verl_prefixes.values() if (name := f"{prefix}acc") in info]:
            info[ACCURACY_KEY] = found[0]

    def _other_numbers(self, reward: Reward, result: Mapping[Any, Any]) -> Parts:
        prefix, numbers = self._verl_prefixes[self.all.index(reward)], {}
        for name in result.keys() - {"score"}:
            with suppress(ValueError):
                numbers[f"{prefix}{name}"] = as_reward(result[name])
        return dict(sorted(numbers.items()))

    def _combine(self, results: Sequence[Parts | RewardError]) -> float | Parts | RewardError:
        total: Parts = {}
        for name, result in zip(self._names, results, strict=True):
            if isinstance(result, RewardError):
                return result
            if len(results) > 1:
                result = {f"{name}/{part}".removesuffix("/"): value for part, value in result.items()}
            total |= result
        return total.get(_UNNAMED, total) if total else RewardError("no reward gave a number", invalid=True)


def _parts(reward: Reward, value: Any) -> Parts | RewardError:
    if type(value) is float and math.isfinite(weighted := reward.weight * value):
        return {_UNNAMED: weighted}
    if value is None and reward.style == "trl":  # in TRL, None means "this reward does not apply to this row"
        return {}
    try:
        named = value.items() if isinstance(value, Mapping) else [(_UNNAMED, value)]
        return {str(name): as_reward(reward.weight * as_reward(part)) for name, part in named}
    except ValueError:
        return RewardError(f"the reward {reward.name} gave {value!r:.60}, not a finite number", invalid=True)


def _made_up() -> Trajectory:
    tokens = np.array([0, 1], np.int32)
    sequence = TokenSequence(tokens, tokens > 0, np.zeros(2, np.float32), ((0, 1),), "stop")
    return Trajectory((sequence,), TRIAL_TEXT)
