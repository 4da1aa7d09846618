"""Keeps as many generators running as the cluster has room for, up to the run's maximum.

Each missing one is a pending actor. Ray starts it when a GPU comes free, and its autoscaler counts it as
demand. Unlike a request to the autoscaler, it ends with the driver.
"""

import asyncio
import math
import time
from contextlib import suppress
from typing import Any, NoReturn

from asyncrl.actors.peers import PeerLost
from asyncrl.config.job import Job
from asyncrl.errors import Explained
from asyncrl.monitoring.progress import Progress
from asyncrl.pipelines.runtime.actor_pool import CLOSE_SECONDS
from asyncrl.pipelines.runtime.actor_set import ActorSet
from asyncrl.pipelines.runtime.failures import failure
from asyncrl.pipelines.runtime.watchdog import check_for_crash
from asyncrl.scheduling.replicas import Replicas, State
from asyncrl.utils.queues import Signal
from asyncrl.utils.tasks import first_completed, gather_or_cancel, gather_within, until_cancelled

START_SECONDS = 30.0  # an actor that has no process after this long is waiting for a GPU


class Generators:
    def __init__(self, actor_set: ActorSet, job: Job, progress: Progress, stop: asyncio.Event) -> None:
        self._set, self._pool, self._progress, self._stop = actor_set, actor_set.pool, progress, stop
        self._timeout = max(job.node_timeout, START_SECONDS)
        self._names, wanted = actor_set.generator_names, actor_set.first_generators
        needs_gpu = actor_set.specs[self._names[0]].gpus > 0
        self._replicas = Replicas(self._names, wanted, START_SECONDS if needs_gpu else math.inf)
        self.awaited = self._names[:wanted]  # the names that the live view waits for, at the start
        self.waits_for_gpus = False  # the watchdog does not count that time as a stall
        self._is_short = False
        self._lost_nodes: set[str] = set()
        self._begun = asyncio.Event()
        self._changed = Signal()

    async def run(self) -> None:
        """Raises if there have been too many restarts, or no engine for too long."""
        await self._let_others_take_gpus()
        await gather_or_cancel(self._watch_for_shortage(), *map(self._keep, self._names))

    async def begin(self) -> None:
        """Once the other actors have started, waits for the engines that have room, and lets them run."""
        replicas, told = self._replicas, None
        while told != replicas.changes:
            await self._changed.until(lambda: replicas.is_complete or (self._is_short and replicas.working))
            told = replicas.changes
            await self._set.rewire(self._set.broadcaster, self._set.leader)
        if not replicas.is_complete:
            self._progress.warn(f"starting with {replicas}; the others join when there are GPUs for them")
        self._begun.set()

    async def _let_others_take_gpus(self) -> None:
        """Waits for the other actors' GPUs. After a node is lost, engines could take the learner's."""
        others = {n: actor for n, actor in self._set.actors.items() if self._set.specs[n].gpus}
        await gather_within(START_SECONDS, map(self._pool.until_placed, others.values()))
        if pending := [name for name, actor in others.items() if self._pool.is_pending(actor)]:
            self._warn_of_wait(pending[0])
            await gather_within(self._timeout - START_SECONDS, map(self._pool.until_placed, others.values()))
            if any(map(self._pool.is_pending, others.values())):
                raise self._timed_out(pending[0])
            self.waits_for_gpus = False

    async def _watch_for_shortage(self) -> NoReturn:
        while True:
            if await self._changes_within(self._replicas.seconds_until_short(time.monotonic())):
                continue
            self._is_short, seen = True, self._replicas.changes
            self._changed.fire()
            if self._replicas.working:
                with suppress(PeerLost):
                    await self._set.buffer.expect_no_generator()
                await self._changed.until(lambda: self._replicas.changes != seen)  # noqa: B023
                continue
            self._warn_of_wait("an engine")
            if not await self._changes_within(self._timeout - START_SECONDS):
                await self._release_learner()
                raise self._timed_out("an engine")
            self.waits_for_gpus = False

    async def _keep(self, name: str) -> NoReturn:
        """Runs one generator after another under this name."""
        while not self._stop.is_set():
            actor = self._set.spawn_generator(name)
            self._enter(name, "pending")
            try:
                await first_completed(self._pool.until_placed(actor), self._stop.wait())
                if self._pool.is_pending(actor):
                    self._enter(name, "leaving")
                    break
                await self._start(name, actor)
                await asyncio.shield(self._pool.watch(actor))
                await actor.wait_forever()
            except Exception as error:
                await self._remove(name, actor, error)
        await self._release_learner()
        await until_cancelled()

    async def _start(self, name: str, actor: Any) -> None:
        """Training goes on meanwhile. The other actors are told of the new one only once it has started."""
        self._enter(name, "loading")
        line = await actor.start(self._set.peers(name))
        await self._set.buffer.join(self._set.number(name))  # first, or it would miss the first weights
        self._enter(name, "working")
        if line:
            self._progress.say(line)
        if self._begun.is_set():
            self._progress.say(f"{name} has joined; the run has {self._replicas}")
            await self._set.rewire(actor, self._set.broadcaster, self._set.leader)
            return
        if self.awaited:  # Ray chooses which of the pending actors get the GPUs
            self._progress.started(self.awaited.pop(self.awaited.index(name) if name in self.awaited else -1))
        await first_completed(self._begun.wait(), actor.wait_forever())

    async def _remove(self, name: str, actor: Any, error: Exception) -> None:
        self._enter(name, "leaving")
        await check_for_crash(self._set)
        cause = failure(name, error, self._pool.frozen(actor))
        # With no deadline: if the buffer missed this, the rows would never be leased again.
        calls = [self._set.buffer.retire(self._set.number(name)), self._pool.close(actor)]
        # The learner is not told: if it takes turns with this engine, it must wait for the next one.
        calls += [self._set.rewire(self._set.broadcaster)] if self._begun.is_set() else []
        await asyncio.gather(*calls, return_exceptions=True)
        if self._stop.is_set():  # the same signal may have ended its engine
            return
        if node := await self._pool.lost_node(actor):
            if node not in self._lost_nodes:
                self._lost_nodes.add(node)
                self._progress.warn(f"the node {node} was lost, with {name}; the run has {self._replicas}")
            return
        if not self._begun.is_set() and not isinstance(error, PeerLost):  # another would fail in the same way
            raise cause from None
        self._pool.count_failure(cause, f"Replacing {name}")
        if self._pool.is_spent:
            await self._release_learner()
            self._pool.check_restarts()

    async def _release_learner(self) -> None:
        """A learner that takes turns with a generator would wait for its replacement, and never save."""
        if self._begun.is_set():
            leader = self._set.leader
            await gather_within(CLOSE_SECONDS, [leader.rewire(self._set.peers_of(leader))])

    def _enter(self, name: str, state: State) -> None:
        self._replicas.set(name, state, time.monotonic())
        (self._set.working.add if state == "working" else self._set.working.discard)(name)
        self._is_short = False
        self._changed.fire()

    async def _changes_within(self, seconds: float | None) -> bool:
        seen = self._replicas.changes
        with suppress(TimeoutError):
            async with asyncio.timeout(None if seconds == math.inf else seconds):
                await self._changed.until(lambda: self._replicas.changes != seen)
        return self._replicas.changes != seen

    def _warn_of_wait(self, who: str) -> None:
        self.waits_for_gpus = True
        self._progress.warn(f"the cluster has no GPU for {who}; waiting up to {self._timeout:g} s in all")

    def _timed_out(self, who: str) -> Explained:
        advice = "add nodes and run the same command again, or raise --node-timeout"
        return Explained(f"the cluster has had no GPU for {who} for {self._timeout:g} s; {advice}")
