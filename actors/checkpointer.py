"""The part of the learner's rank 0 that commits checkpoints, while training goes on."""

import asyncio
import time
from collections.abc import Coroutine, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from asyncrl.actors.peers import BufferPeer, LearnerPeer
from asyncrl.storage import disk
from asyncrl.storage.checkpoints import Checkpoint, Checkpoints
from asyncrl.utils.background import Background
from asyncrl.utils.queues import Signal
from asyncrl.utils.tasks import gather_or_cancel


class Checkpointer:
    """Writes one checkpoint at a time."""

    def __init__(
        self, checkpoints: Checkpoints, keep: int, ranks: Sequence[LearnerPeer], buffer: BufferPeer
    ) -> None:
        self._checkpoints, self._keep, self._ranks, self._buffer = checkpoints, keep, ranks, buffer
        self._tasks, self._begun = Background(), Signal()
        self._writing: asyncio.Task[None] | None = None
        self._unproven: int | None = None  # the last checkpoint's version, until it is known to be healthy
        self.seconds_held = 0.0  # the total for which `begin` has held up training
        self._last_seconds: float | None = None

    @property
    def is_writing(self) -> bool:
        return bool(self._writing and not self._writing.done())

    def take_last_seconds(self) -> float | None:
        """Returns, once, the time from the last checkpoint's beginning to its commit."""
        seconds, self._last_seconds = self._last_seconds, None
        return seconds

    async def begin(self, version: int, scheduler_state: bytes, logs: dict[str, int]) -> None:
        """Returns once the ranks may train again. That includes waiting for the checkpoint before."""
        asked = time.monotonic()
        await self.finish()
        began, healthy = time.monotonic(), await self._buffer.healthy_version()
        draft = await asyncio.to_thread(self._checkpoints.begin, version, logs)
        await write_into(draft.path, (rank.begin_save(str(draft.trainer)) for rank in self._ranks))
        self._writing = self._tasks.start(self._commit(draft, scheduler_state, healthy, began))
        self._begun.fire()
        self.seconds_held += time.monotonic() - asked

    async def finish(self) -> None:
        if self._writing:
            await asyncio.shield(self._writing)

    async def watch(self) -> NoReturn:
        """Raises as soon as a checkpoint fails."""
        while True:
            if seen := self._writing:
                await asyncio.shield(seen)
            await self._begun.until(lambda: self._writing is not seen)

    async def prune(self, *, at_end: bool = False) -> None:
        """Removes the older checkpoint that was kept as healthy, once the last one is known to be too."""
        if self.is_writing or not self._unproven:
            return
        if (healthy := await self._buffer.healthy_version(at_end)) >= self._unproven:
            await asyncio.to_thread(self._checkpoints.prune, self._keep, healthy)
            self._unproven = None

    async def _commit(self, draft: Checkpoint, scheduler_state: bytes, healthy: int, began: float) -> None:
        by_rank = await write_into(draft.path, (rank.end_save() for rank in self._ranks))
        digests = {path: digest for files in by_rank for path, digest in files.items()}
        commit = self._checkpoints.commit
        await asyncio.to_thread(commit, draft, scheduler_state, self._keep, healthy, digests)
        self._unproven, self._last_seconds = draft.version, round(time.monotonic() - began, 4)


async def write_into(draft: Path, writes: Iterable[Coroutine[Any, Any, Any]]) -> list[Any]:
    """Runs the ranks' writes. If one fails on a full disk, raises that as the cause."""
    try:
        return await gather_or_cancel(*writes)
    except Exception:
        await asyncio.to_thread(disk.raise_if_full, draft)
        raise
