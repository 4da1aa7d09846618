from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from asyncrl.scheduling.liveness import SLOWDOWN, RestartBudget, Silence


@given(st.lists(st.integers(0, 50), min_size=1, max_size=30), st.integers(0, 4))
def test_the_budget_is_spent_only_by_failures_within_one_window(pauses, limit):
    budget, times = RestartBudget(limit, 60), []
    for step, pause in enumerate(pauses):
        budget.reached(step)
        times.append(now := sum(pauses[:step]) + pause)
        allowed = sum(now - each < 60 for each in times) <= limit
        assert bool(budget.count("a cause", now)) == allowed == (budget.why_spent(now) is None)


def test_failures_hours_apart_count_while_the_run_gets_no_further():
    budget = RestartBudget(2, 60)
    for hour in range(3):
        budget.reached(7)
        budget.count(f"cause {hour}", 3600 * hour)
    assert budget.why_spent(10**6).startswith("cause 0")
    budget.reached(8)
    assert budget.why_spent(10**6) is None


def test_work_that_has_been_slow_may_be_slower_and_idle_time_is_no_silence():
    silence = Silence()
    silence.check(1000)
    assert not silence.exceeds(90)
    with suppress(ValueError), silence.waiting():
        silence.check(80)
        raise ValueError("an error is an answer too")
    silence.check(5)
    with silence.waiting():
        silence.check(SLOWDOWN * 80 - 1)
        assert not silence.exceeds(90)
        silence.check(1)
        assert silence.exceeds(90)
