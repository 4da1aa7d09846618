"""An engine in an actor. Pipelines and the server both build on it."""

import asyncio

from asyncrl.actors.base import Actor, freeze_gc
from asyncrl.engines import Engine, EngineSettings, build_engine


class EngineActor(Actor):
    _engine: Engine

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__()
        self._settings = settings

    async def close(self) -> None:
        if hasattr(self, "_engine"):
            await asyncio.to_thread(self._engine.close)

    async def move(self, onto_gpu: bool) -> None:
        await (self._engine.wake() if onto_gpu else self._engine.sleep())

    async def _build(self) -> None:
        self._engine = await asyncio.to_thread(build_engine, self._settings)
        freeze_gc()
