"""One attempt at a run: it starts, watches and stops the actors. No trajectory or tensor passes through."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from msgspec import Struct, field

from asyncrl.actors import Map
from asyncrl.actors.peers import PeerLost
from asyncrl.config.job import Job
from asyncrl.errors import RunError
from asyncrl.monitoring.progress import Progress
from asyncrl.pipelines.runtime import queue_depths, watchdog
from asyncrl.pipelines.runtime.actor_pool import CLOSE_SECONDS
from asyncrl.pipelines.runtime.actor_set import ActorSet
from asyncrl.pipelines.runtime.failures import Crash, failure, for_supervisor
from asyncrl.pipelines.runtime.generators import Generators
from asyncrl.pipelines.runtime.iterator_feed import feed
from asyncrl.pipelines.runtime.stop_times import StopTimes
from asyncrl.scheduling.collapse import Collapsed
from asyncrl.utils.tasks import first_completed, gather_or_cancel, gather_within, until_cancelled
from asyncrl.utils.terminal import escape_control_chars, uncoloured


class Requests(Struct, frozen=True):
    """Set one to have the run save and end, or save and go on."""

    stop: asyncio.Event = field(default_factory=asyncio.Event)
    save: asyncio.Event = field(default_factory=asyncio.Event)


class Driver:
    def __init__(
        self, actor_set: ActorSet, job: Job, progress: Progress, requests: Requests, times: StopTimes
    ) -> None:
        self._set, self._pool, self._job, self._progress = actor_set, actor_set.pool, job, progress
        self._requests, self._times = requests, times
        self._unfinished = {actor_set.buffer, actor_set.leader}
        self._finished = asyncio.Event()
        self._others = list(actor_set.actors)  # the names of all but the generators
        self._generators = Generators(actor_set, job, progress, requests.stop)
        self._running = False

    async def drive(self, on_ready: Callable[[], None], on_step: Callable[[dict[str, Any]], None]) -> None:
        """Returns when the last step, evaluation and export are done, or when a stop has taken effect."""
        relay = asyncio.create_task(self._relay(on_step))
        self._progress.phase("loading the model", [*self._others, *self._generators.awaited])
        try:
            guards = self._stop_on_request(), self._watch_for_stall()
            await first_completed(self._run(on_ready), self._generators.run(), *guards)
        except RunError as error:
            rolls_back = isinstance(error, Collapsed) and self._job.on_collapse == "rollback"
            if not (isinstance(error, Crash) or rolls_back or self._requests.stop.is_set()):
                await self._save_before_giving_up()
            raise
        finally:
            # The buffer closes first, or the episodes that closing an engine breaks would count as failed.
            await gather_within(CLOSE_SECONDS, [self._set.buffer.close(), relay])

    async def _run(self, on_ready: Callable[[], None]) -> None:
        await gather_or_cancel(*map(self._start, self._others))
        await first_completed(self._generators.begin(), *map(self._await_death, self._others))
        on_ready()
        self._running = True
        feeds = (feed(name, iterator, self._set.buffer) for name, iterator in self._set.iterators.items())
        polls = [queue_depths.poll(self._set, self._progress.gauge)] if self._progress.wants_depths else []
        supervisors = map(self._supervise, self._others)
        await first_completed(self._end(), *supervisors, self._save_on_request(), *feeds, *polls)

    async def _end(self) -> None:
        await self._finished.wait()
        try:
            failed = await self._set.buffer.why_failed()  # only now, when the model has been saved
        except PeerLost as error:
            raise Crash(failure("the buffer", error, self._pool.frozen(self._set.buffer))) from None
        if failed:
            raise RunError(escape_control_chars(uncoloured(failed)))

    async def _watch_for_stall(self) -> NoReturn:
        timeout = self._job.stall_timeout
        stall = await watchdog.until_stalled(self._set, timeout, lambda: self._generators.waits_for_gpus)
        [hung] = await gather_within(watchdog.ANSWER_SECONDS, [self._set.leader.is_computing()])
        raise Crash(stall) if self._running and hung is True else RunError(stall)

    async def _stop_on_request(self) -> None:
        await self._requests.stop.wait()
        if self._running:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds := max(self._job.stop_timeout, self._times.needed)):
                    with suppress(PeerLost):
                        await self._set.buffer.request_stop()
                    await until_cancelled()
            waits = await watchdog.describe(self._set)
            raise RunError(f"the run had not saved {seconds:g} s after it was told to stop.\n{waits}")

    async def _save_on_request(self) -> NoReturn:
        while True:
            await self._requests.save.wait()
            self._requests.save.clear()
            try:
                self._progress.say(f"saved step {await self._set.leader.checkpoint()}, as asked")
            except Exception as error:
                await watchdog.check_for_crash(self._set)
                raise for_supervisor(error) or failure("the save", error) from None

    async def _save_before_giving_up(self) -> None:
        if not self._running or (learner := self._pool.watch(self._set.leader)).done():
            return

        async def save() -> None:
            await self._set.buffer.request_stop()
            await asyncio.shield(learner)

        self._progress.say("the run cannot go on; saving")
        seconds = max(min(self._job.stop_timeout, self._job.stall_timeout), self._times.needed)
        [error] = await gather_within(seconds, [save()])
        if error:
            self._progress.warn("the run could not save, so it will resume from its last checkpoint")

    async def _relay(self, on_step: Callable[[dict[str, Any]], None]) -> None:
        while news := await self._set.buffer.news():
            for kind, item in news:
                if kind == "metrics":
                    on_step(item)
                self._progress.show((kind, item))

    async def _start(self, name: str) -> None:
        actor = self._set.actors[name]
        try:
            line = await actor.start(self._set.peers(name))
        except Exception as error:
            await watchdog.check_for_crash(self._set)
            cause = failure(name, error, self._pool.frozen(actor))
            raise Crash(cause) if isinstance(error, PeerLost) else cause from None
        self._progress.started(name)
        if line:
            self._progress.say(line)

    async def _await_death(self, name: str) -> None:
        """Watches an actor that has started, while the run still waits for engines."""
        try:
            await (actor := self._set.actors[name]).wait_forever()
        except PeerLost as error:
            raise Crash(failure(name, error, self._pool.frozen(actor))) from None

    async def _supervise(self, name: str) -> NoReturn:
        """Runs the actor of this name, and then its replacements."""
        while True:
            try:
                await asyncio.shield(self._pool.watch(actor := self._set.actors[name]))
                self._unfinished.discard(actor)
                if not self._unfinished:
                    self._finished.set()
                await actor.wait_forever()
            except Exception as error:
                await watchdog.check_for_crash(self._set)
                cause = failure(name, error, self._pool.frozen(actor))
                if not self._set.specs[name].replaceable:
                    raise for_supervisor(error) or cause from None
                await self._replace(name, cause)

    async def _replace(self, name: str, cause: RunError) -> None:
        """Replaces a stage or a Model's replica. The others are told of the new one once it has started."""
        actor = self._set.actors[name]
        # A Model holds no groups, and its callers try again.
        reissue = self._reissue if isinstance(self._set.specs[name].node, Map) else lambda: asyncio.sleep(0)
        while True:
            await asyncio.gather(reissue(), self._pool.close(actor), return_exceptions=True)
            if self._requests.stop.is_set():  # the same signal may have ended it
                await until_cancelled()
            if node := await self._pool.lost_node(actor):
                self._progress.warn(f"the node {node} was lost, with {name}; replacing it")
            else:
                self._pool.count_failure(cause, f"Replacing {name}")
                self._pool.check_restarts()
            actor = self._pool.spawn(self._set.specs[name])
            try:
                await actor.start(self._set.peers(name))
                break
            except Exception as error:
                await watchdog.check_for_crash(self._set)
                cause = failure(name, error, self._pool.frozen(actor))

        self._set.actors[name] = actor
        stages = (self._set.actors[each] for each in self._others if self._set.specs[each].replaceable)
        await self._set.rewire(*stages, *self._set.generators.values())
        with suppress(PeerLost):
            await reissue()  # again, for what was sent to the old one meanwhile

    async def _reissue(self) -> None:
        """Leases again the groups that had left the generators. A deadline here could lose those rows."""
        calls = (each.running_leases() for each in self._set.generators.values())
        answers = await asyncio.gather(*calls, return_exceptions=True)
        running = [lease for held in answers if isinstance(held, list) for lease in held]
        await self._set.buffer.reissue_all_but(running)
