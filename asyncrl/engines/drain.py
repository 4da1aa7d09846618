"""How an engine drains before it sleeps."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from asyncrl.utils.queues import Signal


class Drain:
    def __init__(self) -> None:
        self.closed = False
        self._inside = 0
        self._changed = Signal()

    @asynccontextmanager
    async def passing(self) -> AsyncIterator[None]:
        """Waits while the gate is closed."""
        await self._changed.until(lambda: not self.closed)
        self._inside += 1
        try:
            yield
        finally:
            self._inside -= 1
            self._changed.fire()

    async def close(self) -> None:
        """Waits for those inside to leave."""
        self.closed = True
        await self._changed.until(lambda: not self._inside)

    def open(self) -> None:
        self.closed = False
        self._changed.fire()
