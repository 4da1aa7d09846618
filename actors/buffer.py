"""The buffer: it owns the ledger and the run's logs. It accepts every result, and so never holds one up."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, get_args

from msgspec import structs

from asyncrl.actors.base import Actor, EdgeType, Node, PeerLost, Port, freeze_gc
from asyncrl.data import Source
from asyncrl.errors import RunError, require, require_choice, require_count
from asyncrl.scheduling.evaluation import EvalPins, Evaluation
from asyncrl.scheduling.ledger import OnStale
from asyncrl.scheduling.scheduler import Scheduler, SchedulerConfig
from asyncrl.scheduling.state import SchedulerState, sample_line
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.run_folder import Log, RunFolder
from asyncrl.types import Sampling
from asyncrl.utils.queues import Depths, Signal
from asyncrl.wire import Batch, Grant, GroupResult

News = tuple[str, Any]  # a line of the "metrics" or the "evals", a step's "samples", or a "warning"


class Buffer(Node, frozen=True, eq=False):
    """Leases `rows` out, and releases their groups in batches within the staleness bound.

    `rows` is a list of dicts, an iterator of them, a Source, or a list of Sources to mix.
    """

    takes: ClassVar[EdgeType] = "groups"
    gives: ClassVar[EdgeType] = "batches"

    rows: Any
    groups_per_step: int = 64
    group_size: int = 8
    sampling: Sampling = Sampling()
    max_staleness: int = 4
    on_stale: OnStale = "wait"
    run_ahead: int | None = None
    retries: int = 2
    patience: int | None = None
    evaluations: Sequence[Evaluation] = ()
    shuffle: bool = True
    filter_flat: bool = False
    max_error_rate: float = 0.5
    max_prompt_tokens: int | None = None
    on_too_long: Literal["skip", "error"] = "skip"

    def __post_init__(self) -> None:
        rows = [self.rows] if isinstance(self.rows, Source) else self.rows
        mixed = isinstance(rows, list | tuple) and rows and all(isinstance(each, Source) for each in rows)
        structs.force_setattr(self, "rows", tuple(rows) if mixed else (Source(rows),))
        require_count(1, max_prompt_tokens=self.max_prompt_tokens)
        require_choice(("skip", "error"), on_too_long=self.on_too_long)
        require(
            0 <= self.max_error_rate <= 1, f"max_error_rate must be from 0 to 1, not {self.max_error_rate}"
        )
        require_count(
            1, groups_per_step=self.groups_per_step, group_size=self.group_size, patience=self.patience
        )
        require_count(0, max_staleness=self.max_staleness, run_ahead=self.run_ahead, retries=self.retries)
        require_choice(get_args(OnStale), on_stale=self.on_stale)
        require((self.run_ahead or 0) <= self.max_staleness, "run_ahead cannot be more than max_staleness")
        require(self.sampling.temperature > 0, "temperature 0 cannot train: a group's samples would be equal")
        require(
            self.sampling.top_p == 1 and self.sampling.top_k is None,
            "top_p and top_k are for evaluation only: in training they would bias every importance ratio",
        )
        names = [each.name for each in self.sources] + [each.name for each in self.evaluations]
        require(
            len(set(names)) == len(names), f"sources and evaluations need names of their own, not {names}"
        )

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(self.rows)

    @property
    def leases(self) -> Port:
        return Port(self, "leases", inward=False)


class BufferActor(Actor):
    def __init__(self, config: SchedulerConfig, folder: RunFolder, checkpoint: Checkpoint | None) -> None:
        saved = SchedulerState.decode(checkpoint.scheduler_state.read_bytes()) if checkpoint else None
        evaluated = folder.evaluated(checkpoint.version) if checkpoint else []
        # Counting leases from the time keeps their ids apart from those of every earlier attempt.
        last_id = max(saved.groups, default=0) if saved else 0
        self._scheduler = Scheduler(
            config, saved, evaluated, first_id=max(time.time_ns() // 1000, last_id + 1)
        )
        self._elapsed = saved.elapsed if saved else 0.0
        self._folder = folder
        self._rows_ahead = config.rules.groups_per_step
        self._moves = 0
        self._changed = Signal()
        self._news: deque[News] = deque(maxlen=1000)  # a slow terminal must not slow the run
        self._writing = asyncio.Lock()
        self._began: float | None = None
        self._closed = self._flushed = self._stopping = False

    async def run(self) -> None:
        """Waits for something to write down, until the run is over."""
        scheduler, health = self._scheduler, self._scheduler.health
        freeze_gc()
        self._began = time.monotonic() - self._elapsed
        self._changed.fire()
        while scheduler.lines or health.stuck or not self._over:
            await self._changed.until(
                lambda: bool(scheduler.lines or health.warnings or health.stuck or self._over)
            )
            if stuck := health.stuck:
                raise RunError(stuck)
            await self._write()

    async def close(self) -> None:
        self._closed = True
        if self._began is not None:  # or else the logs have not been cut back yet
            self._scheduler.stop()
        try:
            await self._write()
        finally:
            self._flushed = True
            self._changed.fire()

    async def lease(self, generator: int) -> Grant:
        """Granted at the moment it is possible, on the version that the generator last announced."""
        return await self._changed.until(
            lambda: self._scheduler.grant(generator, self._now) if self._open else None
        )

    async def join(self, generator: int) -> None:
        self._scheduler.join(generator)
        self._changed.fire()

    async def pins(self, after: int) -> EvalPins:
        """Waits for pins that are newer than the serial `after`."""
        await self._changed.until(lambda: self._scheduler.evaluator.pins.serial > after)
        return self._scheduler.evaluator.pins

    async def rows_wanted(self, source: str) -> int:
        """Waits until an iterator's rows run low, and says how many there should be."""
        row_sampler = self._scheduler.row_sampler
        await self._changed.until(
            lambda: len(row_sampler.rows[source]) <= row_sampler.drawn[source] + self._rows_ahead // 2
        )
        return row_sampler.drawn[source] + self._rows_ahead

    async def rows_added(self, source: str, ended: bool) -> None:
        if ended:
            self._scheduler.row_sampler.growing.discard(source)
        self._changed.fire()

    async def retire(self, generator: int) -> None:
        self._scheduler.retire(generator)
        self._changed.fire()

    async def reissue_all_but(self, leases: list[int]) -> None:
        kept = set(leases)
        self._scheduler.reissue(lambda leased: leased.lease.id not in kept)
        self._changed.fire()

    async def announce(self, generator: int, version: int, paused: float) -> None:
        self._moves += 1
        self._scheduler.announce(generator, version, paused, self._now)
        self._changed.fire()

    async def put(self, results: list[GroupResult]) -> None:
        if self._open:
            self._moves += 1
            for result in results:
                self._scheduler.receive(result, self._now)
            self._changed.fire()

    async def next_batch(self) -> Batch | Literal["trained", "stopped"]:
        def attempt() -> Batch | Literal["trained", "stopped"] | None:
            if self._stopping:
                return "stopped"
            return "trained" if self._scheduler.trained else self._scheduler.release(self._now)

        found = await self._changed.until(lambda: attempt() if self._open else None)
        self._changed.fire()
        return found

    async def end_step(self, metrics: dict[str, Any]) -> EvalPins:
        if not self._open:
            raise PeerLost("the buffer has closed")
        self._moves += 1
        self._scheduler.end_step(metrics, self._now)
        self._changed.fire()
        return self._scheduler.evaluator.pins

    async def save(self) -> tuple[bytes, dict[str, int]]:
        """The desk, and the sizes of the logs, at one and the same moment."""
        async with self._writing:
            if not self._open:
                raise PeerLost("the buffer has closed")
            saved = self._scheduler.save(self._now)
            await self._write_out()
            return await asyncio.to_thread(lambda: (saved.encode(), self._folder.mark()))

    async def request_stop(self) -> None:
        """Release no more batches, so that the learner saves and ends."""
        self._stopping = True
        self._changed.fire()

    async def moves(self) -> int:
        return self._moves

    async def depths(self) -> Depths:
        return self._scheduler.depths()

    def describe(self) -> str:
        return self._scheduler.describe()

    async def news(self) -> list[News]:
        """Empty only when there will be no more."""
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
    def _now(self) -> float:
        return round(time.monotonic() - (self._began or 0), 4)

    async def _write(self) -> None:
        async with self._writing:
            await self._write_out()

    async def _write_out(self) -> None:
        scheduler = self._scheduler
        lines, scheduler.lines = scheduler.lines, []
        for log in ("groups", "evals", "metrics"):  # a step's line comes after its groups
            await self._append(log, [line for name, line in lines if name == log])
        self._news.extend(("warning", text) for text in scheduler.health.warnings)
        self._news.extend(line for line in lines if line[0] != "groups")
        trained = {line["step"]: line for name, line in lines if name == "groups" and line["step"]}
        for group in trained.values():
            sample = sample_line(group, scheduler.row_sampler.rows[group["source"]][group["row"]])
            if sample["trajectories"]:
                self._news.append(("samples", sample))
        scheduler.health.warnings.clear()
        self._changed.fire()

    async def _append(self, log: Log, lines: list[dict[str, Any]]) -> None:
        if lines:
            await asyncio.to_thread(self._folder.append, log, lines)
