"""Which snapshot lies in which of an engine's adapter slots."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec import Struct

from asyncrl.engines import Engine
from asyncrl.utils.queues import Signal


class Adapter(Struct, frozen=True):
    """A snapshot's name stands for its weights. A live model's stands for the highest `serial` yet."""

    name: str
    folder: str
    serial: int = 0


class _Slot(Struct):
    number: int
    adapter: Adapter | None = None
    users: int = 0


class Slots:
    """An adapter is loaded once, and stays until its slot is the one that has been idle longest."""

    def __init__(self, engine: Engine, count: int) -> None:
        self._engine = engine
        self._slots = [_Slot(number) for number in range(count)]  # in the order of their last use
        self._turn = asyncio.Lock()  # fair, so that the busy adapters drain for one that waits
        self._changed = Signal()

    @asynccontextmanager
    async def hold(self, adapter: Adapter | None) -> AsyncIterator[int | None]:
        """Gives its slot. None is the base model, which needs none."""
        if adapter is None:
            yield None
            return
        async with self._turn:
            slot = await self._changed.until(lambda: self._find(adapter) or self._idle())
            await self._fill(slot, adapter)
            self._slots.sort(key=lambda each: each is slot)
            slot.users += 1
        try:
            yield slot.number
        finally:
            slot.users -= 1
            self._changed.fire()

    async def refresh(self, adapter: Adapter) -> None:
        """Move the requests in flight on to a live model's newest weights."""
        async with self._turn:
            if slot := self._find(adapter):
                await self._fill(slot, adapter)

    def _find(self, adapter: Adapter) -> _Slot | None:
        return next((s for s in self._slots if s.adapter and s.adapter.name == adapter.name), None)

    def _idle(self) -> _Slot | None:
        return next((slot for slot in self._slots if not slot.users), None)

    async def _fill(self, slot: _Slot, adapter: Adapter) -> None:
        if slot is not self._find(adapter) or (slot.adapter and slot.adapter.serial < adapter.serial):
            if not slot.users:
                slot.adapter = None  # a load that is cancelled may still take effect
            await self._engine.load_adapter(slot.number, adapter.folder)
            slot.adapter = adapter
