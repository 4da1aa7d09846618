"""Runs a pipeline to its end. After a crash or a collapse it starts again from a checkpoint."""

import asyncio
import math
import time
from collections.abc import Mapping
from typing import Any

from asyncrl.actors import Buffer, Learner
from asyncrl.config.changes import changes
from asyncrl.config.job import Job
from asyncrl.errors import Explained, RunError, require
from asyncrl.monitoring.progress import Progress
from asyncrl.pipelines.cluster.host import Host
from asyncrl.pipelines.runtime.actor_pool import ActorPool
from asyncrl.pipelines.runtime.actor_set import ActorSet
from asyncrl.pipelines.runtime.driver import Driver, Requests
from asyncrl.pipelines.runtime.failures import Crash
from asyncrl.pipelines.runtime.iterator_feed import catch_up
from asyncrl.pipelines.runtime.plan import Plan, planned_steps
from asyncrl.pipelines.runtime.stop_times import StopTimes
from asyncrl.scheduling.collapse import ROLLBACK_ADVICE, Collapsed
from asyncrl.storage import disk
from asyncrl.storage.checkpoints import Checkpoint

MAX_ROLLBACKS = 3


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
        self._pool = ActorPool(host, plan.job, progress.warn)
        self._pool.budget.reached(0)
        self.requests = Requests()
        self.stop = self.requests.stop
        self.stop_times = StopTimes(plan.job, plan.disk.checkpoint)
        self._has_rolled_back = False

    async def run(self) -> None:
        folder = self._plan.folder
        try:
            await asyncio.to_thread(self._check_disk)
            await self._run()
        except BaseException as error:
            folder.remove_drafts()
            if isinstance(error, OSError) and disk.is_full(error):
                raise Explained(self._plan.disk.explain(folder.path, error)) from None
            raise

    async def _run(self) -> None:
        job, folder = self._plan.job, self._plan.folder
        while not self.stop.is_set():
            try:
                await self._attempt(await asyncio.to_thread(self._starting_point))
            except Collapsed as collapse:
                await asyncio.to_thread(self._roll_back, collapse)
                continue
            except Crash as crash:
                if self.stop.is_set():
                    raise RunError(f"the run was told to stop, and could not save: {crash}") from None
                self._pool.count_failure(crash, "Starting again from the last checkpoint")
                self._pool.check_restarts()
                continue
            if not self.stop.is_set():
                steps = len(folder.read("metrics"))
                folder.end({"steps": steps, "epochs": 0 if steps == job.steps else job.epochs or 0})
            return

    def _check_disk(self) -> None:
        plan, learner = self._plan, self._plan.graph.the(Learner)
        plan.folder.remove_drafts()
        if not plan.disk.checkpoint:
            return
        steps = planned_steps(plan.graph.the(Buffer), plan.job, plan.left_out)
        every = learner.checkpoint_every
        # A new checkpoint is written before an old one is removed.
        checkpoints = min(learner.keep_checkpoints + 1, math.ceil((steps or 1e9) / every)) if every else 0
        exports = 1 + ((steps or 0) // learner.export_every if learner.export_every else 0)
        held = disk.bytes_in(plan.folder.checkpoints.path) + disk.bytes_in(plan.folder.exports)
        if warning := plan.disk.shortfall(plan.folder.path, checkpoints, exports, held):
            self._progress.warn(warning)

    def _roll_back(self, collapse: Collapsed) -> None:
        """Raises instead, unless the run is meant to roll back and has not done so too often."""
        folder, lr = self._plan.folder, self._plan.graph.the(Learner).lr or 0
        if self._plan.job.on_collapse != "rollback":
            raise Explained(collapse.explain(folder.checkpoints, ROLLBACK_ADVICE)) from None
        if (count := 1 + folder.rollbacks.count(lr)) > MAX_ROLLBACKS:
            advice = f"The run has rolled back {MAX_ROLLBACKS} times; try a much lower --lr"
            raise Explained(collapse.explain(folder.checkpoints, advice)) from None
        checkpoint = folder.checkpoints.latest(self._progress.warn, collapse.healthy_version)
        kept = folder.roll_back(checkpoint, collapse.what, lr)
        self._has_rolled_back = True
        self._pool.budget.rolled_back(checkpoint.version if checkpoint else 0)
        target = f"step {checkpoint.version}" if checkpoint else "the start"
        self._progress.warn(
            f"{collapse.what}\nRolling back to {target}, "
            f"with a learning rate of {lr * folder.rollbacks.lr_factor(lr):g} "
            f"(rollback {count} of at most {MAX_ROLLBACKS}); {kept} keeps what is discarded"
        )

    def _starting_point(self) -> Checkpoint | None:
        folder, lr = self._plan.folder, self._plan.graph.the(Learner).lr or 0
        folder.finish_rollback()
        stored = folder.stored(self._record["identity"])
        if stored:
            self._progress.phase("checking the last checkpoint")
        checkpoint = folder.checkpoints.latest(self._progress.warn)
        if checkpoint:
            self._progress.say(f"resuming from step {checkpoint.version}")
        elif stored and not self._has_rolled_back:
            require("finished" not in stored, f"the run in {folder.path} kept no checkpoint to go on from")
            self._progress.warn(f"the run in {folder.path} has no checkpoint; starting again from version 0")
        if (factor := folder.rollbacks.lr_factor(lr)) < 1 and not self._has_rolled_back:
            self._progress.say(f"rollbacks have lowered the learning rate from {lr:g} to {lr * factor:g}")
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

        def on_step(line: dict[str, Any]) -> None:
            self._pool.budget.reached(line["step"])
            self.stop_times.add(line)

        await catch_up(self._plan.graph.the(Buffer).sources, checkpoint)
        try:
            self.actor_set = ActorSet(self._plan, self._pool, checkpoint)
            driver = Driver(self.actor_set, self._plan.job, self._progress, self.requests, self.stop_times)
            await driver.drive(on_ready, on_step)
        finally:
            await self._pool.close_all()
