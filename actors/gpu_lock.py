"""Lets an engine and a learner share a GPU that has room for only one of them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Literal

from asyncrl.utils.queues import Signal

Side = Literal["sampling", "training"]
Move = Callable[[bool], Awaitable[None]]  # onto the GPU if true, and off it if false


class GpuLock:
    """Work on one side shares the lock. Once the other side waits, new work waits behind it."""

    def __init__(self, engine: Move, learner: Move, holder: Side, *, enabled: bool) -> None:
        self.holder = holder
        self._moves, self._enabled = {"sampling": engine, "training": learner}, enabled
        self._handover: asyncio.Future[None] | None = None
        self._busy = 0
        self._queue = asyncio.Lock()
        self._changed = Signal()

    @asynccontextmanager
    async def of(self, side: Side) -> AsyncIterator[None]:
        await self.hand_to(side)
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            self._changed.fire()

    async def hand_to(self, side: Side) -> None:
        async with self._queue:
            await self._handed_over()
            if self._enabled and side != self.holder:
                await self._changed.until(lambda: not self._busy)
                self._handover = asyncio.ensure_future(self._move(side))
                await self._handed_over()

    async def until_held_by(self, side: Side) -> None:
        await self._changed.until(lambda: self.holder == side)

    async def _move(self, side: Side) -> None:
        await self._moves[self.holder](False)
        self.holder = side
        self._changed.fire()
        await self._moves[side](True)

    async def _handed_over(self) -> None:
        """A handover outlives a cancelled caller: if stopped half way, neither side could work."""
        if self._handover:
            await asyncio.shield(self._handover)
