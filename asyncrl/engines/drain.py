"""Lets an engine finish its requests, and hold new ones back, before it sleeps."""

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
        """Wraps one request. Waits to start while the drain is closed."""
        await self._changed.until(lambda: not self.closed)
        self._inside += 1
        try:
            yield
        finally:
            self._inside -= 1
            self._changed.fire()

    async def close(self) -> None:
        """Holds new requests back, and waits for the running ones to finish."""
        self.closed = True
        await self._changed.until(lambda: not self._inside)

    def open(self) -> None:
        self.closed = False
        self._changed.fire()
