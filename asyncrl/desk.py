"""The buffer's decisions: who gets which lease, what a result means, and what is written down.

Like the ledger that it keeps, the desk has no I/O. It is told the time.
"""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec import Struct, structs

from asyncrl.data import row_order
from asyncrl.evaluation import Evaluation, Tally
from asyncrl.ledger import Ledger, Rules, Settled
from asyncrl.messages import Lease, Row, Sampling, is_valid
from asyncrl.metrics import Counts, Meter
from asyncrl.records import Leased, SavedDesk, SavedGroup, group_line
from asyncrl.runfolder import Log
from asyncrl.seeds import derive_seed
from asyncrl.wire import Batch, Grant, Parcel, Summary

FLAT_GROUPS_WARNING = 32  # this many trained groups, none with rewards that differ


class Work(Struct, frozen=True, kw_only=True):
    """What a run is to do."""

    rows: Sequence[Row]
    source: str
    shuffle: bool
    epochs: int | None
    seed: int
    rules: Rules
    group_size: int
    sampling: Sampling
    evaluations: Sequence[Evaluation]
    rewards_needed: int  # valid ones, for a group to train
    patience: int
    generators: int


class _Generator(Struct):
    joined_at: int  # the version that it must hold before it is given anything
    version: int = 0
    episodes: int = 0  # leased to it, and not yet back
    cancelled: list[int] = []


class Desk:
    """Lines for the logs gather in `lines`, and words for the user in `warnings`, until they are taken."""

    def __init__(
        self, work: Work, saved: SavedDesk | None = None, evaluated: Sequence[str] = (), first_id: int = 0
    ) -> None:
        """`evaluated` names the evaluations that the saved version has had."""
        self.lines: list[tuple[Log, dict[str, Any]]] = []
        self.warnings: list[str] = []
        self.stuck: str | None = None  # why the run cannot go on
        self._work = work
        order = row_order(work.source, len(work.rows), work.epochs, work.seed if work.shuffle else None)
        self._ledger = Ledger(order, work.rules, saved.ledger if saved else None, first_id)
        self._generators = {number: _Generator(self._ledger.version) for number in range(work.generators)}
        groups = saved.groups if saved else {}
        self._leased = {t.id: groups[t.id].restore(work.rows, t.deadline) for t in self._ledger.finished}
        self._meter = Meter(saved.counts, saved.elapsed) if saved else Meter(Counts(), 0)
        self._evaluation_ids = itertools.count(-1, -1)  # the ledger's count up
        self._evaluated = {(name, self._ledger.version) for name in evaluated}
        self._dropped: set[int] = set()  # cancelled as stale, and yet to say how far they got
        self._tallies: list[Tally] = []
        self._step_started: float | None = None
        self._untrained = 0  # groups in a row
        self._warned: set[str] = set()
        self._varied = False
        self._evaluate()

    @property
    def trained(self) -> bool:
        """Whether the last step has ended."""
        return self._ledger.done and self._ledger.version > 0

    @property
    def done(self) -> bool:
        return self._ledger.done and not self._tallies

    def join(self, generator: int) -> None:
        self._generators[generator] = _Generator(self._ledger.version)

    def retire(self, generator: int) -> None:
        """It has died. Its share goes to the others, and its rows are leased again."""
        self.reissue(lambda leased: leased.generator == generator)
        self._generators.pop(generator, None)

    def reissue(self, is_lost: Callable[[Leased], bool]) -> None:
        for leased in [each for each in self._leased.values() if each.parcel is None and is_lost(each)]:
            self._call_off(self._leased.pop(leased.lease.id))
            if leased.tally:
                leased.tally.put_back(leased.lease.index)
            else:
                self._ledger.revoke(leased.lease.id)

    def announce(self, generator: int, version: int, paused: float) -> None:
        if generator in self._generators:
            self._generators[generator].version = version
            self._meter.paused(paused)

    def grant(self, generator: int, now: float) -> Grant | None:
        """What this generator should start and give up. It gets at most an equal share of what may run."""
        holder = self._generators.get(generator)
        if holder is None or holder.version < holder.joined_at:
            return None
        leases = []
        while leased := self._lease_evaluation(generator, now) or self._lease_training(generator, now):
            self._leased[leased.lease.id] = leased
            holder.episodes += leased.lease.group_size
            leases.append(leased.lease)
        cancelled, holder.cancelled = holder.cancelled, []
        return Grant(leases, cancelled) if leases or cancelled else None

    def receive(self, parcel: Parcel, now: float) -> None:
        """Take any result. One for a lease that is closed changes nothing but the figures."""
        leased = self._leased.get(parcel.lease.id)
        if parcel.lease.id in self._dropped:
            self._dropped.remove(parcel.lease.id)
            self._meter.dropped(parcel)
        if leased is None or leased.parcel is not None:
            return
        self._generators[leased.generator].episodes -= leased.lease.group_size
        try:
            leased.trajectories = parcel.summaries()
        except msgspec.DecodeError as error:
            parcel = parcel.ended("failed", f"a stage returned a malformed trajectory: {error}")
        leased.parcel, leased.finished_at = parcel, now
        if leased.tally:
            self._receive_evaluation(leased, parcel, leased.tally)
        else:
            self._receive_training(leased, parcel)

    def release(self, now: float) -> Batch | None:
        """The next batch, if it can start. None can during an evaluation, which keeps its version loaded."""
        if self._tallies:
            return None
        tickets, stale = self._ledger.release()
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
        line |= {"rows_leased": self._ledger.rows_leased, "max_staleness": self._work.rules.max_staleness}
        self.lines.append(("metrics", line | learner_metrics))
        self._step_started = None

        self._varied |= line["groups_varied"] > 0
        if (
            self._work.rewards_needed > 1
            and not self._varied
            and line["groups_trained"] >= FLAT_GROUPS_WARNING
        ):
            sample = groups[0][0]
            self._warn(
                "flat",
                f"in all {line['groups_trained']} groups so far the rewards were equal, so nothing is being "
                f"learned. This sample scored {sample.reward}: {sample.text[:200]!r}",
            )
        self._evaluate()

    def stop(self) -> None:
        self._write(self._ledger.stop())

    def save(self, now: float) -> SavedDesk:
        saved = self._ledger.save()
        groups = {ticket.id: SavedGroup.of(self._leased[ticket.id]) for ticket in saved.finished}
        return SavedDesk(saved, groups, copy.deepcopy(self._meter.counts), now)

    def describe(self) -> str:
        running = [leased for leased in self._leased.values() if leased.parcel is None]
        oldest = ", ".join(f"{each.lease.source} row {each.lease.index}" for each in running[:5])
        versions = {number: holder.version for number, holder in self._generators.items()}
        return (
            f"is at version {self._ledger.version}, with {len(self._ledger.finished)} finished groups for a "
            f"batch of {self._work.rules.groups_per_step}, and waits for {len(running)} more ({oldest}); "
            f"the generators hold the versions {versions}"
        )

    def _call_off(self, leased: Leased) -> None:
        holder = self._generators[leased.generator]
        holder.episodes -= leased.lease.group_size
        holder.cancelled.append(leased.lease.id)

    def _has_room(self, holder: _Generator, groups: int) -> bool:
        return holder.episodes < self._work.group_size * math.ceil(groups / len(self._generators))

    def _lease_training(self, generator: int, now: float) -> Leased | None:
        holder, work = self._generators[generator], self._work
        room = self._has_room(holder, self._ledger.capacity(holder.version))
        if not room or not (ticket := self._ledger.grant(holder.version)):
            return None
        lease = Lease(
            id=ticket.id,
            source=ticket.row.source,
            epoch=ticket.row.epoch,
            index=ticket.row.number,
            row=work.rows[ticket.row.number],
            group_size=work.group_size,
            sampling=work.sampling,
            seed=derive_seed(work.seed, *ticket.row, ticket.attempt),
            deadline=ticket.deadline,
        )
        return Leased(lease, generator, now)

    def _lease_evaluation(self, generator: int, now: float) -> Leased | None:
        holder, work = self._generators[generator], self._work
        if not self._has_room(holder, work.rules.groups_per_step * (1 + work.rules.run_ahead)):
            return None
        for tally in self._tallies:
            if tally.version == holder.version and (number := tally.next_row()) is not None:
                evaluation = tally.evaluation
                lease = Lease(
                    id=next(self._evaluation_ids),
                    source=evaluation.name,
                    epoch=0,
                    index=number,
                    row=evaluation.rows[number],
                    group_size=evaluation.group_size,
                    sampling=evaluation.sampling or structs.replace(work.sampling, temperature=0),
                    seed=derive_seed(work.seed, evaluation.name, number),
                    evaluation=evaluation.name,
                    version=tally.version,
                )
                return Leased(lease, generator, now, tally)
        return None

    def _receive_training(self, leased: Leased, parcel: Parcel) -> None:
        lease, needed = leased.lease, self._work.rewards_needed
        usable = len(self._usable(leased.trajectories))
        self._meter.arrived(parcel, usable=usable, training=self._step_started is not None)
        if parcel.verdict == "finished" and usable < max(1, needed):
            reason = f"{usable} of {lease.group_size} episodes have a valid reward, and {needed} must"
            cause = parcel.reason or "Does the environment or a stage give rewards?"
            parcel = leased.parcel = parcel.ended("failed", f"{reason}. {cause}")
        if parcel.reason and parcel.verdict != "filtered":
            self._warn(
                "error", f"row {lease.index} met an error (later ones are only counted): {parcel.reason}"
            )

        if parcel.verdict == "finished":
            self._ledger.finish(lease.id)
            self._untrained = 0
            return
        self._untrained += 1
        # A row that waits for a retry keeps no record here; its ticket is enough to settle it.
        self._write((self._ledger.filter if parcel.verdict == "filtered" else self._ledger.fail)(lease.id))
        self._leased.pop(lease.id, None)
        self._evaluate()

        last = f"The last, row {lease.index}, was {parcel.verdict}: {parcel.reason}"
        if self._untrained == self._work.patience:
            self.stuck = f"{self._untrained} groups in a row were not trained. {last}"
        elif self._ledger.done and not self._ledger.version:
            self.stuck = f"the data ran out before one group was trained. {last}"

    def _receive_evaluation(self, leased: Leased, parcel: Parcel, tally: Tally) -> None:
        del self._leased[leased.lease.id]
        if parcel.reason:
            self._warn("evaluation", f"evaluation row {leased.lease.index} met an error: {parcel.reason}")
        tally.add(leased.lease.index, leased.trajectories if parcel.verdict == "finished" else ())
        if tally.done:
            self._tallies.remove(tally)
            self.lines.append(("evals", tally.result()))

    def _evaluate(self) -> None:
        """Start the evaluations of the first version, and of the last."""
        version = self._ledger.version
        if version == 0 or self._ledger.done:
            due = [each for each in self._work.evaluations if (each.name, version) not in self._evaluated]
            self._evaluated |= {(each.name, version) for each in due}
            self._tallies += [Tally(each, version, self._work.rules.retries) for each in due]

    def _usable(self, trajectories: Sequence[Summary]) -> list[Summary]:
        return [
            t for t in trajectories if t.sequences and (is_valid(t.reward) or not self._work.rewards_needed)
        ]

    def _write(self, settled: list[Settled]) -> None:
        for each in settled:
            self._meter.settled(each.outcome)
            leased = self._leased.pop(each.ticket.id, None)
            self.lines.append(("groups", group_line(each, leased, self._ledger.version)))

    def _warn(self, kind: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            self.warnings.append(text)
