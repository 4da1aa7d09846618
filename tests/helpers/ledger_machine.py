"""A state machine that drives the ledger beside its oracle."""

import copy

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from asyncrl.scheduling import ledger
from tests.helpers.ledger_oracle import Oracle

picks = st.integers(0, 1000)


class LedgerMachine(RuleBasedStateMachine):
    """Three generators that load weights late, and results that come in any order, or twice, or too late."""

    module = ledger

    @initialize(
        size=st.integers(0, 14),
        epochs=st.integers(1, 3),
        batch=st.integers(1, 3),
        bound=st.integers(0, 3),
        ahead=st.integers(0, 3),
        policy=st.sampled_from(["wait", "drop"]),
        retries=st.integers(0, 2),
        steps=st.none() | st.integers(1, 12),
    )
    def begin(self, size, epochs, batch, bound, ahead, policy, retries, steps):
        order = self.usual_order(size, epochs)
        rules = self.module.Rules(batch, bound, ahead, policy, retries, steps)
        self.order = [self.module.RowId(*row) for row in order]
        self.ledger = self.build(rules, None, 0)
        self.oracle = Oracle(order, batch, bound, ahead, policy == "wait", retries, steps)
        self.held = [0, 0, 0]
        self.born = {}
        self.outcomes, self.last_tickets = {}, {}
        self.stopping = False
        self.readmitted = 0
        self.save()

    def usual_order(self, size, epochs):
        return [(epoch, number * 17 % size, "data") for epoch in range(epochs) for number in range(size)]

    def build(self, rules, saved, first_id):
        return self.module.Ledger(self.order, rules, saved, first_id)

    def grant(self, version):
        ticket = self.ledger.grant(version)
        assert (ticket and ticket.row) == self.oracle.next_lease(version)
        return ticket

    def note(self, settled):
        for ticket, outcome in settled:
            assert ticket.row not in self.outcomes, "settled twice"
            assert outcome != "stale" or not self.oracle.waits
            self.outcomes[ticket.row], self.last_tickets[ticket.row] = outcome, ticket

    @rule(generator=st.integers(0, 2), count=st.integers(1, 12))
    def ask(self, generator, count):
        version = self.held[generator]
        for _ in range(count):
            if ticket := self.grant(version):
                assert ticket.id not in self.born
                assert ticket.deadline == version + self.oracle.bound
                self.born[ticket.id] = version
                self.oracle.lease(ticket.id, ticket.row, version)

    @rule(generator=st.integers(0, 2), behind=st.integers(0, 1))
    def load(self, generator, behind):
        self.held[generator] = max(self.held[generator], self.ledger.version - behind)

    @rule(pick=picks, kind=st.sampled_from(["finish", "filter", "fail", "revoke"]))
    def answer(self, pick, kind):
        """A timeout reaches the ledger as a failure."""
        if running := self.running():
            self.report(running[pick % len(running)], kind)

    @rule(pick=picks, kind=st.sampled_from(["finish", "filter", "fail", "revoke"]))
    def answer_any_lease_ever(self, pick, kind):
        self.report(pick % (len(self.born) + 1), kind)

    @rule(stragglers=st.integers(0, 2), generator=st.integers(0, 2))
    def race_ahead(self, stragglers, generator, count=12):
        """A whole cycle that leaves the oldest groups running."""
        self.load(generator, 0)
        self.ask(generator, count)
        for lease in self.running()[stragglers:]:
            self.report(lease, "finish")
        self.release()
        self.end_step()

    @rule(generator=st.integers(0, 2))
    def reach_a_stragglers_deadline(self, generator):
        for _ in range(1 + self.oracle.bound):
            self.race_ahead(1, generator)

    @rule(generator=st.integers(0, 2), count=st.integers(1, 3))
    def ask_before_loading(self, generator, count):
        """It takes only one batch, so that after the step its older version still has room."""
        self.race_ahead(0, generator, self.oracle.batch)
        self.ask(generator, count)

    @rule()
    def release(self):
        batch, stale = self.ledger.release()
        for ticket in batch:
            assert 0 <= self.oracle.started - self.born[ticket.id] <= self.oracle.bound, "the bound broke"
        assert [ticket.id for ticket in batch] == self.oracle.start_step()
        self.note(stale)

    @rule()
    def end_step(self):
        self.note(self.ledger.end_step())
        self.oracle.end_step()

    @rule()
    def save(self):
        self.checkpoint = copy.deepcopy((self.ledger.save(), self.oracle, self.outcomes))

    @rule()
    def save_and_retry_the_failed_rows(self):
        self.save()
        _, oracle, outcomes = self.checkpoint
        failed = [self.last_tickets[row] for row, outcome in outcomes.items() if outcome == "failed"]
        for ticket in failed:
            del outcomes[ticket.row]
            oracle.retry(ticket.row)
        self.checkpoint = copy.deepcopy(self.ledger.save(failed)), oracle, outcomes

    @rule(
        save_first=st.booleans(),
        batch=st.integers(1, 3),
        bound=st.integers(0, 3),
        ahead=st.integers(0, 3),
        policy=st.sampled_from(["wait", "drop"]),
        steps=st.none() | st.integers(1, 12),
    )
    def crash_and_restore(self, save_first, batch, bound, ahead, policy, steps):
        if save_first:
            self.save()
        saved, self.oracle, self.outcomes = copy.deepcopy(self.checkpoint)
        rules = self.module.Rules(batch, bound, ahead, policy, self.oracle.retries, steps)
        self.ledger = self.build(rules, saved, len(self.born))
        self.oracle.restart(batch, bound, ahead, policy == "wait", steps)
        self.held = [saved.version] * 3
        self.readmitted = len(self.oracle.leases)

    @rule(stopping=st.booleans())
    def choose_an_ending(self, stopping):
        self.stopping = stopping

    @invariant()
    def agrees_and_is_bounded(self):
        assert self.outcomes == self.oracle.outcomes
        assert len(self.oracle.leases) <= max(self.oracle.batch * (1 + self.oracle.ahead), self.readmitted)

    def running(self):
        return [key for key, lease in self.oracle.leases.items() if not lease["ready"]]

    def report(self, lease, kind):
        self.note(getattr(self.ledger, kind)(lease) or [])
        self.oracle.result(lease, kind)

    def teardown(self):
        """From any state the run can reach its end, and then each leased row has one outcome."""
        if not hasattr(self, "ledger"):
            return
        if not self.stopping:
            for _ in range(60):
                self.race_ahead(0, 0)
            assert self.ledger.done, "deadlock"
            assert self.oracle.started >= (self.oracle.steps or 99) or not self.oracle.fresh
        self.note(self.ledger.stop())
        self.oracle.stop()
        assert self.outcomes == self.oracle.outcomes
        assert len(self.outcomes) == self.ledger.rows_leased
