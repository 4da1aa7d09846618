"""The buffer's decisions: who gets which lease, what a result means, and what is logged.

Like the ledger, the scheduler has no I/O. Callers pass the current time, so tests need no clock.
"""

import copy
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from asyncrl.config.buffer import Buffer
from asyncrl.config.job import Job
from asyncrl.scheduling.curriculum import Curriculum
from asyncrl.scheduling.evaluation import EvalRun, Evaluator, missed
from asyncrl.scheduling.generator_tracker import GeneratorTracker
from asyncrl.scheduling.group_log import GroupLog
from asyncrl.scheduling.health import Health, SourceFailures
from asyncrl.scheduling.ledger import Ledger, Rules, Settled
from asyncrl.scheduling.metrics import Counts, StepMetrics, StepTimes, by_source
from asyncrl.scheduling.ranking import Ranking
from asyncrl.scheduling.row_sampler import RowSampler, SourceRows, count_rows
from asyncrl.scheduling.state import LeaseState, SavedGroup, SchedulerState
from asyncrl.scheduling.transcripts import TranscriptSampler
from asyncrl.scheduling.verdicts import FLAT, judge, usable_of
from asyncrl.storage.run_folder import Log
from asyncrl.types import Lease
from asyncrl.utils.queues import Depths
from asyncrl.utils.seeds import derive_seed
from asyncrl.wire import Batch, Grant, GroupResult, TrajectorySummary

MAX_LINES = 50_000  # of skipped rows, at which leasing waits for the caller to take them


class SchedulerConfig(Struct, frozen=True, kw_only=True):
    """The user's settings, and what the driver has resolved."""

    spec: Buffer  # its rows are in `sources`
    job: Job
    sources: Sequence[SourceRows]
    rules: Rules
    left_out: dict[str, frozenset[int]]
    rewards_needed: int  # valid ones, for a group to train
    is_supervised: bool = False

    @property
    def max_open(self) -> int:
        return self.rules.groups_per_step * (1 + self.rules.run_ahead)


class Scheduler:
    """Log lines collect in `lines` and `transcripts.lines`, from which the caller takes them."""

    def __init__(
        self,
        config: SchedulerConfig,
        saved: SchedulerState | None = None,
        evaluated: Sequence[tuple[str, int]] = (),
        first_id: int = 0,
        ranking: Ranking | None = None,
    ) -> None:
        """`evaluated` has the name and version of each evaluation that is in the log."""
        self.lines: list[tuple[Log, dict[str, Any]]] = []
        spec, job = config.spec, config.job
        patience = spec.patience or max(100, 10 * spec.groups_per_step)
        window = max(32, 2 * config.max_open)
        self.health = Health(patience, spec.max_error_rate, window, is_supervised=config.is_supervised)
        self.row_sampler = RowSampler(config.sources, job.epochs, job.seed if spec.shuffle else None)
        self.evaluator = Evaluator(spec.evaluations, spec.retries, config.left_out, evaluated, ranking)
        self.stopped_early: str | None = None  # why
        self.transcripts = TranscriptSampler(spec)
        self._config = config
        place = (saved.curriculum, saved.ledger.rows_leased, saved.ledger.version) if saved else (None, 0, 0)
        self.curriculum = Curriculum(spec.curriculum, self.row_sampler, self.health, *place)
        self._ledger = Ledger(self.curriculum.rows, config.rules, saved.ledger if saved else None, first_id)
        self._generators = GeneratorTracker(self.evaluator)
        groups = saved.groups if saved else {}
        rows = self.row_sampler.rows
        self._leased = {t.id: groups[t.id].restore(rows, t.deadline) for t in self._ledger.finished}
        counts = saved.counts if saved else Counts(unproven_sources=dict.fromkeys(rows, (0, "")))
        self._metrics = StepMetrics(counts, saved.elapsed if saved else 0)
        self.failures = SourceFailures(self.row_sampler.sizes, patience, counts.unproven_sources)
        self._rows = count_rows(config.sources, job.epochs)
        self._times = StepTimes()
        self._evaluation_ids = itertools.count(-1, -1)  # negative, since the ledger's ids count up
        self._dropped: set[int] = set()  # cancelled as stale, and have not yet reported their tokens
        self._step_started: float | None = None
        self._log = GroupLog(self._add_group, self._ledger, self._metrics, self.transcripts, self.curriculum)

        for name, version in saved.evaluating if saved else ():
            if version < self._ledger.version and (name, version) not in evaluated:
                self.lines.append(("evals", missed(name, version)))  # its weights were not saved
        self._evaluate(first=True)

    @property
    def trained(self) -> bool:
        """Whether the last step has ended."""
        return self._ledger.done and self._ledger.version > 0

    @property
    def done(self) -> bool:
        return self._ledger.done and not self.evaluator.runs

    @property
    def has_lines(self) -> bool:
        return bool(self.lines or self.transcripts.lines)

    @property
    def waits_for_log(self) -> bool:
        return bool(self.curriculum.name) and len(self.lines) >= MAX_LINES

    def join(self, generator: int) -> None:
        self._generators.join(generator, self._ledger.version)
        self.evaluator.join(generator)

    def retire(self, generator: int) -> None:
        """The generator has died. Its share goes to the others, and its rows are leased again."""
        self.reissue(lambda leased: leased.generator == generator)
        self._generators.retire(generator)
        self.evaluator.retire(generator, self._generators, self._ledger.version)

    def expect_no_generator(self) -> None:
        """No engine is on its way, until the next one joins or retires."""
        self.evaluator.expects_generator = False
        self._evaluate()

    def reissue(self, is_lost: Callable[[LeaseState], bool]) -> None:
        for leased in [each for each in self._leased.values() if each.result is None and is_lost(each)]:
            del self._leased[leased.lease.id]
            self._generators.end_lease(leased.generator, leased.lease, cancel=True)
            if leased.eval_run:
                leased.eval_run.put_back(leased.lease.index)
            else:
                self._ledger.revoke(leased.lease.id)

    def announce(self, generator: int, version: int, paused: float, now: float) -> None:
        if generator not in self._generators:
            return
        if version:
            self._metrics.loaded(generator, version, paused, now)
        if (behind := self._generators.announce(generator, version, self._ledger.version, now)) is not None:
            self._times.worked({"weights": behind}, len(self._generators))

    def grant(self, generator: int, now: float) -> Grant | None:
        """Returns the leases to start and to cancel. A generator gets at most an equal share of them."""
        if generator not in self._generators:
            return None
        leases, transcribe = [], {}
        evaluating = generator in self.evaluator.pins.generators
        lease = self._lease_evaluation if evaluating else self._lease_training
        while leased := lease(generator, now):
            self._leased[leased.lease.id] = leased
            self._generators.lease(generator, leased.lease)
            leases.append(leased.lease)
            transcribe[leased.lease.id] = self.transcripts.wanted(leased)
        cancelled = self._generators.take_cancelled(generator)
        return Grant(leases, cancelled, transcribe) if leases or cancelled else None

    def receive(self, result: GroupResult, now: float) -> Collection[int]:
        """Accepts any result, and returns the generators for which it may have made room.

        The result of a closed lease changes only the metrics.
        """
        leased = self._leased.get(result.lease.id)
        self._times.worked(result.busy, len(self._generators))
        if result.lease.evaluation is None:
            self._metrics.sampled(result)
        for warning in sorted(result.warnings):
            self.health.warn(warning, warning)
        if result.lease.id in self._dropped:
            self._dropped.remove(result.lease.id)
            self._metrics.dropped(result)
        if leased is None or leased.result is not None:
            return ()
        self._generators.end_lease(leased.generator, leased.lease)
        try:
            leased.trajectories = result.summaries()
        except msgspec.DecodeError as error:
            reason = f"a stage returned a malformed trajectory: {error}"
            result = GroupResult(result.lease, "failed", reason=reason, episodes=result.episodes)
        leased.result, leased.finished_at = result, now
        if leased.eval_run:
            self._receive_evaluation(leased, result, leased.eval_run)
        else:
            self._times.group_returned(result.spent, now - leased.leased_at)
            self._receive_training(leased, result)
        # A finished group keeps its place in the ledger. Any other frees it, or may end an evaluation.
        keeps_place = not leased.eval_run and leased.result.verdict == "finished"
        return [leased.generator] if keeps_place and not self._ledger.skipping else list(self._generators)

    def release(self, now: float) -> Batch | None:
        """Returns the next batch, if any. It waits for an evaluation that has every generator, or that would
        overlap with the next evaluation."""
        if self.evaluator.runs and (
            not self._generators.not_evaluating or self.evaluator.is_due(self._ledger.version + 1)
        ):
            self._times.wait("evaluation", now)
            return None
        tickets, stale = self._ledger.release()
        self._times.wait(None if tickets else self._shortage(), now)
        if not tickets:
            return None
        self._step_started = now
        for ticket, _ in stale:
            leased = self._leased[ticket.id]
            if leased.result is None:
                self._generators.end_lease(leased.generator, leased.lease, cancel=True)
                self._dropped.add(ticket.id)
            else:
                self._metrics.dropped(leased.result)
        self._write(stale)
        results = [result.for_learner() for ticket in tickets if (result := self._leased[ticket.id].result)]
        rules = self._config.rules
        length = self._metrics.counts.length_by_data(self._ledger.version, self._rows, rules.groups_per_step)
        return Batch(self._ledger.released, rules.max_staleness, results, length)

    def end_step(self, learner_metrics: dict[str, Any], now: float, is_fp32: bool = False) -> dict[str, Any]:
        """Returns the step's metrics."""
        assert self._step_started is not None
        settled = self._ledger.end_step()
        groups = [self._usable(self._leased[ticket.id]) for ticket, _ in settled]
        self._write(settled)
        if self._ledger.done:
            self._log.write_failing()
        line = self._metrics.step(self._ledger.version, groups, self._step_started, now)
        if self._config.spec.filter_flat and line["reward_mean"] is not None:
            line["reward_mean_unfiltered"] = self._metrics.with_flat(line["reward_mean"], len(groups))
        if len(self._config.sources) > 1:
            line |= by_source([ticket.row.source for ticket, _ in settled], groups)
            line |= {f"source/{name}/rows_skipped": n for name, n in self._metrics.counts.skipped.items()}
        line |= self.curriculum.metrics()
        leased = self._ledger.rows_leased - line["rows_skipped"]
        line |= {"rows_leased": leased, "max_staleness": self._config.rules.max_staleness}
        line |= {"run_ahead": self._config.rules.run_ahead, **self._times.step()}
        line["generators"] = len(self._generators)
        self._times.wait("saving", now)  # until the learner asks for a batch
        self.lines.append(("metrics", line := line | learner_metrics))
        self._step_started = None
        self.health.check_gap(line, is_fp32=is_fp32)
        self.health.stepped(line, groups[0][0], compares_rewards=self._config.rewards_needed > 1)
        self._evaluate()
        self._generators.end_step(self._ledger.version, now)
        return line

    def stop(self) -> None:
        self._log.write_failing()
        self._write(self._ledger.stop())

    def take_flat_batches(self) -> list[float]:
        """The mean reward of the groups filtered as flat since the last step, once for each batch of them."""
        count, total = self._metrics.take_flat()
        return [total / max(count, 1)] * (count // self._config.rules.groups_per_step)

    def save(self, now: float) -> SchedulerState:
        if not self.health.stuck:
            self._log.write_failing()
        saved = self._ledger.save(self._log.failing)
        groups = {ticket.id: SavedGroup.of(self._leased[ticket.id]) for ticket in saved.finished}
        evaluating = [(eval_run.evaluation.name, eval_run.version) for eval_run in self.evaluator.runs]
        counts, drawn = copy.deepcopy(self._metrics.counts), dict(self.row_sampler.drawn)
        checksums, curriculum = dict(self.row_sampler.checksums), self.curriculum.save()
        return SchedulerState(saved, groups, counts, now, drawn, evaluating, checksums, curriculum)

    def describe(self) -> str:
        running = [leased for leased in self._leased.values() if leased.result is None]
        oldest = ", ".join(f"{each.lease.source} row {each.lease.index}" for each in running[:5])
        versions = {number: self._generators.version(number) for number in self._generators}
        iterators = (f"; it waits for a row from the iterator of {n}" for n in self.row_sampler.waits_for)
        return (
            f"is at version {self._ledger.version}, with {len(self._ledger.finished)} finished groups for a "
            f"batch of {self._config.rules.groups_per_step}, and waits for {len(running)} more ({oldest}); "
            f"the generators hold the versions {versions}{''.join(iterators)}"
        )

    def depths(self) -> Depths:
        running, finished = self._ledger.open_counts
        return {
            "leased": (running, self._config.max_open),
            "finished": (finished, self._config.max_open),
            "behind": (self._generators.count_behind(self._ledger.version), len(self._generators)),
            "evaluating": (len(self.evaluator.pins.generators), len(self._generators)),
        }

    def _shortage(self) -> str:
        """Why there is no batch."""
        running, finished = self._ledger.open_counts
        if finished >= self._config.rules.groups_per_step:
            return "straggler"
        if self.row_sampler.waits_for:
            return "data"
        return "weights" if not running and self._generators.count_behind(self._ledger.version) else "groups"

    def _lease_training(self, generator: int, now: float) -> LeaseState | None:
        config, version = self._config, self._generators.version(generator)
        capacity = self._ledger.capacity(version)
        room = self._generators.has_room_to_train(generator, capacity, config.spec.group_size)
        if not room or self.waits_for_log:
            return None
        ticket, skipped = self.curriculum.grant(self._ledger, version)
        if skipped:
            self._write_skipped(skipped)
        if not ticket:
            return None
        lease = Lease(
            id=ticket.id,
            source=ticket.row.source,
            epoch=ticket.row.epoch,
            index=ticket.row.number,
            row=self.row_sampler.rows[ticket.row.source][ticket.row.number],
            group_size=config.spec.group_size,
            sampling=config.spec.sampling,
            seed=derive_seed(config.job.seed, *ticket.row, ticket.attempt),
            deadline=ticket.deadline,
        )
        return LeaseState(lease, generator, now, attempt=ticket.attempt + 1)

    def _lease_evaluation(self, generator: int, now: float) -> LeaseState | None:
        config, version = self._config, self._generators.version(generator)
        if not self._generators.has_room_to_evaluate(generator, config.max_open, config.spec.group_size):
            return None
        for eval_run in self.evaluator.runs:
            if eval_run.version == version and (number := eval_run.next_row()) is not None:
                lease_id = next(self._evaluation_ids)
                lease = eval_run.lease(lease_id, number, config.job.seed, config.spec.sampling)
                return LeaseState(lease, generator, now, eval_run)
        return None

    def _receive_training(self, leased: LeaseState, result: GroupResult) -> None:
        lease, usable = leased.lease, self._usable(leased)
        self._metrics.arrived(result, usable, training=self._step_started is not None)
        result = judge(result, usable, self._config.rewards_needed, filter_flat=self._config.spec.filter_flat)
        if result.reason == FLAT:
            self._metrics.filtered_as_flat(usable[0].reward or 0)
        leased.result = result

        settled: list[Settled] = []
        if result.verdict in ("finished", "filtered"):
            self._log.write_failing(lease.source)
        if result.verdict == "finished":
            self._ledger.finish(lease.id)
        elif result.verdict == "filtered":
            self._write(settled := self._ledger.filter(lease.id))
        else:
            settled = self._ledger.fail(lease.id)
            self._log.hold_failing(settled, leased)
            if not settled:
                self.transcripts.add(leased, "retried", self._ledger.version + 1, leased.attempt)
        if result.verdict != "finished":
            # A row that waits for a retry keeps no record here; its ticket is enough to settle it.
            self._leased.pop(lease.id, None)
            if self._ledger.done:
                self._log.write_failing()
            self._evaluate()
        hopeless = self._ledger.done and not self._ledger.version
        self.health.arrived(result, usable=len(usable), retried=leased.attempt > 1, hopeless=hopeless)
        if len(self._config.sources) > 1:
            self.health.stuck = self.health.stuck or self.failures.arrived(result, settled=bool(settled))

    def _receive_evaluation(self, leased: LeaseState, result: GroupResult, eval_run: EvalRun) -> None:
        del self._leased[leased.lease.id]
        row = leased.lease.index
        if result.reason:
            self.health.warn("evaluation", f"evaluation row {row} met an error: {result.reason}")
        outcome = eval_run.add(row, leased.trajectories if result.verdict == "finished" else ())
        self.transcripts.add(leased, outcome, eval_run.version, eval_run.attempts(row))
        if eval_run.done:
            self.lines.append(("evals", eval_run.result()))
            self.evaluator.end(eval_run)
            self._evaluate()

    def _evaluate(self, *, first: bool = False) -> None:
        if fault := self.evaluator.ranking.fault:
            self.health.warn("ranking", fault)
        if not (self.stopped_early or self._ledger.done) and (why := self.evaluator.ranking.reason_to_stop):
            self.stopped_early = why  # a step that has begun is the last
            self._ledger.rules = self._ledger.rules._replace(steps=self._ledger.released)
            self.reissue(lambda leased: not leased.eval_run)
        # An evaluation that has lost its generator waits for a new one, but the run does not wait with it.
        if self._generators and (self._ledger.done or self.evaluator.is_due(self._ledger.version + 1)):
            for each in self.evaluator.abandon():
                line = missed(each.evaluation.name, each.version) | {"reason": "its engine was lost"}
                self.lines.append(("evals", line))
        self.evaluator.begin(self._ledger.version, self._generators, first=first, last=self._ledger.done)

    def _usable(self, leased: LeaseState) -> list[TrajectorySummary]:
        return usable_of(leased.trajectories, self._config.rewards_needed)

    def _write(self, settled: list[Settled]) -> None:
        self._log.write([(each, self._leased.pop(each.ticket.id, None)) for each in settled])

    def _write_skipped(self, skipped: list[Settled]) -> None:
        self._write(skipped)
        if self._ledger.done:  # they were the last rows
            self._log.write_failing()
            if not self._ledger.version:
                self.health.skipped_all(self.curriculum.name, len(skipped))
            self._evaluate()

    def _add_group(self, line: dict[str, Any]) -> None:
        self.lines.append(("groups", line))
