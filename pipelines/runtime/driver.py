"""One attempt at a run: it starts, watches and stops the actors. No trajectory or tensor passes through."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from asyncrl.actors.peers import PeerLost
from asyncrl.config.job import Job
from asyncrl.errors import RunError
from asyncrl.monitoring.progress import Progress
from asyncrl.pipelines.runtime import queue_depths, watchdog
from asyncrl.pipelines.runtime.actor_pool import CLOSE_SECONDS
from asyncrl.pipelines.runtime.actor_set import ActorSet
from asyncrl.pipelines.runtime.iterator_feed import feed
from asyncrl.utils.tasks import first_completed, gather_or_cancel, gather_within
from asyncrl.utils.terminal import escape_control_chars, uncoloured
from asyncrl.utils.user_code import explain


class Crash(RunError):
    """An actor has died whose state only a checkpoint can restore."""


class Driver:
    def __init__(self, actor_set: ActorSet, job: Job, progress: Progress) -> None:
        self._set, self._pool, self._job, self._progress = actor_set, actor_set.pool, job, progress
        self._unfinished = {actor_set.buffer, actor_set.leader}
        self._finished = asyncio.Event()
        self._rewiring = asyncio.Lock()
        self._running = False

    async def drive(self, on_ready: Callable[[], None], stop: asyncio.Event) -> None:
        """Returns when the last step, evaluation and export are done, or when `stop` has taken effect."""
        relay = asyncio.create_task(self._relay())
        try:
            stall = watchdog.watch(self._set, self._job.stall_timeout)
            await first_completed(self._run(on_ready), self._stop_on(stop), stall)
        finally:
            # The buffer closes first, or the episodes that closing an engine breaks would count as failed.
            await gather_within(CLOSE_SECONDS, [self._set.buffer.close(), relay])

    async def _run(self, on_ready: Callable[[], None]) -> None:
        self._progress.phase("loading the model", list(self._set.actors))
        await gather_or_cancel(*map(self._start, self._set.actors))
        on_ready()
        self._running = True
        feeds = (feed(name, iterator, self._set.buffer) for name, iterator in self._set.iterators.items())
        polls = [queue_depths.poll(self._set, self._progress.gauge)] if self._progress.wants_depths else []
        await first_completed(self._end(), *map(self._supervise, self._set.actors), *feeds, *polls)

    async def _end(self) -> None:
        await self._finished.wait()
        try:
            failure = await self._set.buffer.failed_source()  # only now, when the model has been saved
        except PeerLost as error:
            raise Crash(_failure("the buffer", error)) from None
        if failure:
            raise RunError(escape_control_chars(uncoloured(failure)))

    async def _stop_on(self, stop: asyncio.Event) -> None:
        await stop.wait()
        if self._running:
            with suppress(PeerLost):
                await self._set.buffer.request_stop()
            await asyncio.Future()

    async def _relay(self) -> None:
        while news := await self._set.buffer.news():
            for item in news:
                self._progress.show(item)

    async def _start(self, name: str) -> None:
        try:
            line = await self._set.actors[name].start(self._set.peers(name))
        except Exception as error:
            await self._check_for_crash()
            failure = _failure(name, error)
            raise Crash(failure) if isinstance(error, PeerLost) else failure from None
        self._progress.started(name)
        if line:
            self._progress.say(line)

    async def _supervise(self, name: str) -> NoReturn:
        """Runs the actor of this name, and then its replacements."""
        while True:
            try:
                await self._pool.watch(actor := self._set.actors[name])
                self._unfinished.discard(actor)
                if not self._unfinished:
                    self._finished.set()
                await actor.wait_forever()
            except Exception as error:
                await self._check_for_crash()
                if not self._set.specs[name].replaceable:
                    raise _failure(name, error) from None
                await self._replace(name, _failure(name, error))

    async def _check_for_crash(self) -> None:
        """An actor also fails when one that it calls has died. Then the dead one is the cause."""
        names = [name for name, spec in self._set.specs.items() if not spec.replaceable]
        pings = await gather_within(watchdog.ANSWER_SECONDS, (self._set.actors[n].ping() for n in names))
        for name, answer in zip(names, pings, strict=True):
            if isinstance(answer, Exception) and not isinstance(answer, TimeoutError):
                raise Crash(_failure(name, answer)) from None

    async def _replace(self, name: str, cause: RunError) -> None:
        """Training goes on meanwhile. The other actors are told of the new one only once it has started."""
        spec, actor = self._set.specs[name], self._set.actors[name]
        while True:
            self._pool.count_failure(cause, f"Replacing {name}")
            self._pool.check_restarts()
            await gather_within(CLOSE_SECONDS, [self._reissue(spec.generator), self._pool.close(actor)])
            spec, actor = self._set.spawn_replacement(name)
            try:
                await actor.start(self._set.peers(name))
                break
            except Exception as error:
                await self._check_for_crash()
                cause = _failure(name, error)

        async with self._rewiring:
            self._set.specs[name], self._set.actors[name] = spec, actor
            with suppress(PeerLost):  # an actor that misses this has died, and is handled for that
                if spec.generator is not None:
                    await self._set.buffer.join(spec.generator)  # first, or it would miss the first weights
                calls = (other.rewire(self._set.peers(each)) for each, other in self._set.actors.items())
                await asyncio.gather(*calls, return_exceptions=True)
                if spec.generator is None:
                    await self._reissue(None)  # again, for what was sent to the old one meanwhile

    async def _reissue(self, generator: int | None) -> None:
        """Leases again what a generator held; or, for a stage, all that had left the generators."""
        if generator is not None:
            await self._set.buffer.retire(generator)
            return
        calls = (each.running_leases() for each in self._set.generators.values())
        answers = await asyncio.gather(*calls, return_exceptions=True)
        running = [lease for held in answers if isinstance(held, list) for lease in held]
        await self._set.buffer.reissue_all_but(running)


def _failure(name: str, error: BaseException) -> RunError:
    text = uncoloured(f"{name} {_what_happened(error)}")
    return RunError(escape_control_chars(text))  # it may quote the model


def _what_happened(error: BaseException) -> str:
    if isinstance(error, PeerLost):
        return f"died: {error}"
    cause = getattr(error, "cause", error)  # Ray wraps an error, and keeps the traceback in its text
    if isinstance(cause, RunError):
        return f"ended the run: {cause}"
    return f"failed: {explain(error) if cause is error else error}"
