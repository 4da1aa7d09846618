import inspect
import types

import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from asyncrl.scheduling import ledger
from tests.helpers.ledger_machine import LedgerMachine


def test_the_ledger_keeps_the_contract():
    run_state_machine_as_test(LedgerMachine, settings=settings(max_examples=300, stateful_step_count=50))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (
            "deadline = version + self.rules.max_staleness",
            "deadline = self.version + self.rules.max_staleness",
        ),
        ("for ticket in batch), self.released + 1)", "for ticket in batch), self.released)"),
        ("self._fits(self._due + Counter([deadline]), self.released)", "True"),
        ("old.deadline - saved.max_staleness + self.rules.max_staleness", "old.deadline"),
        ("self._due -= Counter(ticket.deadline for ticket in tickets)", "pass"),
        ("self._retries.append(ticket)", "pass"),
        ("if ticket.deadline < self.released]", "if ticket.deadline < self.released - 1]"),
    ],
    ids=[
        "late generator",
        "overtaking",
        "over-granting",
        "old bound",
        "place kept",
        "retry lost",
        "stale kept",
    ],
)
def test_the_machine_catches_a_broken_ledger(right, wrong):
    source = inspect.getsource(ledger)
    assert source.count(right) == 1
    broken = types.ModuleType(ledger.__name__)
    exec(source.replace(right, wrong), broken.__dict__)
    machine = type("Broken", (LedgerMachine,), {"module": broken})
    search = settings(
        max_examples=300, stateful_step_count=50, phases=[Phase.generate], report_multiple_bugs=False
    )
    with pytest.raises(AssertionError):
        run_state_machine_as_test(machine, settings=search)


def test_a_release_takes_one_batch_and_leaves_the_rest():
    book = ledger.Ledger((ledger.RowId(0, n, "") for n in range(10)), ledger.Rules(2, 4, 4, "wait", 0, None))
    for _ in range(10):
        book.finish(book.grant(0).id)
    batches = []
    while not book.done:
        batches.append([ticket.row.number for ticket in book.release()[0]])
        book.end_step()
    assert batches == [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]]


def test_a_version_that_does_not_exist_is_refused():
    with pytest.raises(ValueError, match="version 1 does not exist"):
        ledger.Ledger([], ledger.Rules(2, 1, 1, "wait", 0, None)).grant(1)
