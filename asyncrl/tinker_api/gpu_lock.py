"""The turns of an engine and a learner on one GPU, when either may be asked for at any time."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Literal

from asyncrl.utils.queues import Signal

Side = Literal["sampling", "training"]


class GpuLock:
    """Work on one side shares a turn. Once the other side waits, new work waits behind it."""

    def __init__(self, hand_to: Callable[[Side], Awaitable[None]]) -> None:
        self._hand_to = hand_to
        self._side: Side = "sampling"
        self._handover: asyncio.Future[None] | None = None
        self._busy = 0
        self._queue = asyncio.Lock()
        self._changed = Signal()

    @asynccontextmanager
    async def of(self, side: Side) -> AsyncIterator[None]:
        async with self._queue:
            if side != self._side:
                await self._changed.until(lambda: not self._busy)
                await self._handed_over()
                self._side, self._handover = side, asyncio.ensure_future(self._hand_to(side))
            await self._handed_over()
            self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            self._changed.fire()

    async def _handed_over(self) -> None:
        """It outlives a cancelled caller: stopped half way, it would leave neither side able to work."""
        if self._handover:
            await asyncio.shield(self._handover)
