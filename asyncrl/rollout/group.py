"""Runs one group's episodes concurrently. An episode that fails does not affect the others."""

import asyncio
import inspect
import time
from collections.abc import Sequence
from typing import Any, Self

from msgspec import Struct, field, structs

from asyncrl.config.generator import Generator, Limits
from asyncrl.data.columns import AnyCase
from asyncrl.data.image_columns import folder_of
from asyncrl.engines import Engine
from asyncrl.rewards import RewardError
from asyncrl.rollout.endpoint import Endpoints
from asyncrl.rollout.images import GroupImages
from asyncrl.rollout.policy import Policy
from asyncrl.rollout.timers import Timers
from asyncrl.rollout.transcript import TranscribedPolicy, transcribe
from asyncrl.storage.plain_data import valid_text
from asyncrl.types import Group, Lease, Score, Trajectory
from asyncrl.utils.pacer import Pacer
from asyncrl.utils.seeds import derive_seed
from asyncrl.utils.user_code import explain, guarded, in_thread, is_async
from asyncrl.wire import Episode, GroupResult

Ended = Trajectory | BaseException

TURNS_AT_ONCE = 32  # in one iteration of the event loop
ERRORS_TRANSCRIBED = 4  # in a group, besides the episodes that were asked for


class RolloutContext(Struct, frozen=True):
    """What all of a generator's episodes share."""

    engine: Engine
    endpoints: Endpoints
    limits: Limits
    timeout: float
    timers: Timers = field(default_factory=Timers)
    pacer: Pacer = field(default_factory=lambda: Pacer(TURNS_AT_ONCE))
    fetch_images: bool = False
    leave_out_images: bool = False

    @classmethod
    def of(cls, spec: Generator, engine: Engine, endpoints: Endpoints) -> Self:
        context = cls(engine, endpoints, spec.limits, spec.timeout, fetch_images=spec.fetch_images)
        return structs.replace(context, leave_out_images=spec.images is False)


class GroupRollout:
    def __init__(
        self, lease: Lease, env: Any, context: RolloutContext, transcribe: int | None = None
    ) -> None:
        """`transcribe` is as in `Grant`."""
        self._lease, self._context, self._transcribe = lease, context, transcribe
        self._rollout = getattr(env, "rollout", env)
        self._score_group: Any = getattr(env, "score_group", None)
        self._is_async = is_async(self._rollout)
        seeds = (derive_seed(lease.seed, episode) for episode in range(lease.group_size))
        folder = folder_of(lease.row)
        images = GroupImages(folder, fetch=context.fetch_images, leave_out=context.leave_out_images)
        shared = context.limits, context.endpoints.url, context.timers, context.pacer, images
        self._policies = [TranscribedPolicy(context.engine, lease.sampling, seed, *shared) for seed in seeds]
        self._episodes = [asyncio.create_task(self._episode(policy)) for policy in self._policies]
        self._cancelled = False
        self._began = time.monotonic()
        self._slowest = self._policies[0]  # the last to finish; its timers stand for the group's

    @property
    def tokens_sampled(self) -> int:
        return sum(policy.tokens_sampled for policy in self._policies)

    def cancel(self) -> None:
        """Aborts the episodes. `result` then waits for their cleanup, and reports the tokens sampled."""
        self._cancelled = True
        for episode in self._episodes:
            episode.cancel()

    async def result(self) -> tuple[GroupResult, Group]:
        """Returns the outcome and its statistics (with no payload yet), and the episodes that succeeded."""
        ended: Sequence[Ended] = await asyncio.gather(*self._episodes, return_exceptions=True)
        if self._score_group and not self._cancelled:
            with self._slowest._timers.reward:
                ended = await self._score_together(ended)
        spent = self._slowest._timers.take()
        spent["environment"] = max(0, time.monotonic() - self._began - sum(spent.values()))
        played = (structs.replace(t, episode=n) for n, t in enumerate(ended) if isinstance(t, Trajectory))
        group = Group(self._lease, tuple(played))
        errors = [] if self._cancelled else [each for each in ended if isinstance(each, BaseException)]
        of_rewards = [error for error in errors if isinstance(error, RewardError)]
        result = GroupResult(
            self._lease,
            "cancelled" if self._cancelled else "finished" if group.trajectories else "failed",
            reason=valid_text(str(of_rewards[0]) if of_rewards else next(map(explain, errors), "")),
            sampled=self.tokens_sampled,
            reward_errors=sum(not error.invalid for error in of_rewards),
            rewards_invalid=sum(error.invalid for error in of_rewards),
            spent=spent,
            busy=self._context.timers.take(),
            episodes=await self._transcripts(ended) if self._transcribe or errors else (),
            warnings=frozenset().union(*(policy._warnings for policy in self._policies)),
        )
        return result, group

    async def _transcripts(self, ended: Sequence[Ended]) -> tuple[Episode, ...]:
        if self._transcribe is None or self._cancelled:
            return ()
        raised = [number for number, each in enumerate(ended) if isinstance(each, BaseException)]
        episodes = []
        for number in sorted({*range(len(ended))[: self._transcribe], *raised[:ERRORS_TRANSCRIBED]}):
            episodes.append(transcribe(number, self._policies[number], ended[number]))
            if len(self._policies[number]._turns) > 1:
                await asyncio.sleep(0)  # a group of long episodes would hold up the others
        return tuple(episodes)

    async def _episode(self, policy: TranscribedPolicy) -> Trajectory:
        endpoints = self._context.endpoints
        await self._context.pacer.wait()
        await endpoints.wait_to_start()
        endpoints.begin(policy)
        policy._began = time.monotonic()
        try:
            score = await guarded(self._play(policy), self._context.timeout)
        except Exception as error:
            # Keep episodes that hit a limit: dropping them would leave that unpenalized.
            if not policy._is_limit(error):
                raise
            policy._stop_at_limit()
            score = self._context.limits.reward
        finally:
            endpoints.end(policy)
            self._slowest = policy
        trajectory = policy.trajectory()
        if not trajectory.sequences:
            raise ValueError("the environment returned without sampling from the policy")
        if isinstance(scored := _scored(trajectory, score), RewardError):
            raise scored
        return scored

    async def _play(self, policy: Policy) -> Score:
        row = AnyCase(self._lease.row)
        result = self._rollout(row, policy) if self._is_async else await in_thread(self._rollout, row, policy)
        score: Score = await result if inspect.isawaitable(result) else result
        return score

    async def _score_together(self, ended: Sequence[Ended]) -> Sequence[Ended]:
        played = [each for each in ended if isinstance(each, Trajectory)]
        if not played:
            return ended
        try:
            scores = await guarded(self._score_group(played, self._lease.row), self._context.timeout)
            pairs = list(zip(played, scores, strict=True))
        except Exception as error:
            pairs = [(each, RewardError("a group's reward failed", explain(error))) for each in played]
        scored = (_scored(trajectory, score) for trajectory, score in pairs)
        return [next(scored) if isinstance(each, Trajectory) else each for each in ended]


def _scored(trajectory: Trajectory, score: Score | RewardError) -> Trajectory | RewardError:
    try:
        return score if isinstance(score, RewardError) else trajectory.scored(score)
    except ValueError as error:
        return RewardError(f"from the environment: {error}", invalid=True)
