"""The buffer's decisions: who gets which lease, what a result means, and what is written down.

Like the ledger that it keeps, the desk has no I/O. It is told the time.
"""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from asyncrl.scheduling.evaluation import Evaluation, Evaluator, Tally
from asyncrl.scheduling.health import Health
from asyncrl.scheduling.ledger import Ledger, Rules, Settled
from asyncrl.scheduling.metrics import Counts, Meter, Timesheet, by_source
from asyncrl.scheduling.row_sampler import Mix, Shelf
from asyncrl.scheduling.state import Leased, SavedDesk, SavedGroup, group_line
from asyncrl.storage.run_folder import Log
from asyncrl.types import Lease, Sampling, is_valid
from asyncrl.utils.queues import Depths
from asyncrl.utils.seeds import derive_seed
from asyncrl.wire import Batch, Grant, Parcel, Summary


class Work(Struct, frozen=True, kw_only=True):
    """What a run is to do."""

    shelves: Sequence[Shelf]
    shuffle: bool
    epochs: int | None
    seed: int
    rules: Rules
    group_size: int
    sampling: Sampling
    evaluations: Sequence[Evaluation]
    left_out: dict[str, frozenset[int]]
    rewards_needed: int  # valid ones, for a group to train
    needs_variance: bool
    patience: int
    max_error_rate: float
    generators: int

    @property
    def most_open(self) -> int:
        return self.rules.groups_per_step * (1 + self.rules.run_ahead)


class _Generator(Struct):
    joined_at: int  # the version that it must hold before it is given anything
    version: int = -1  # until it says
    episodes: int = 0  # leased to it, and not yet back
    cancelled: list[int] = []
    behind_since: float | None = None  # when there came a version for it to load


class Desk:
    """Lines for the logs gather in `lines` until they are taken."""

    def __init__(
        self,
        work: Work,
        saved: SavedDesk | None = None,
        evaluated: Sequence[tuple[str, int]] = (),
        first_id: int = 0,
    ) -> None:
        """`evaluated` has the name and version of each evaluation that is in the log."""
        self.lines: list[tuple[Log, dict[str, Any]]] = []
        self.health = Health(work.patience, work.max_error_rate, window=max(32, 2 * work.most_open))
        self.mix = Mix(work.shelves, work.epochs, work.seed if work.shuffle else None)
        self.evaluator = Evaluator(work.evaluations, work.rules.retries, work.left_out, evaluated)
        self._work = work
        self._ledger = Ledger(self.mix, work.rules, saved.ledger if saved else None, first_id)
        self._generators = {number: _Generator(self._ledger.version) for number in range(work.generators)}
        groups = saved.groups if saved else {}
        self._leased = {t.id: groups[t.id].restore(self.mix.rows, t.deadline) for t in self._ledger.finished}
        self._meter = Meter(saved.counts, saved.elapsed) if saved else Meter(Counts(), 0)
        self._times = Timesheet()
        self._evaluation_ids = itertools.count(-1, -1)  # the ledger's count up
        self._dropped: set[int] = set()  # cancelled as stale, and yet to say how far they got
        self._step_started: float | None = None

        for name, version in saved.evaluating if saved else ():
            if version < self._ledger.version and (name, version) not in evaluated:  # its weights are gone
                missed = {"name": name, "version": version, "rows": 0, "reward_mean": None, "missed": True}
                self.lines.append(("evals", missed))
        self._evaluate(first=True)

    @property
    def trained(self) -> bool:
        """Whether the last step has ended."""
        return self._ledger.done and self._ledger.version > 0

    @property
    def done(self) -> bool:
        return self._ledger.done and not self.evaluator.tallies

    def join(self, generator: int) -> None:
        self._generators[generator] = _Generator(self._ledger.version)
        self.evaluator.join(generator)

    def retire(self, generator: int) -> None:
        """It has died. Its share goes to the others, and its rows are leased again."""
        self.reissue(lambda leased: leased.generator == generator)
        self._generators.pop(generator, None)
        self.evaluator.retire(generator)

    def reissue(self, is_lost: Callable[[Leased], bool]) -> None:
        for leased in [each for each in self._leased.values() if each.parcel is None and is_lost(each)]:
            self._call_off(self._leased.pop(leased.lease.id))
            if leased.tally:
                leased.tally.put_back(leased.lease.index)
            else:
                self._ledger.revoke(leased.lease.id)

    def announce(self, generator: int, version: int, paused: float, now: float) -> None:
        if holder := self._generators.get(generator):
            holder.version = max(holder.version, version)
            if version:
                self._meter.loaded(generator, version, paused, now)
            if holder.behind_since is not None:
                self._times.worked({"weights": now - holder.behind_since}, len(self._generators))
                holder.behind_since = now if self._is_behind(generator) else None

    def grant(self, generator: int, now: float) -> Grant | None:
        """What this generator should start and give up. It gets at most an equal share of what may run."""
        holder = self._generators.get(generator)
        if holder is None:
            return None
        leases = []
        lease = (
            self._lease_evaluation if generator in self.evaluator.pins.generators else self._lease_training
        )
        while leased := lease(generator, now):
            self._leased[leased.lease.id] = leased
            holder.episodes += leased.lease.group_size
            leases.append(leased.lease)
        cancelled, holder.cancelled = holder.cancelled, []
        return Grant(leases, cancelled) if leases or cancelled else None

    def receive(self, parcel: Parcel, now: float) -> None:
        """Take any result. One for a lease that is closed changes nothing but the figures."""
        leased = self._leased.get(parcel.lease.id)
        self._times.worked(parcel.busy, len(self._generators))
        if parcel.lease.id in self._dropped:
            self._dropped.remove(parcel.lease.id)
            self._meter.dropped(parcel)
        if leased is None or leased.parcel is not None:
            return
        self._generators[leased.generator].episodes -= leased.lease.group_size
        try:
            leased.trajectories = parcel.summaries()
        except msgspec.DecodeError as error:
            parcel = Parcel(
                parcel.lease, "failed", reason=f"a stage returned a malformed trajectory: {error}"
            )
        leased.parcel, leased.finished_at = parcel, now
        if leased.tally:
            self._receive_evaluation(leased, parcel, leased.tally)
        else:
            self._times.travelled(parcel.spent, now - leased.leased_at)
            self._receive_training(leased, parcel)

    def release(self, now: float) -> Batch | None:
        """The next batch, if it can start. An evaluation holds it up if it has every generator, or would
        not be the only one."""
        if self.evaluator.tallies and (not self._free or self.evaluator.is_due(self._ledger.version + 1)):
            self._times.wait("evaluation", now)
            return None
        tickets, stale = self._ledger.release()
        self._times.wait(None if tickets else self._shortage(), now)
        if not tickets:
            return None
        self._step_started = now
        for ticket, _ in stale:
            leased = self._leased[ticket.id]
            if leased.parcel is None:
                self._call_off(leased)
                self._dropped.add(ticket.id)
            else:
                self._meter.dropped(leased.parcel)
        self._write(stale)
        parcels = [parcel for ticket in tickets if (parcel := self._leased[ticket.id].parcel)]
        return Batch(self._ledger.released, self._work.rules.max_staleness, parcels)

    def end_step(self, learner_metrics: dict[str, Any], now: float) -> None:
        assert self._step_started is not None
        settled = self._ledger.end_step()
        groups = [self._usable(self._leased[ticket.id].trajectories) for ticket, _ in settled]
        self._write(settled)
        line = self._meter.step(self._ledger.version, groups, self._step_started, now)
        if len(self._work.shelves) > 1:
            line |= by_source([ticket.row.source for ticket, _ in settled], groups)
        line |= {"rows_leased": self._ledger.rows_leased, "max_staleness": self._work.rules.max_staleness}
        line |= {"run_ahead": self._work.rules.run_ahead, **self._times.step()}
        self._times.wait("saving", now)  # until the learner asks for a batch
        self.lines.append(("metrics", line | learner_metrics))
        self._step_started = None
        self.health.stepped(
            line | learner_metrics, groups[0][0], compares_rewards=self._work.rewards_needed > 1
        )
        self._evaluate()
        for number, holder in self._generators.items():
            if holder.behind_since is None and self._is_behind(number):
                holder.behind_since = now

    def stop(self) -> None:
        self._write(self._ledger.stop())

    def save(self, now: float) -> SavedDesk:
        saved = self._ledger.save()
        groups = {ticket.id: SavedGroup.of(self._leased[ticket.id]) for ticket in saved.finished}
        evaluating = [(tally.evaluation.name, tally.version) for tally in self.evaluator.tallies]
        return SavedDesk(
            saved, groups, copy.deepcopy(self._meter.counts), now, dict(self.mix.drawn), evaluating
        )

    def describe(self) -> str:
        running = [leased for leased in self._leased.values() if leased.parcel is None]
        oldest = ", ".join(f"{each.lease.source} row {each.lease.index}" for each in running[:5])
        versions = {number: holder.version for number, holder in self._generators.items()}
        return (
            f"is at version {self._ledger.version}, with {len(self._ledger.finished)} finished groups for a "
            f"batch of {self._work.rules.groups_per_step}, and waits for {len(running)} more ({oldest}); "
            f"the generators hold the versions {versions}"
        ) + "".join(f"; it waits for a row from the iterator of {name}" for name in self.mix.waits_for)

    def depths(self) -> Depths:
        running, finished = self._ledger.open_counts
        return {
            "leased": (running, self._work.most_open),
            "finished": (finished, self._work.most_open),
            "behind": (sum(map(self._is_behind, self._generators)), len(self._generators)),
            "evaluating": (len(self.evaluator.pins.generators), len(self._generators)),
        }

    def _shortage(self) -> str:
        """Why there is no batch."""
        running, finished = self._ledger.open_counts
        if finished >= self._work.rules.groups_per_step:
            return "straggler"
        if self.mix.waits_for:
            return "data"
        return "weights" if not running and any(map(self._is_behind, self._generators)) else "groups"

    def _is_behind(self, generator: int) -> bool:
        pins = self.evaluator.pins
        due = pins.version if generator in pins.generators else self._ledger.version
        return self._generators[generator].version < (due or 0)

    @property
    def _free(self) -> int:
        """How many generators take leases for training."""
        return len(self._generators) - len(self.evaluator.pins.generators)

    def _call_off(self, leased: Leased) -> None:
        holder = self._generators[leased.generator]
        holder.episodes -= leased.lease.group_size
        holder.cancelled.append(leased.lease.id)

    def _has_room(self, holder: _Generator, groups: int, sharers: int) -> bool:
        return holder.episodes < self._work.group_size * math.ceil(groups / sharers)

    def _lease_training(self, generator: int, now: float) -> Leased | None:
        holder, work = self._generators[generator], self._work
        if holder.version < holder.joined_at or self.mix.waits_for:
            return None
        room = self._has_room(holder, self._ledger.capacity(holder.version), self._free)
        if not room or not (ticket := self._ledger.grant(holder.version)):
            return None
        lease = Lease(
            id=ticket.id,
            source=ticket.row.source,
            epoch=ticket.row.epoch,
            index=ticket.row.number,
            row=self.mix.rows[ticket.row.source][ticket.row.number],
            group_size=work.group_size,
            sampling=work.sampling,
            seed=derive_seed(work.seed, *ticket.row, ticket.attempt),
            deadline=ticket.deadline,
        )
        return Leased(lease, generator, now, retried=ticket.attempt > 0)

    def _lease_evaluation(self, generator: int, now: float) -> Leased | None:
        holder, work = self._generators[generator], self._work
        if not self._has_room(holder, work.most_open, len(self._generators)):
            return None
        for tally in self.evaluator.tallies:
            if tally.version == holder.version and (number := tally.next_row()) is not None:
                lease = tally.lease(next(self._evaluation_ids), number, work.seed, work.sampling)
                return Leased(lease, generator, now, tally)
        return None

    def _receive_training(self, leased: Leased, parcel: Parcel) -> None:
        lease, needed = leased.lease, self._work.rewards_needed
        usable = self._usable(leased.trajectories)
        self._meter.arrived(parcel, usable=len(usable), training=self._step_started is not None)
        if parcel.verdict == "finished" and len(usable) < max(1, needed):
            reason = f"{len(usable)} of {lease.group_size} episodes have a valid reward, and {needed} must"
            cause = parcel.reason or "Does the environment or a stage give rewards?"
            parcel = parcel.ended("failed", f"{reason}. {cause}")
        elif (
            parcel.verdict == "finished"
            and self._work.needs_variance
            and len({t.reward for t in usable}) == 1
        ):
            parcel = parcel.ended("filtered", "its rewards have no variance")
        leased.parcel = parcel

        if parcel.verdict == "finished":
            self._ledger.finish(lease.id)
        else:
            # A row that waits for a retry keeps no record here; its ticket is enough to settle it.
            self._write(
                (self._ledger.filter if parcel.verdict == "filtered" else self._ledger.fail)(lease.id)
            )
            self._leased.pop(lease.id, None)
            self._evaluate()
        hopeless = self._ledger.done and not self._ledger.version
        self.health.arrived(parcel, retried=leased.retried, hopeless=hopeless)

    def _receive_evaluation(self, leased: Leased, parcel: Parcel, tally: Tally) -> None:
        del self._leased[leased.lease.id]
        if parcel.reason:
            self.health.warn(
                "evaluation", f"evaluation row {leased.lease.index} met an error: {parcel.reason}"
            )
        tally.add(leased.lease.index, leased.trajectories if parcel.verdict == "finished" else ())
        if tally.done:
            self.lines.append(("evals", tally.result()))
            self.evaluator.end(tally)
            self._evaluate()

    def _evaluate(self, *, first: bool = False) -> None:
        self.evaluator.begin(self._ledger.version, self._generators, first=first, last=self._ledger.done)

    def _usable(self, trajectories: Sequence[Summary]) -> list[Summary]:
        return [
            t for t in trajectories if t.sequences and (is_valid(t.reward) or not self._work.rewards_needed)
        ]

    def _write(self, settled: list[Settled]) -> None:
        for each in settled:
            self._meter.settled(each.outcome)
            leased = self._leased.pop(each.ticket.id, None)
            self.lines.append(("groups", group_line(each, leased, self._ledger.version)))
