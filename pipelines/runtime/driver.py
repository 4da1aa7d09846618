"""One attempt at a run: it starts, watches and stops the actors. No trajectory or tensor passes through."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, NoReturn

from asyncrl.actors.peers import PeerLost
from asyncrl.config.job import Job
from asyncrl.errors import RunError
from asyncrl.monitoring.progress import Progress
from asyncrl.pipelines.runtime import queue_depths, watchdog
from asyncrl.pipelines.runtime.actor_set import ActorSet
from asyncrl.pipelines.runtime.iterator_feed import feed
from asyncrl.utils.tasks import first_completed, gather_or_cancel
from asyncrl.utils.terminal import escape_control_chars, uncoloured
from asyncrl.utils.user_code import explain

CLOSE_SECONDS = 20


class Crash(RunError):
    """An actor has died with something that only a checkpoint can bring back."""


class Restarts:
    """One budget for a run: replaced generators and stages, and returns to a checkpoint."""

    def __init__(self, limit: int, progress: Progress) -> None:
        self._limit, self._progress = limit, progress
        self._causes: list[RunError] = []

    def spend(self, cause: RunError, remedy: str) -> None:
        """Raises once it is spent, with the first cause: later ones may only follow from it."""
        self._causes.append(cause)
        if len(self._causes) > self._limit:
            more = f"\n\nThe run gave up after {self._limit} restarts. The last cause: {cause}"
            raise RunError(f"{self._causes[0]}{more if self._limit else ''}") from None
        self._progress.warn(f"{cause}\n{remedy} (restart {len(self._causes)} of at most {self._limit})")


class Driver:
    def __init__(self, actor_set: ActorSet, job: Job, restarts: Restarts, progress: Progress) -> None:
        self._actor_set, self._job, self._restarts, self._progress = actor_set, job, restarts, progress
        self._calls: set[asyncio.Future[Any]] = set()
        self._unfinished = {
            name for name, actor in actor_set.actors.items() if actor in (actor_set.buffer, actor_set.leader)
        }
        self._finished = asyncio.Event()
        self._rewiring = asyncio.Lock()
        self._running = False

    async def drive(self, on_ready: Callable[[], None], stop: asyncio.Event) -> None:
        """Returns when the last step, evaluation and export are done, or once `stop` has been obeyed."""
        actor_set = self._actor_set
        relay = self._begin(self._relay())
        try:
            await first_completed(
                self._play(on_ready), self._obey(stop), watchdog.watch(actor_set, self._job.stall_timeout)
            )
        finally:
            # The buffer goes first, or the episodes that closing an engine breaks would count as failed.
            await self._settle([actor_set.buffer.close(), relay], CLOSE_SECONDS)
            others = [actor for actor in actor_set.actors.values() if actor is not actor_set.buffer]
            await self._settle([actor.close() for actor in others], CLOSE_SECONDS)
            for call in self._calls:
                call.cancel()
            await asyncio.gather(*self._calls, return_exceptions=True)

    async def _play(self, on_ready: Callable[[], None]) -> None:
        self._progress.phase("loading the model", list(self._actor_set.actors))
        await gather_or_cancel(*map(self._start, self._actor_set.actors))
        on_ready()
        self._running = True
        feeds = (
            feed(name, iterator, self._actor_set.buffer)
            for name, iterator in self._actor_set.iterators.items()
        )
        polls = (
            [queue_depths.poll(self._actor_set, self._progress.gauge)] if self._progress.wants_depths else []
        )
        await first_completed(
            self._finished.wait(), *map(self._attend, self._actor_set.actors), *feeds, *polls
        )

    async def _obey(self, stop: asyncio.Event) -> None:
        await stop.wait()
        if self._running:
            with suppress(PeerLost):
                await self._actor_set.buffer.request_stop()
            await asyncio.Future()

    async def _relay(self) -> None:
        while news := await self._actor_set.buffer.news():
            for item in news:
                self._progress.show(item)

    async def _start(self, name: str) -> None:
        try:
            await self._actor_set.actors[name].start(self._actor_set.peers(name))
        except Exception as error:
            await self._check_vitals()
            failure = _failure(name, error)
            raise Crash(failure) if isinstance(error, PeerLost) else failure from None
        self._progress.started(name)

    async def _attend(self, name: str) -> NoReturn:
        """One part, for the whole attempt, through however many actors."""
        while True:
            try:
                await self._actor_set.actors[name].run()
                self._unfinished.discard(name)
                if not self._unfinished:
                    self._finished.set()
                await self._actor_set.actors[name].wait_forever()
            except Exception as error:
                await self._check_vitals()
                if not self._actor_set.specs[name].replaceable:
                    raise _failure(name, error) from None
                await self._replace(name, _failure(name, error))

    async def _check_vitals(self) -> None:
        """An actor also fails when one that it calls has died. Then the dead one is the cause."""
        names = [name for name, spec in self._actor_set.specs.items() if not spec.replaceable]
        pings = await self._settle(
            [self._actor_set.actors[name].ping() for name in names], watchdog.ANSWER_SECONDS
        )
        for name, ping in zip(names, pings, strict=True):
            if ping.done() and (death := ping.exception()):
                raise Crash(_failure(name, death)) from None

    async def _replace(self, name: str, cause: RunError) -> None:
        """Training goes on meanwhile. The other actors hear of the new one only once it has started."""
        actor_set = self._actor_set
        spec, actor = actor_set.specs[name], actor_set.actors[name]
        while True:
            self._restarts.spend(cause, f"Replacing {name}")
            await self._settle([self._reissue(spec.generator), actor.close()], CLOSE_SECONDS)
            actor_set.kill(actor)
            spec, actor = actor_set.spawn_replacement(name)
            try:
                await actor.start(self._actor_set.peers(name))
                break
            except Exception as error:
                await self._check_vitals()
                cause = _failure(name, error)

        async with self._rewiring:
            actor_set.specs[name], actor_set.actors[name] = spec, actor
            with suppress(PeerLost):  # whoever fails to hear this has died, and is attended to
                if spec.generator is not None:
                    await actor_set.buffer.join(spec.generator)  # first, or it would miss the first weights
                calls = (other.rewire(actor_set.peers(each)) for each, other in actor_set.actors.items())
                await asyncio.gather(*calls, return_exceptions=True)
                if spec.generator is None:
                    await self._reissue(None)  # again, for what was sent to the old one meanwhile

    async def _reissue(self, generator: int | None) -> None:
        """Lease again what a generator held; or, for a stage, all that had left the generators."""
        buffer = self._actor_set.buffer
        if generator is not None:
            await buffer.retire(generator)
            return
        generators = self._actor_set.peers(next(iter(self._actor_set.specs))).generators.values()
        answers = await asyncio.gather(
            *(each.running_leases() for each in generators), return_exceptions=True
        )
        await buffer.reissue_all_but([lease for held in answers if isinstance(held, list) for lease in held])

    async def _settle(self, calls: Iterable[Awaitable[Any]], seconds: float) -> list[asyncio.Future[Any]]:
        """Give the calls this long, whether they fail or not."""
        begun = [self._begin(call) for call in calls]
        await asyncio.wait(begun, timeout=seconds)
        return begun

    def _begin(self, call: Awaitable[Any]) -> asyncio.Future[Any]:
        self._calls.add(future := asyncio.ensure_future(call))
        return future


def _failure(name: str, error: BaseException) -> RunError:
    return RunError(escape_control_chars(uncoloured(f"{name} {_fate(error)}")))  # it may quote the model


def _fate(error: BaseException) -> str:
    if isinstance(error, PeerLost):
        return f"died: {error}"
    cause = getattr(error, "cause", error)  # Ray wraps an error, and keeps the traceback in its text
    if isinstance(cause, RunError):
        return f"ended the run: {cause}"
    return f"failed: {explain(error) if cause is error else error}"
