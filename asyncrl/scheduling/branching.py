"""The scheduler's state with which a branch starts."""

from collections.abc import Iterable

from msgspec import structs

from asyncrl.scheduling.ledger import LedgerState
from asyncrl.scheduling.metrics import Counts
from asyncrl.scheduling.state import SchedulerState


def on_same_data(saved: SchedulerState) -> SchedulerState:
    """Groups that had finished are sampled again, since the branch may sample or reward them differently."""
    ledger = saved.ledger
    again = [ticket._replace(attempt=ticket.attempt - 1) for ticket in ledger.finished]
    ledger = ledger._replace(finished=[], waiting=[*again, *ledger.waiting])
    return structs.replace(saved, ledger=ledger, groups={}, evaluating=[])


def on_other_data(saved: SchedulerState, sources: Iterable[str]) -> SchedulerState:
    """Keeps only the version and the elapsed time."""
    ledger = LedgerState(saved.ledger.version, 0, saved.ledger.max_staleness, [], [])
    return SchedulerState(ledger, {}, Counts(unproven_sources=dict.fromkeys(sources, (0, ""))), saved.elapsed)
