"""An engine in an actor. Pipelines and the server both build on it."""

import asyncio

from asyncrl.actors.base import Actor, freeze_gc
from asyncrl.actors.watched_engine import WatchedEngine
from asyncrl.engines import Engine, EngineSettings, build_engine


class EngineActor(Actor):
    _engine: Engine
    _watched: WatchedEngine  # the same engine; give it its work through this

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__()
        self._settings = settings

    async def close(self) -> None:
        if hasattr(self, "_engine"):
            await asyncio.to_thread(self._engine.close)

    async def move(self, onto_gpu: bool) -> None:
        await (self._watched.wake() if onto_gpu else self._watched.sleep())

    async def check_work(self, interval: float, limit: float) -> str | None:
        return self._watched.why_frozen(interval, limit) if hasattr(self, "_watched") else None

    async def _build(self) -> None:
        self._engine = await asyncio.to_thread(build_engine, self._settings)
        self._watched = WatchedEngine(self._engine, self._settings)
        freeze_gc()
