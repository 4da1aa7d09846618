"""The ledger: which rows may be rolled out now, and which groups train next.

It holds the staleness contract (docs/staleness.md), and has no I/O, clock or concurrency.

           grant            finish             release             end_step
    row ---------> running --------> finished ---------> training ----------> trained
     ^              |  |
     +---- fail ----+  +---- filter ----> filtered
            |
            +---> failed, when out of retries

A group is *open* while it is running or finished. Batches are numbered from 0, so batch n trains on
version n. A lease granted at version g has the deadline g + max_staleness: the last batch that its
group may join. Under "wait" no batch leaves an open group behind its deadline; under "drop" such a
group is settled as stale.
"""

import heapq
import itertools
import sys
from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

from asyncrl.types import OnStale, Outcome


class RowId(NamedTuple):
    """One pass over one row."""

    epoch: int
    number: int  # its place in the source, before shuffling
    source: str


class Ticket(NamedTuple):
    """A lease, as the ledger knows it. Tickets sort in the order in which they should train."""

    deadline: int
    row: RowId
    attempt: int
    id: int


class Settled(NamedTuple):
    """How a row ended, with its last ticket."""

    ticket: Ticket
    outcome: Outcome


class LedgerState(NamedTuple):
    """A ledger at one version, in terms that hold under other rules too."""

    version: int
    rows_leased: int
    max_staleness: int
    finished: list[Ticket]
    waiting: list[Ticket]  # each row's last failed attempt; -1 if it has none


class Rules(NamedTuple):
    groups_per_step: int
    max_staleness: int
    run_ahead: int
    on_stale: OnStale
    retries: int
    steps: int | None


class Ledger:
    """Every method that settles rows returns them, and each leased row is returned exactly once."""

    def __init__(
        self, rows: Iterable[RowId], rules: Rules, saved: LedgerState | None = None, first_id: int = 0
    ) -> None:
        """To go on from `saved`, give the same rows, and a `first_id` above every id there has been."""
        self.rules = rules
        self.released = saved.version if saved else 0  # batches, counting the one in training
        self.rows_leased = saved.rows_leased if saved else 0
        self._rows = itertools.islice(rows, self.rows_leased, None)
        self._next_row = next(self._rows, None)
        self._next_id = first_id
        self._retries = deque(saved.waiting if saved else ())
        self._running: dict[int, Ticket] = {}
        self._finished: dict[int, Ticket] = {}
        self._training: list[Ticket] = []
        self._due: Counter[int] = Counter()  # open groups, by deadline
        if saved:
            self._readmit(saved)

    @property
    def version(self) -> int:
        """The newest version: one for each step that has ended."""
        return self.released - bool(self._training)

    @property
    def done(self) -> bool:
        """Whether the last step has ended."""
        nothing_left = self._drained and not self._finished
        return not self._training and (self._batches_left <= 0 or nothing_left)

    @property
    def finished(self) -> list[Ticket]:
        return list(self._finished.values())

    @property
    def open_counts(self) -> tuple[int, int]:
        """How many groups are running, and how many finished."""
        return len(self._running), len(self._finished)

    def capacity(self, version: int) -> int:
        """The most groups that may be running, counting a new lease at `version`."""
        batches = min(version - self.released + 1 + self.rules.run_ahead, self._batches_left)
        return self.rules.groups_per_step * batches - len(self._finished)

    def grant(self, version: int) -> Ticket | None:
        """Lease a row to a generator that holds `version`, if its group can be trained in time."""
        if not 0 <= version <= self.version:
            raise ValueError(f"version {version} does not exist; the newest is {self.version}")
        deadline = version + self.rules.max_staleness
        if len(self._running) >= self.capacity(version) or not self._in_time(deadline):
            return None

        if self._retries:
            failed = self._retries.popleft()
            row, attempt = failed.row, failed.attempt + 1
        elif self._next_row is not None:
            row, attempt = self._next_row, 0
            self._next_row = next(self._rows, None)
            self.rows_leased += 1
        else:
            return None

        ticket = Ticket(deadline, row, attempt, self._next_id)
        self._next_id += 1
        self._running[ticket.id] = ticket
        self._due[deadline] += 1
        return ticket

    def finish(self, lease: int) -> None:
        """The group is ready to train. As in `filter` and `fail`, a lease that is not running is ignored."""
        if lease in self._running:
            self._finished[lease] = self._running.pop(lease)

    def filter(self, lease: int) -> list[Settled]:
        """The group is not wanted. Its place is free at once."""
        return self._settle([self._running[lease]], "filtered") if lease in self._running else []

    def fail(self, lease: int) -> list[Settled]:
        """The group raised or timed out. Its place is free at once, and its row is retried if it may be."""
        ticket = self._running.get(lease)
        if ticket is None:
            return []
        if ticket.attempt >= self.rules.retries:
            return self._settle([ticket], "failed")
        self._close([ticket])
        self._retries.append(ticket)
        return []

    def revoke(self, lease: int) -> None:
        """Whoever held the group has died. Its row waits for a new lease, which uses no retry."""
        if ticket := self._running.get(lease):
            self._close([ticket])
            self._retries.append(_unspent(ticket))

    def release(self) -> tuple[list[Ticket], list[Settled]]:
        """Start a step if one can start. Returns its batch, or none, and the groups that it made stale."""
        size = self.rules.groups_per_step
        enough = len(self._finished) >= size or (self._drained and self._finished)
        if self._training or not enough:
            return [], []
        batch = heapq.nsmallest(size, self._finished.values())
        if not self._fits(self._due - Counter(ticket.deadline for ticket in batch), self.released + 1):
            return [], []

        self._close(batch)
        self._training = batch
        self.released += 1
        overdue = [ticket for ticket in self._open() if ticket.deadline < self.released]
        return list(batch), self._settle(overdue, "stale")

    def end_step(self) -> list[Settled]:
        """The batch in training has produced the next version."""
        batch, self._training = self._training, []
        return [Settled(ticket, "trained") for ticket in batch]

    def stop(self) -> list[Settled]:
        """End the run: whatever was leased and has not been settled is unused."""
        waiting = [*self._training, *self._retries]
        self.released = self.version
        self._training, self._retries, self._next_row = [], deque(), None
        return [Settled(ticket, "unused") for ticket in waiting] + self._settle(self._open(), "unused")

    def save(self) -> LedgerState:
        """At the newest version: a batch in training goes back as finished, and running rows wait."""
        finished = sorted([*self._training, *self._finished.values()])
        waiting = [*map(_unspent, self._running.values()), *self._retries]
        return LedgerState(self.version, self.rows_leased, self.rules.max_staleness, finished, waiting)

    def _readmit(self, saved: LedgerState) -> None:
        """Oldest first, by the rule for a grant, less the run-ahead: the work is done already."""
        for old in saved.finished:
            ticket = old._replace(deadline=old.deadline - saved.max_staleness + self.rules.max_staleness)
            room = len(self._finished) < self.rules.groups_per_step * self._batches_left
            if room and self._in_time(ticket.deadline):
                self._finished[ticket.id] = ticket
                self._due[ticket.deadline] += 1
            else:
                self._retries.append(_unspent(ticket))

    @property
    def _batches_left(self) -> int:
        return sys.maxsize if self.rules.steps is None else self.rules.steps - self.released

    def _in_time(self, deadline: int) -> bool:
        """Whether one more group with this deadline could be trained."""
        return deadline >= self.released and self._fits(self._due + Counter([deadline]), self.released)

    @property
    def _drained(self) -> bool:
        """Whether no more groups can finish."""
        return self._next_row is None and not self._retries and not self._running

    def _fits(self, due: Counter[int], next_batch: int) -> bool:
        """Whether the batches from `next_batch` on have room for every group by its deadline.

        Bounding the number of open groups would not bound their age: younger groups could overtake a
        slow one for ever. Under "drop" they may, and the slow one goes stale.
        """
        if self.rules.on_stale == "drop":
            return True
        groups = 0
        for deadline in sorted(due):
            groups += due[deadline]
            if groups > self.rules.groups_per_step * (deadline - next_batch + 1):
                return False
        return True

    def _open(self) -> list[Ticket]:
        return [*self._running.values(), *self._finished.values()]

    def _close(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            self._running.pop(ticket.id, None)
            self._finished.pop(ticket.id, None)
        self._due -= Counter(ticket.deadline for ticket in tickets)

    def _settle(self, tickets: list[Ticket], outcome: Outcome) -> list[Settled]:
        self._close(tickets)
        return [Settled(ticket, outcome) for ticket in tickets]


def _unspent(ticket: Ticket) -> Ticket:
    """Its next lease will be the same attempt again."""
    return ticket._replace(attempt=ticket.attempt - 1)
