"""The turns of an engine and a learner on one GPU, when either may be asked for at any time."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Literal

from asyncrl.queues import Signal

Side = Literal["sampling", "training"]


class Turns:
    """Work on one side shares a turn. Once the other side waits, new work waits behind it."""

    def __init__(self, hand_to: Callable[[Side], Awaitable[None]]) -> None:
        self._hand_to = hand_to
        self._side: Side = "sampling"
        self._busy = 0
        self._queue = asyncio.Lock()
        self._changed = Signal()

    @asynccontextmanager
    async def of(self, side: Side) -> AsyncIterator[None]:
        async with self._queue:
            if side != self._side:
                await self._changed.until(lambda: not self._busy)
                await self._hand_to(side)
                self._side = side
            self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            self._changed.fire()
