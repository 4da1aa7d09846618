"""Spreads a burst of work over the event loop's iterations, so that other calls are answered meanwhile."""

import asyncio


class Pacer:
    """Lets `count` callers go on, and the next ones once `seconds` and at least one iteration have passed.

    A busy loop comes round later, so it admits less. Its delay stays near the work of `count` callers.
    """

    def __init__(self, count: int, seconds: float = 0) -> None:
        self._slots, self._seconds = asyncio.Semaphore(count), seconds

    async def wait(self) -> None:
        await self._slots.acquire()
        asyncio.get_running_loop().call_later(self._seconds, self._slots.release)
