"""A bounded asyncio queue, and a signal for waiting on any other condition."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")
Depths = dict[str, tuple[int, int]]  # queue name -> (size, capacity)


class Signal:
    """Wakes the tasks that wait for a condition. Unlike asyncio.Condition, plain functions can fire it."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def fire(self) -> None:
        self._event.set()
        self._event.clear()

    async def until(self, attempt: Callable[[], T | None]) -> T:
        """Calls `attempt` now and after each firing, and returns its first true result."""
        while not (result := attempt()):
            await self._event.wait()
        return result


class Queue(Generic[T]):
    """A bounded FIFO queue whose `put` and `take` move several items at once."""

    def __init__(self, capacity: int) -> None:
        if capacity < 1:
            raise ValueError(f"capacity must be at least 1, not {capacity}")
        self.capacity = capacity
        self._items: deque[T] = deque()
        self._filled = Signal()
        self._emptied = Signal()
        self._put_lock = asyncio.Lock()  # fair, so no producer starves, and only one of them wakes at a time

    def __len__(self) -> int:
        return len(self._items)

    async def put(self, items: Iterable[T]) -> None:
        """Adds the items in order, waiting for room. If cancelled, those already added stay."""
        async with self._put_lock:
            for item in items:
                await self._emptied.until(lambda: len(self._items) < self.capacity)
                self._items.append(item)
                self._filled.fire()

    async def take(self, limit: int) -> list[T]:
        """Waits for an item, and returns up to `limit`. The rest stay. If cancelled, nothing is taken."""
        await self._filled.until(lambda: len(self._items))
        taken = [self._items.popleft() for _ in range(min(limit, len(self._items)))]
        self._emptied.fire()
        return taken
