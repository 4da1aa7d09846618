"""The ledger's state machine, with row samplers that skip, rank, raise, and change at a resume."""

from unittest import mock

import msgspec
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule, run_state_machine_as_test

from asyncrl import SignalCurriculum
from asyncrl.scheduling import curriculum, ledger, ranked_rows
from asyncrl.scheduling.health import Health
from asyncrl.scheduling.row_sampler import RowSampler, SourceRows
from asyncrl.utils import attributes
from asyncrl.utils.seeds import derive_seed
from tests.helpers.ledger_machine import LedgerMachine

BROKEN = set()  # the methods that raise


class Own:
    """Its ranks and choices change with every outcome, so neither could be computed again after a crash."""

    def __init__(self):
        self.heard = []

    def rank(self, candidate):
        assert "rank" not in BROKEN
        return derive_seed(candidate.index, len(self.heard)) % 5

    def choose(self, candidate):
        assert "choose" not in BROKEN
        return (candidate.index + len(self.heard)) % 3 > 0

    def observe(self, observation):
        assert "observe" not in BROKEN
        self.heard.append((observation.key, observation.outcome, observation.flat))


class Never:
    def choose(self, candidate):
        return False


SAMPLERS = {"none": "none", "signal": SignalCurriculum(retry_every=2), "Own": Own, "Never": Never}
names = st.sampled_from(["Own", "signal", "Own", "signal", "none", "Never"])


class CurriculumMachine(LedgerMachine):
    """The oracle also carries what the sampler has been told, so a crash takes both back together."""

    @initialize(
        name=names,
        size=st.integers(1, 9),
        epochs=st.integers(1, 4),
        batch=st.integers(1, 3),
        bound=st.integers(0, 3),
        ahead=st.integers(0, 3),
        policy=st.sampled_from(["wait", "drop"]),
        retries=st.integers(0, 2),
        steps=st.none() | st.integers(1, 12),
    )
    def begin(self, name, **others):
        self.name, self.saved_curriculum, self.refused = name, None, set()
        super().begin(**others)

    def usual_order(self, size, epochs):
        sizes = {"a": size - size // 3, "b": size // 3}
        self.sources, self.epochs = [SourceRows(name, [{}] * n) for name, n in sizes.items() if n], epochs
        return list(RowSampler(self.sources, epochs, seed=0))

    def build(self, rules, saved, first_id):
        BROKEN.clear()
        state = msgspec.msgpack.decode(
            self.saved_curriculum or b"\xc0", type=curriculum.CurriculumState | None
        )
        place = (state, saved.rows_leased, saved.version) if saved else (None, 0, 0)
        usual, health = RowSampler(self.sources, self.epochs, seed=0), Health(1, 1, 1)
        self.curriculum = curriculum.Curriculum(SAMPLERS[self.name], usual, health, *place)
        self.running_name = self.name
        if saved and self.oracle.told_to != self.name:
            self.oracle.told, self.oracle.told_to = [], self.name
        return ledger.Ledger(self.curriculum.rows, rules, saved, first_id)

    def is_wanted(self, row):
        (epoch, number, source), told = row, self.oracle.told
        if self.running_name == "signal":
            is_turn = (epoch + derive_seed(source, number)) % 2 == 0
            return is_turn or (source, number) not in self.flat_rows()
        return {"none": True, "Never": False, "Own": (number + len(told)) % 3 > 0}[self.running_name]

    def flat_rows(self):
        last = {key: flat for key, outcome, flat in self.oracle.told if outcome in ("trained", "filtered")}
        return {key for key, flat in last.items() if flat}

    def grant(self, version):
        oracle = self.oracle
        self.refused |= {row for row in oracle.fresh if not self.is_wanted(row)}
        ticket, skipped = self.curriculum.grant(self.ledger, version)
        for each in skipped:
            assert each.ticket.row in self.refused
            oracle.skip(each.ticket.row)
        self.note(skipped)
        if ticket and not oracle.again:
            assert self.is_wanted(ticket.row)
            oracle.bring_forward(ticket.row)
        if ticket or not (self.curriculum.failure or self.ledger.skipping):
            assert (ticket and ticket.row) == oracle.next_lease(version)
        return ticket

    def note(self, settled):
        super().note(settled)
        for ticket, outcome in settled:
            if outcome not in ("skipped", "unused"):
                rewards = (0.0, float(ticket.id % 3 == 0)) if outcome in ("trained", "filtered") else ()
                self.curriculum.observe(
                    curriculum.Result(ticket.row, outcome, rewards, 0), self.ledger.version
                )
                self.oracle.told.append(((ticket.row.source, ticket.row.number), outcome, rewards == (0, 0)))

    @rule()
    def save(self):
        if not hasattr(self.oracle, "told"):
            self.oracle.told, self.oracle.told_to = [], self.name
        super().save()
        self.saved_curriculum = msgspec.msgpack.encode(self.curriculum.save())

    @rule(name=names)
    def change_the_setting_for_the_next_start(self, name):
        self.name = name

    @rule(cycles=st.integers(1, 3), broken=st.sampled_from(["observe", "choose", "rank", None]))
    def run_and_resume(self, cycles, broken):
        for cycle in range(cycles):
            BROKEN.update([broken] if cycle == cycles - 1 else [])
            self.race_ahead(0, 0)
        self.resume()

    def resume(self):
        oracle = self.oracle
        self.crash_and_restore(True, oracle.batch, oracle.bound, oracle.ahead, "wait", oracle.steps)

    @invariant()
    def has_heard_each_outcome_once(self):
        sampler = self.curriculum._sampler
        if self.running_name == "Own":
            waiting = len(self.curriculum._unobserved)
            assert sampler.heard == self.oracle.told[: len(self.oracle.told) - waiting]
            assert self.curriculum.failure or not waiting
        elif self.running_name == "signal":
            found = {(name, n) for name, rows in sampler._flat.items() for n, flat in enumerate(rows) if flat}
            assert found == self.flat_rows()

    @invariant()
    def holds_little(self):
        assert self.ledger.skipping <= 2 * len(self.order) // self.epochs

    def teardown(self):
        """A run that the sampler has ended can be finished without it."""
        if hasattr(self, "oracle") and not self.stopping:
            for _ in range(40):
                self.race_ahead(0, 0)
            if self.curriculum.failure:
                self.name = "none"
                self.resume()
        super().teardown()


@pytest.fixture(autouse=True)
def short_streaks(monkeypatch):
    monkeypatch.setattr(curriculum, "MIN_SKIPS", 0)


def test_the_ledger_keeps_the_contract_under_any_sampler():
    run_state_machine_as_test(CurriculumMachine, settings=settings(max_examples=120, stateful_step_count=40))


def saves_held_rows_as_taken(self, failed=(), save=ledger.Ledger.save):
    return save(self, failed)._replace(rows_leased=self.rows_leased + self.skipping)


def drops_unobserved(self, save=curriculum.Curriculum.save):
    return (state := save(self)) and msgspec.structs.replace(state, unobserved=[])


@pytest.mark.parametrize(
    ("kind", "name", "wrong"),
    [
        (ranked_rows.RankedRows, "save", lambda self: []),
        (attributes.Attributes, "restore", lambda self, state: None),
        (ledger.Ledger, "save", saves_held_rows_as_taken),
        (ledger.Ledger, "expects_outcomes", True),
        (curriculum.Curriculum, "save", drops_unobserved),
    ],
    ids=["order lost", "state lost", "skipped rows lost", "waits for ever", "outcome lost"],
)
def test_the_machine_catches_a_broken_curriculum(kind, name, wrong):
    search = settings(
        max_examples=120, stateful_step_count=40, phases=[Phase.generate], report_multiple_bugs=False
    )
    with mock.patch.object(kind, name, wrong), pytest.raises(AssertionError):
        run_state_machine_as_test(CurriculumMachine, settings=search)
