"""The ledger: which rows may be rolled out now, and which groups train next.

It enforces the staleness bound (docs/staleness.md), and has no I/O, clock or concurrency.

           grant            finish             release             end_step
    row ---------> running --------> finished ---------> training ----------> trained
    | ^             |  |
    | +--- fail ----+  +---- filter ----> filtered
    |       |
    |       +---> failed, when out of retries
    +---- skip ----> skipped, by a curriculum

A group is *open* while it is running or finished. Batches are numbered from 0, so batch n trains on
version n. A lease granted at version g has the deadline g + max_staleness: the last batch that its
group may join. With on_stale="wait", a batch is held back if it would make an open group miss its
deadline. With "drop", such a group is settled (given its final outcome) as stale.
"""

import heapq
import itertools
import sys
from collections import Counter, deque
from collections.abc import Iterable
from typing import Literal, NamedTuple

from asyncrl.types import OnStale, Outcome

_NO_LEASE = -sys.maxsize


class RowId(NamedTuple):
    """One row in one epoch."""

    epoch: int
    number: int  # its index in the source, before shuffling
    source: str


class Ticket(NamedTuple):
    """The ledger's record of a lease. Tickets sort in the order in which they should train."""

    deadline: int
    row: RowId
    attempt: int
    id: int


class Settled(NamedTuple):
    """A row's final outcome, with its last ticket. That of a skipped row has only the row."""

    ticket: Ticket
    outcome: Outcome | Literal["skipped"]


class LedgerState(NamedTuple):
    """A saved ledger. It can be restored under different rules."""

    version: int
    rows_leased: int  # or skipped: the place in the order of rows
    max_staleness: int
    finished: list[Ticket]
    waiting: list[Ticket]  # rows to retry; `attempt` is the last one that failed, or -1


class Rules(NamedTuple):
    groups_per_step: int
    max_staleness: int
    run_ahead: int
    on_stale: OnStale
    retries: int
    steps: int | None


class Ledger:
    """Every method that settles rows returns them, and each row that was taken is returned once."""

    def __init__(
        self, rows: Iterable[RowId], rules: Rules, saved: LedgerState | None = None, first_id: int = 0
    ) -> None:
        """To resume from `saved`, pass the same rows, and a `first_id` above every id used so far."""
        self.rules = rules
        self.released = saved.version if saved else 0  # batches, counting the one in training
        self.rows_leased = saved.rows_leased if saved else 0
        self._rows = itertools.islice(rows, self.rows_leased, None)
        self._next_row = next(self._rows, None)
        self._skipping: list[RowId] = []  # skipped since the last new row was leased, and not yet settled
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
        """The numbers of running and of finished groups."""
        return len(self._running), len(self._finished)

    @property
    def skipping(self) -> int:
        """How many rows in a row have been skipped."""
        return len(self._skipping)

    @property
    def expects_outcomes(self) -> bool:
        """Whether groups will move on with no further lease."""
        return bool(self._running or self._training) or len(self._finished) >= self.rules.groups_per_step

    def capacity(self, version: int) -> int:
        """Returns how many groups may be running, including a new lease at `version`."""
        batches = min(version - self.released + 1 + self.rules.run_ahead, self._batches_left)
        return self.rules.groups_per_step * batches - len(self._finished)

    def grant(self, version: int) -> Ticket | None:
        """Lease a row to a generator that holds `version`, if its group can be trained in time."""
        if not 0 <= version <= self.version:
            raise ValueError(f"version {version} does not exist; the newest is {self.version}")
        deadline = version + self.rules.max_staleness
        if not self._has_room(version):
            return None

        if self._retries:
            failed = self._retries.popleft()
            row, attempt = failed.row, failed.attempt + 1
        elif self._next_row is not None:
            assert not self._skipping, "the rows that were skipped before this one are not settled"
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

    def next_row(self, version: int) -> RowId | None:
        """The row that `grant` would lease now, unless that is a retry, which cannot be skipped."""
        return self._next_row if not self._retries and self._has_room(version) else None

    def skip(self) -> list[Settled]:
        """Passes over `next_row`. It is settled when the data runs out, or by `settle_skipped`.

        Until then `save` leaves it untaken, so a curriculum that skips everything uses up no data.
        """
        assert self._next_row is not None
        self._skipping.append(self._next_row)
        self._next_row = next(self._rows, None)
        return self.settle_skipped() if self._next_row is None else []

    def settle_skipped(self) -> list[Settled]:
        """Call it before `grant` leases a new row."""
        rows, self._skipping = self._skipping, []
        self.rows_leased += len(rows)
        return [Settled(Ticket(-1, row, -1, _NO_LEASE), "skipped") for row in rows]

    def finish(self, lease: int) -> None:
        """Marks the group ready to train. Like `filter` and `fail`, ignores a lease that is not running."""
        if lease in self._running:
            self._finished[lease] = self._running.pop(lease)

    def filter(self, lease: int) -> list[Settled]:
        """Discards the group, which frees its capacity at once."""
        return self._settle([self._running[lease]], "filtered") if lease in self._running else []

    def fail(self, lease: int) -> list[Settled]:
        """Frees the capacity of a group that raised or timed out, and retries its row if allowed."""
        ticket = self._running.get(lease)
        if ticket is None:
            return []
        if ticket.attempt >= self.rules.retries:
            return self._settle([ticket], "failed")
        self._close([ticket])
        self._retries.append(ticket)
        return []

    def revoke(self, lease: int) -> None:
        """Requeues the row without using up a retry, because the actor that held the group has died."""
        if ticket := self._running.get(lease):
            self._close([ticket])
            self._retries.append(_refund_attempt(ticket))

    def release(self) -> tuple[list[Ticket], list[Settled]]:
        """Starts a step if possible. Returns its batch (empty if not), and the groups that became stale."""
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
        """Settles the batch in training as trained, which advances the version."""
        batch, self._training = self._training, []
        return [Settled(ticket, "trained") for ticket in batch]

    def stop(self) -> list[Settled]:
        """Ends the run, settling every remaining leased row as unused."""
        waiting = [*self._training, *self._retries]
        self.released = self.version
        self._training, self._retries, self._next_row = [], deque(), None
        self._skipping = []
        return [Settled(ticket, "unused") for ticket in waiting] + self._settle(self._open(), "unused")

    def save(self, failed: Iterable[Ticket] = ()) -> LedgerState:
        """Saves the newest version: a batch in training as finished, and running rows as waiting.

        The `failed` rows, whose outcome must not have been logged, wait too, with all their retries.
        """
        finished = sorted([*self._training, *self._finished.values()])
        waiting = [*map(_refund_attempt, self._running.values()), *self._retries]
        waiting += [ticket._replace(attempt=-1) for ticket in failed]
        return LedgerState(self.version, self.rows_leased, self.rules.max_staleness, finished, waiting)

    def _readmit(self, saved: LedgerState) -> None:
        """Restores finished groups, oldest first, by the grant rule without `run_ahead`: they are done."""
        for old in saved.finished:
            ticket = old._replace(deadline=old.deadline - saved.max_staleness + self.rules.max_staleness)
            room = len(self._finished) < self.rules.groups_per_step * self._batches_left
            if room and self._in_time(ticket.deadline):
                self._finished[ticket.id] = ticket
                self._due[ticket.deadline] += 1
            else:
                self._retries.append(_refund_attempt(ticket))

    @property
    def _batches_left(self) -> int:
        return sys.maxsize if self.rules.steps is None else self.rules.steps - self.released

    def _has_room(self, version: int) -> bool:
        in_budget = len(self._running) < self.capacity(version)
        return in_budget and self._in_time(version + self.rules.max_staleness)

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
        slow one forever. With "drop" they may, and the slow one becomes stale.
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


def _refund_attempt(ticket: Ticket) -> Ticket:
    """Returns the ticket with its attempt uncounted, so that the next lease does not use up a retry."""
    return ticket._replace(attempt=ticket.attempt - 1)
