"""The buffer: it owns the ledger and the run's logs. It accepts every result, so no sender waits on it."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

from asyncrl.actors.base import Actor, freeze_gc
from asyncrl.actors.peers import PeerLost
from asyncrl.errors import RunError
from asyncrl.monitoring.progress import News
from asyncrl.scheduling.collapse import ROLLBACK_ADVICE, Collapsed
from asyncrl.scheduling.evaluation import EvalPins
from asyncrl.scheduling.group_log import sample_line
from asyncrl.scheduling.history import restore_detector, restore_ranking
from asyncrl.scheduling.scheduler import Scheduler, SchedulerConfig
from asyncrl.scheduling.state import SchedulerState
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.run_folder import Log, RunFolder
from asyncrl.storage.transcripts import Transcript
from asyncrl.utils.queues import Depths, Signal
from asyncrl.wire import Batch, Grant, GroupResult, Standings


class BufferActor(Actor):
    def __init__(self, config: SchedulerConfig, folder: RunFolder, checkpoint: Checkpoint | None) -> None:
        super().__init__()
        saved = SchedulerState.decode(checkpoint.scheduler_state.read_bytes()) if checkpoint else None
        evaluated = folder.evaluated(checkpoint.version) if checkpoint else []
        ranking = restore_ranking(config.job, config.spec.evaluations, folder, checkpoint)
        # Lease ids start from the time, so that they differ from those of every earlier attempt.
        last_id = max(saved.groups, default=0) if saved else 0
        first_id = max(time.time_ns() // 1000, last_id + 1)
        self._scheduler = Scheduler(config, saved, evaluated, first_id, ranking)
        self._elapsed = saved.elapsed if saved else 0.0
        self._folder, self._on_collapse = folder, config.job.on_collapse
        self._write_error: OSError | None = None
        self._rows_ahead = config.rules.groups_per_step
        self._progress, self._announced = 0, -1
        self._news: deque[News] = deque(maxlen=1000)  # a slow terminal must not slow the run
        self._room: defaultdict[int, Signal] = defaultdict(Signal)  # for each generator that asks for leases
        self._writing = asyncio.Lock()
        self._collapse: Collapsed | None = None  # one that ends this attempt
        self._began: float | None = None
        self._closed = self._flushed = self._stopping = False

    async def run(self) -> None:
        """Waits for lines to log, until the run is over."""
        scheduler, health = self._scheduler, self._scheduler.health
        self._detector = await asyncio.to_thread(restore_detector, self._folder)
        self._act_on(self._detector.current_alarm())
        freeze_gc()
        self._began = time.monotonic() - self._elapsed
        self._wake()
        while scheduler.has_lines or self._failure or not self._over:
            await self._changed.until(
                lambda: scheduler.has_lines or health.warnings or self._failure or self._over
            )
            if failure := self._failure:
                raise failure
            await self._write()
        if scheduler.stopped_early:
            await asyncio.to_thread(self._folder.stop_early, scheduler.stopped_early)

    async def close(self) -> None:
        if self._open:  # before that, the logs have not been cut back to the checkpoint
            self._scheduler.stop()
        self._closed = True
        try:
            await self._write()
        finally:
            self._flushed = True
            self._changed.fire()

    async def lease(self, generator: int) -> Grant:
        """Waits until a lease can be granted, on the version that the generator last announced."""
        return await self._room[generator].until(partial(self._grant, generator))

    async def join(self, generator: int) -> None:
        self._scheduler.join(generator)
        self._wake([generator])

    async def pins(self, after: int) -> EvalPins:
        """Waits for pins that are newer than the serial `after`."""
        await self._changed.until(lambda: self._scheduler.evaluator.pins.serial > after)
        return self._scheduler.evaluator.pins

    async def standings(self, after: int) -> Standings:
        """Waits until a version newer than `after` has been ranked, or the run is over."""
        ranking = self._scheduler.evaluator.ranking
        await self._changed.until(lambda: ranking.latest > after or self._over)
        standings = ranking.standings(is_final=self._over)
        await self._write()  # so that best/ never has a score that the log lacks
        return standings

    async def rows_wanted(self, source: str) -> int:
        """Waits until an iterator's rows run low, and says how many there should be."""
        rows, drawn = self._scheduler.row_sampler.rows, self._scheduler.row_sampler.drawn
        await self._changed.until(lambda: len(rows[source]) <= drawn[source] + self._rows_ahead // 2)
        return drawn[source] + self._rows_ahead

    async def rows_added(self, source: str, ended: bool) -> None:
        if ended:
            self._scheduler.row_sampler.growing.discard(source)
        self._wake()

    async def retire(self, generator: int) -> None:
        self._scheduler.retire(generator)
        self._room.pop(generator, None)
        self._wake()

    async def expect_no_generator(self) -> None:
        self._scheduler.expect_no_generator()
        self._wake()

    async def reissue_all_but(self, leases: list[int]) -> None:
        kept = set(leases)
        self._scheduler.reissue(lambda leased: leased.lease.id not in kept)
        self._wake()

    async def announce(self, generator: int, version: int, paused: float) -> None:
        if version > self._announced:  # or engines that join and are lost in turn would hide a stall
            self._progress, self._announced = self._progress + 1, version
        self._scheduler.announce(generator, version, paused, self._now)
        self._wake([generator])

    async def put(self, results: list[GroupResult]) -> None:
        if self._sampling:
            self._progress += 1
            room = {each for result in results for each in self._scheduler.receive(result, self._now)}
            if self._scheduler.health.stuck or self._scheduler.trained:  # no step will show these groups
                self._act_on(self._detector.add_untrained(self._scheduler.take_flat_batches()))
            self._wake(room)

    async def next_batch(self) -> Batch | Literal["trained", "stopped"]:
        def attempt() -> Batch | Literal["trained", "stopped"] | None:
            if self._stopping:
                return "stopped"
            if self._failure:
                return None
            return "trained" if self._scheduler.trained else self._scheduler.release(self._now)

        found = await self._changed.until(lambda: attempt() if self._open else None)
        self._wake()
        return found

    async def end_step(self, metrics: dict[str, Any], is_fp32: bool = False) -> EvalPins:
        if not self._open:
            raise PeerLost("the buffer has closed")
        self._progress += 1
        self._act_on(self._detector.add(self._scheduler.end_step(metrics, self._now, is_fp32)))
        if self._scheduler.trained and (warning := self._detector.warning_at_end(self._folder.checkpoints)):
            self._scheduler.health.warnings.append(warning)
        self._wake()
        return self._scheduler.evaluator.pins

    async def save(self) -> tuple[bytes, dict[str, int]]:
        """Returns the scheduler's state and the sizes of the logs, taken at the same moment."""
        async with self._writing:
            if not self._open:
                raise PeerLost("the buffer has closed")
            saved = self._scheduler.save(self._now)
            await self._write_locked()
            return await asyncio.to_thread(lambda: (saved.encode(), self._folder.mark()))

    async def healthy_version(self, at_end: bool = False) -> int:
        return self._detector.healthy_version_at_end if at_end else self._detector.healthy_version

    async def exported(self, version: int, path: str) -> None:
        await self._write()  # so that the step's metrics come first
        self._news.append(("exports", {"version": version, "path": path}))
        self._changed.fire()

    async def why_failed(self) -> str | None:
        """Returns why a run that has ended has not done what was asked. Its last save may be the cause."""
        scheduler = self._scheduler
        return scheduler.curriculum.failure or (scheduler.failures.at_end() if scheduler.done else None)

    async def request_stop(self) -> None:
        """Releases no more batches, so that the learner saves and ends.

        Later results are ignored: the same signal may have ended the processes that score them.
        """
        self._stopping = True
        self._changed.fire()

    async def progress_count(self) -> int:
        """For the watchdog: it rises with each result, step and weight update."""
        return self._progress

    async def depths(self) -> Depths:
        return self._scheduler.depths()

    def describe(self) -> str:
        return self._scheduler.describe()

    async def news(self) -> list[News]:
        """Waits for lines to show. Returns none only when there will be no more."""
        await self._changed.until(lambda: bool(self._news) or self._flushed)
        news = list(self._news)
        self._news.clear()
        return news

    @property
    def _over(self) -> bool:
        return self._scheduler.done or self._stopping

    @property
    def _open(self) -> bool:
        return self._began is not None and not self._closed

    @property
    def _sampling(self) -> bool:
        return self._open and not self._stopping and not self._failure

    @property
    def _failure(self) -> RunError | None:
        stuck = self._scheduler.health.stuck
        return self._collapse or (RunError(stuck) if stuck else None)

    @property
    def _now(self) -> float:
        return round(time.monotonic() - (self._began or 0), 4)

    def _grant(self, generator: int) -> Grant | None:
        if not self._sampling:
            return None
        grant = self._scheduler.grant(generator, self._now)
        if self._scheduler.curriculum.name:  # it may have failed, or skipped all the rows that there were
            self._changed.fire()
        return grant

    def _wake(self, generators: Iterable[int] | None = None) -> None:
        """Has these generators, or all, try again for a lease. Always waking all would be quadratic."""
        self._changed.fire()
        for generator in self._room if generators is None else generators:
            if signal := self._room.get(generator):
                signal.fire()

    def _act_on(self, collapse: Collapsed | None) -> None:
        if collapse and self._on_collapse == "warn":
            warning = collapse.explain(self._folder.checkpoints, ROLLBACK_ADVICE)
            self._scheduler.health.warnings.append(warning)
        elif collapse:
            self._collapse = collapse

    async def _write(self) -> None:
        async with self._writing:
            await self._write_locked()

    async def _write_locked(self) -> None:
        scheduler = self._scheduler
        if scheduler.waits_for_log or (scheduler.curriculum.name and scheduler.trained):
            self._wake()  # for more rows; or for the last evaluation, which skipped rows may have made due
        lines, scheduler.lines = scheduler.lines, []
        transcripts, scheduler.transcripts.lines = scheduler.transcripts.lines, []
        thumbnails, scheduler.transcripts.thumbnails = scheduler.transcripts.thumbnails, {}
        await self._append(lines, transcripts, thumbnails)
        self._news.extend(("warning", text) for text in scheduler.health.warnings)
        self._news.extend(line for line in lines if line[0] != "groups")
        trained = {line["step"]: line for name, line in lines if name == "groups" and line["step"]}
        for group in trained.values():
            sample = sample_line(group, scheduler.row_sampler.rows[group["source"]][group["row"]])
            if sample["trajectories"]:
                self._news.append(("samples", sample))
        scheduler.health.warnings.clear()
        self._changed.fire()

    async def _append(
        self,
        lines: list[tuple[Log, dict[str, Any]]],
        transcripts: list[Transcript],
        thumbnails: dict[str, bytes],
    ) -> None:
        if self._write_error:  # lines are missing, so nothing may follow them, nor any checkpoint
            raise self._write_error
        try:
            if transcripts:  # first: a resume keeps an evaluation once it has its line
                await asyncio.to_thread(self._folder.transcripts.append, transcripts, thumbnails)
            for log in ("groups", "evals", "metrics"):  # a step's line comes after its groups
                if some := [line for name, line in lines if name == log]:
                    await asyncio.to_thread(self._folder.append, log, some)
        except OSError as error:
            self._write_error = error
            raise
