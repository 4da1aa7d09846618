"""Runs a pipeline to its end. After a crash it starts again from the last checkpoint."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from asyncrl.actors import Buffer
from asyncrl.config.changes import changes
from asyncrl.config.job import Job
from asyncrl.errors import require
from asyncrl.monitoring.progress import Progress
from asyncrl.pipelines.cluster.host import Host
from asyncrl.pipelines.runtime.actor_pool import ActorPool
from asyncrl.pipelines.runtime.actor_set import ActorSet, Plan
from asyncrl.pipelines.runtime.driver import Crash, Driver
from asyncrl.pipelines.runtime.iterator_feed import catch_up
from asyncrl.storage.checkpoints import Checkpoint


def is_finished(stored: Mapping[str, Any] | None, job: Job) -> bool:
    """Whether the stored run has done all that `job` asks."""
    finished = stored and stored.get("finished")
    if not finished:
        return False
    enough_steps = job.steps is not None and job.steps <= finished["steps"]
    return enough_steps or (job.epochs is not None and job.epochs <= finished["epochs"])


class Supervisor:
    def __init__(self, plan: Plan, host: Host, record: Mapping[str, Any], progress: Progress) -> None:
        self._plan, self._record, self._progress = plan, record, progress
        self._pool = ActorPool(host, plan.job.max_restarts, progress.warn)
        self.stop = asyncio.Event()  # set it to have the run save and end

    async def run(self) -> None:
        job, folder = self._plan.job, self._plan.folder
        while not self.stop.is_set():
            try:
                await self._attempt(await asyncio.to_thread(self._starting_point))
            except Crash as crash:
                self._pool.count_failure(crash, "Starting again from the last checkpoint")
                self._pool.check_restarts()
                continue
            if not self.stop.is_set():
                steps = len(folder.read("metrics"))
                folder.end({"steps": steps, "epochs": 0 if steps == job.steps else job.epochs or 0})
            return

    def _starting_point(self) -> Checkpoint | None:
        folder = self._plan.folder
        stored = folder.stored(self._record["identity"])
        if stored:
            self._progress.phase("checking the last checkpoint")
        checkpoint = folder.checkpoints.latest(self._progress.warn)
        if checkpoint:
            self._progress.say(f"resuming from step {checkpoint.version}")
        elif stored:
            require("finished" not in stored, f"the run in {folder.path} kept no checkpoint to go on from")
            self._progress.warn(f"the run in {folder.path} has no checkpoint; starting again from version 0")
        self._tell_changes((stored or {}).get("settings", {}), 1 + (checkpoint.version if checkpoint else 0))
        return checkpoint

    def _tell_changes(self, before: Mapping[str, Any], step: int) -> None:
        now = self._record.get("settings", {})
        if changed := changes(before, now):
            tell = self._progress.warn if changes(before, now, results_only=True) else self._progress.say
            tell(f"the settings change from step {step}: {'; '.join(changed)}")

    async def _attempt(self, checkpoint: Checkpoint | None) -> None:
        began, folder = time.monotonic(), self._plan.folder

        def on_ready() -> None:
            # Only now, so that an attempt which fails to start changes nothing.
            folder.begin(self._record, checkpoint)
            self._progress.begin(folder, self._record.get("settings", {}), self._plan.steps)
            where = f"writing to {folder.path}, where logs/ gets what the actors print"
            self._progress.say(f"ready after {time.monotonic() - began:.0f} s; {where}")

        await catch_up(self._plan.graph.the(Buffer).sources, checkpoint)
        try:
            self.actor_set = ActorSet(self._plan, self._pool, checkpoint)
            await Driver(self.actor_set, self._plan.job, self._progress).drive(on_ready, self.stop)
        finally:
            await self._pool.close_all()
