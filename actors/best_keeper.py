"""The part of the learner's rank 0 that keeps best/, as evaluations end while training goes on."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn

from asyncrl.actors.peers import BufferPeer
from asyncrl.scheduling.ranking import worth_keeping
from asyncrl.storage.run_folder import RunFolder
from asyncrl.training.state import LearnerState
from asyncrl.utils.tasks import until_cancelled
from asyncrl.wire import Standings


class BestKeeper:
    def __init__(
        self,
        folder: RunFolder,
        buffer: BufferPeer,
        state: LearnerState,
        export: Callable[[Path], Awaitable[None]],
    ) -> None:
        self._best, self._checkpoints = folder.best, folder.checkpoints
        self._buffer, self._state, self._export = buffer, state, export
        self._standings: Standings | None = None
        self._writing, self._ended = asyncio.Lock(), asyncio.Event()

    async def begin(self) -> None:
        """Call it before the first version is published, which may end that version's evaluation."""
        pins = await self._buffer.pins(-1)
        if pins.is_ranked or not await asyncio.to_thread(self._best.versions):
            await self.add()

    async def add(self, export: Path | None = None) -> None:
        """Makes the learner's version a candidate. `export` holds that version, if it has been exported."""
        version = self._state.version
        async with self._writing:
            if version in await asyncio.to_thread(self._best.versions):
                return
            if export:
                await asyncio.to_thread(self._best.add, version, export)
            else:
                await self._export(self._best.candidate(version))
        await self._choose()

    async def follow(self) -> NoReturn:
        """Waits for an evaluation to end."""
        while not (self._standings and self._standings.is_final):
            self._standings = await self._buffer.standings(self._standings.latest if self._standings else -1)
            await self._choose()
        self._ended.set()
        await until_cancelled()

    async def finish(self) -> None:
        """Waits for the last evaluation, unless the run is being stopped."""
        await self._ended.wait()
        await self._choose()

    async def _choose(self) -> None:
        def choose(standings: Standings, saved: int) -> None:
            checkpoints = [saved, *self._checkpoints.versions()]  # the newest may not be committed yet
            self._best.keep(*worth_keeping(standings, self._best.versions(), checkpoints))

        async with self._writing:
            if self._standings:
                await asyncio.to_thread(choose, self._standings, self._state.saved_version)
