"""Assigns adapters to an engine's LoRA slots."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec import Struct

from asyncrl.engines import Engine
from asyncrl.utils.queues import Signal


class Adapter(Struct, frozen=True):
    """A snapshot's name identifies its weights. For an "inflight" model, the highest `serial` wins."""

    name: str
    folder: str
    serial: int = 0


class _Slot(Struct):
    number: int
    adapter: Adapter | None = None
    users: int = 0


class Slots:
    """An LRU cache of adapters. A slot is reused only when no request is using it."""

    def __init__(self, engine: Engine, count: int) -> None:
        self._engine = engine
        self._slots = [_Slot(number) for number in range(count)]  # least recently used first
        self._lock = asyncio.Lock()  # fair, so busy slots drain for an adapter that is waiting
        self._changed = Signal()

    @asynccontextmanager
    async def hold(self, adapter: Adapter | None) -> AsyncIterator[int | None]:
        """Loads the adapter if needed, and yields its slot. The base model (None) needs no slot."""
        if adapter is None:
            yield None
            return
        async with self._lock:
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
        """Switches requests in flight to an "inflight" model's newest weights."""
        async with self._lock:
            if slot := self._find(adapter):
                await self._fill(slot, adapter)

    def _find(self, adapter: Adapter) -> _Slot | None:
        return next((s for s in self._slots if s.adapter and s.adapter.name == adapter.name), None)

    def _idle(self) -> _Slot | None:
        return next((slot for slot in self._slots if not slot.users), None)

    async def _fill(self, slot: _Slot, adapter: Adapter) -> None:
        if slot is not self._find(adapter) or (slot.adapter and slot.adapter.serial < adapter.serial):
            if not slot.users:
                slot.adapter = None  # a cancelled load may still overwrite the slot
            await self._engine.load_adapter(slot.number, adapter.folder)
            slot.adapter = adapter
