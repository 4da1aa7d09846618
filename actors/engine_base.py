"""An engine in an actor. Pipelines and the server both build on it."""

import asyncio

from asyncrl.actors.base import Actor, freeze_gc
from asyncrl.engines import Engine, EngineFactory, EngineSettings, build_engine


class EngineActor(Actor):
    _engine: Engine

    def __init__(self, kind: str | EngineFactory, settings: EngineSettings) -> None:
        self._kind, self._settings = kind, settings

    async def close(self) -> None:
        if hasattr(self, "_engine"):
            await asyncio.to_thread(self._engine.close)

    async def sleep(self) -> None:
        await self._engine.sleep()

    async def wake(self) -> None:
        await self._engine.wake()

    async def _build(self) -> None:
        self._engine = await asyncio.to_thread(build_engine, self._kind, self._settings)
        freeze_gc()
