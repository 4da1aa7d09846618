"""Spawns, watches and closes actors, and counts their failures. Pipelines and the server both use it."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from asyncrl.actors.peers import PeerLost
from asyncrl.config.job import Job
from asyncrl.errors import RunError
from asyncrl.pipelines.cluster.host import ActorSpec, Host
from asyncrl.pipelines.runtime.heartbeat import Heartbeat
from asyncrl.scheduling.liveness import RestartBudget
from asyncrl.utils.tasks import gather_within

CLOSE_SECONDS = 20


class ActorPool:
    """A frozen actor is killed, so its callers handle it as they do a dead one."""

    def __init__(self, host: Host, job: Job, warn: Callable[[str], None]) -> None:
        self._host, self._job, self._warn = host, job, warn
        self.budget = RestartBudget(job.max_restarts, job.restart_window)
        self._heartbeats: dict[Any, Heartbeat] = {}
        self._monitors: dict[Any, asyncio.Task[None]] = {}  # of the actors that have not been closed
        self._runs: dict[Any, asyncio.Task[None]] = {}
        self._frozen: dict[Any, str] = {}
        self._pending: set[Any] = set()

    def spawn(self, spec: ActorSpec) -> Any:
        actor = self._host.spawn(spec)
        self._heartbeats[actor] = Heartbeat(actor, spec, self._host, self._job.freeze_timeout, self._warn)
        self._monitors[actor] = asyncio.create_task(self._kill_if_frozen(actor))
        return actor

    async def until_placed(self, actor: Any) -> None:
        """Waits until the actor has a process. Until then it counts as pending, even if this is cancelled."""
        self._pending.add(actor)
        try:
            await actor.ping()
        except Exception:
            self._pending.discard(actor)
            raise
        self._pending.discard(actor)

    def is_pending(self, actor: Any) -> bool:
        return actor in self._pending

    async def lost_node(self, actor: Any) -> str | None:
        return await self._host.lost_node(actor)

    def watch(self, actor: Any) -> asyncio.Task[None]:
        """The actor's one `run` call, which ends if it fails, dies, freezes or is closed."""
        if actor not in self._runs:
            self._runs[actor] = asyncio.create_task(actor.run())
        return self._runs[actor]

    def frozen(self, actor: Any) -> str | None:
        """Why the actor was killed as frozen, if it was."""
        return self._frozen.get(actor)

    def silence(self, actor: Any) -> float:
        """The seconds for which it has left a ping unanswered."""
        return self._heartbeats[actor].silence

    async def close(self, *actors: Any) -> None:
        """Gives them time to clean up, and kills them."""
        monitors = [self._monitors.pop(actor) for actor in actors if actor in self._monitors]
        try:
            await gather_within(0, [*monitors, *(self._runs[each] for each in actors if each in self._runs)])
            placed = [actor for actor in actors if actor not in self._pending]
            answers = await gather_within(CLOSE_SECONDS, (actor.close() for actor in placed))
            pairs = zip(placed, answers, strict=True)
            silent = (actor for actor, answer in pairs if isinstance(answer, TimeoutError))
            await gather_within(CLOSE_SECONDS, map(self._host.kill_processes, silent))
        finally:  # even for a caller that is cancelled, or they would keep their GPUs
            for actor in actors:
                self._pending.discard(actor)
                self._host.kill(actor)

    async def close_all(self) -> None:
        await self.close(*self._monitors)

    def count_failure(self, cause: object, remedy: str) -> None:
        if which := self.budget.count(str(cause), time.monotonic()):
            self._warn(f"{cause}\n{remedy} ({which})")

    @property
    def is_spent(self) -> bool:
        return self.budget.why_spent(time.monotonic()) is not None

    def check_restarts(self) -> None:
        """Raises RunError if there have been too many."""
        if why := self.budget.why_spent(time.monotonic()):
            raise RunError(why) from None

    async def _kill_if_frozen(self, actor: Any) -> None:
        with suppress(PeerLost):
            self._frozen[actor] = await self._heartbeats[actor].until_frozen()
            await gather_within(CLOSE_SECONDS, [self._host.kill_processes(actor)])
            self._host.kill(actor)
