"""The part of the learner's rank 0 that writes model/ and exports/, and offers them for best/."""

from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from asyncrl.actors.best_keeper import BestKeeper
from asyncrl.actors.checkpointer import write_into
from asyncrl.actors.peers import BufferPeer
from asyncrl.config.learner import Learner
from asyncrl.storage.run_folder import RunFolder
from asyncrl.storage.step_folders import step_name
from asyncrl.training.state import LearnerState


class _Rank(Protocol):
    async def export(self, folder: str) -> None: ...


class Exporter:
    def __init__(
        self,
        spec: Learner,
        folder: RunFolder,
        state: LearnerState,
        ranks: Sequence[_Rank],
        buffer: BufferPeer,
        compute: Callable[..., Awaitable[Any]],
    ) -> None:
        """`compute` calls a function on the trainer's thread."""
        self.best = BestKeeper(folder, buffer, state, self._write) if spec.keep_best else None
        self._keep, self._folder, self._state = spec.keep_exports, folder, state
        self._ranks, self._buffer, self._compute = ranks, buffer, compute

    async def after_step(self, *, is_ranked: bool) -> None:
        """Call it before publishing, so that the export exists when its evaluation is logged."""
        version, export = self._state.version, None
        if self._state.export_due():
            export = self._folder.exports / step_name(version)
            await self._export(export)
            if self._keep:
                await self._compute(self._folder.prune_exports, self._keep, version)
        if self.best and is_ranked:
            await self.best.add(export)

    async def at_end(self) -> None:
        await self._export(self._folder.model)
        if self.best:
            await self.best.add(self._folder.model)

    async def _export(self, folder: Path) -> None:
        await self._write(folder)
        await self._buffer.exported(self._state.version, str(folder))

    async def _write(self, folder: Path) -> None:
        self._state.check_before_saving()
        draft = await self._compute(self._folder.begin_export, folder)
        await write_into(draft, (rank.export(str(draft)) for rank in self._ranks))
        await self._compute(self._folder.commit_export, draft, folder)
