"""One lease, rolled out: its episodes run side by side, and a lost one costs only itself."""

import asyncio

from asyncrl.engines import Engine
from asyncrl.envs import Rollout
from asyncrl.messages import Group, Lease, Trajectory
from asyncrl.policy import Policy
from asyncrl.seeds import derive_seed
from asyncrl.usercode import explain, guarded
from asyncrl.wire import Parcel


class GroupRollout:
    def __init__(self, lease: Lease, engine: Engine, rollout: Rollout, timeout: float) -> None:
        self._lease = lease
        self._rollout = rollout
        self._timeout = timeout
        seeds = (derive_seed(lease.seed, episode) for episode in range(lease.group_size))
        self._policies = [Policy(engine, lease.sampling, seed) for seed in seeds]
        self._episodes = [asyncio.create_task(self._episode(policy)) for policy in self._policies]
        self._given_up = False

    @property
    def tokens_sampled(self) -> int:
        return sum(policy.tokens_sampled for policy in self._policies)

    def cancel(self) -> None:
        """Abort the episodes. `result` then waits for their cleanup, and says how far they got."""
        self._given_up = True
        for episode in self._episodes:
            episode.cancel()

    async def result(self) -> tuple[Parcel, Group]:
        """The episodes that ended well, and an empty parcel that gives the verdict."""
        results = await asyncio.gather(*self._episodes, return_exceptions=True)
        group = Group(self._lease, tuple(result for result in results if isinstance(result, Trajectory)))
        errors = (result for result in results if isinstance(result, BaseException))
        parcel = Parcel(
            self._lease,
            "cancelled" if self._given_up else "finished" if group.trajectories else "failed",
            reason="" if self._given_up else next(map(explain, errors), ""),
            sampled=self.tokens_sampled,
        )
        return parcel, group

    async def _episode(self, policy: Policy) -> Trajectory:
        score = await guarded(self._rollout(dict(self._lease.row), policy), self._timeout)
        trajectory = policy.trajectory()
        if not trajectory.sequences:
            raise ValueError("the environment returned without sampling from the policy")
        return trajectory.scored(score)
