"""The driver starts, watches and stops the actors. No trajectory or tensor passes through it."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from typing import Any

from asyncrl.actors.buffer import News
from asyncrl.errors import RunError
from asyncrl.pipelines.cast import Cast
from asyncrl.usercode import explain

ANSWER_SECONDS = 5  # for an actor to show that it lives
CLOSE_SECONDS = 20


class Driver:
    def __init__(self, cast: Cast) -> None:
        self._cast = cast
        self._calls: list[asyncio.Future[Any]] = []

    async def drive(self, on_ready: Callable[[], None], on_news: Callable[[News], None]) -> None:
        """Returns when the last step, the last evaluation and the export are done."""
        cast = self._cast
        relay = self._begin(self._relay(on_news))
        try:
            await self._watch(
                {name: actor.start(cast.peers[name]) for name, actor in cast.actors.items()}, cast.actors
            )
            on_ready()
            needed = [name for name, actor in cast.actors.items() if actor in (cast.buffer, cast.leader)]
            await self._watch({name: actor.run() for name, actor in cast.actors.items()}, needed)
        finally:
            # The buffer goes first, or the episodes that closing an engine breaks would count as failed.
            await self._settle([cast.buffer.close(), relay], CLOSE_SECONDS)
            await self._settle(
                [actor.close() for actor in cast.actors.values() if actor is not cast.buffer], CLOSE_SECONDS
            )
            for call in self._calls:
                call.cancel()
            await asyncio.gather(*self._calls, return_exceptions=True)

    async def _relay(self, on_news: Callable[[News], None]) -> None:
        while news := await self._cast.buffer.news():
            for item in news:
                on_news(item)

    async def _watch(self, calls: Mapping[str, Awaitable[None]], needed: Collection[str]) -> None:
        """Wait for the `needed` calls, and raise as soon as any call fails."""
        pending = {self._begin(call): name for name, call in calls.items()}
        while any(name in needed for name in pending.values()):
            done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for call in done:
                name = pending.pop(call)
                if error := call.exception():
                    raise await self._blame(name, error)

    async def _blame(self, name: str, error: BaseException) -> RunError:
        """An actor also fails when one that it calls has died. Then the dead one is the cause."""
        pings = await self._settle([actor.ping() for actor in self._cast.actors.values()], ANSWER_SECONDS)
        for other, ping in zip(self._cast.actors, pings, strict=True):
            if ping.done() and (death := ping.exception()):
                return RunError(f"{other} died: {death}")
        cause = getattr(error, "cause", error)  # Ray wraps an error, and keeps the traceback in its text
        if isinstance(cause, RunError):
            return RunError(f"{name} ended the run: {cause}")
        return RunError(f"{name} failed: {explain(error) if cause is error else error}")

    async def _settle(self, calls: Iterable[Awaitable[Any]], seconds: float) -> list[asyncio.Future[Any]]:
        """Give the calls this long, whether they fail or not."""
        begun = [self._begin(call) for call in calls]
        await asyncio.wait(begun, timeout=seconds)
        return begun

    def _begin(self, call: Awaitable[Any]) -> asyncio.Future[Any]:
        self._calls.append(future := asyncio.ensure_future(call))
        return future
