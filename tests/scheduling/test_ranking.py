import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl import ConfigError, Evaluation
from asyncrl.config.job import Job
from asyncrl.scheduling.evaluation import missed
from asyncrl.scheduling.ranking import Criterion, Ranking, best_of, criterion_of, worth_keeping

EVALUATIONS = [Evaluation([{}], "first"), Evaluation([{}], "gym:sums", group_size=6)]


def line(version, value, name="first"):
    return {"name": name, "version": version, "rows": 1, "reward_mean": value}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("first", "reward_mean", False)),
        ({"best_metric": "length_mean"}, ("first", "length_mean", True)),
        ({"best_metric": "length_mean", "best_mode": "max"}, ("first", "length_mean", False)),
        ({"best_metric": "gym:sums:pass@4"}, ("gym:sums", "pass@4", False)),
        ({"best_metric": "gym:sums:"}, ("gym:sums", "reward_mean", False)),
        ({"best_metric": "info/errors", "best_mode": "min"}, ("first", "info/errors", True)),
    ],
)
def test_the_criterion(settings, expected):
    assert criterion_of(Job(**settings), EVALUATIONS) == Criterion(*expected)


@pytest.mark.parametrize(
    ("metric", "cause"),
    [
        ("second:accuracy", "names the evaluation 'second'; there is first, gym:sums"),
        ("acuracy", "first has no 'acuracy'; it has reward_mean, accuracy"),
        ("gym:sums:pass@3", "pass@2, pass@4, pass@6"),
    ],
)
def test_a_metric_that_no_evaluation_has_is_refused(metric, cause):
    with pytest.raises(ConfigError, match=cause):
        criterion_of(Job(best_metric=metric), EVALUATIONS)


def test_only_results_of_the_chosen_evaluation_use_up_patience():
    lines = [
        line(0, 0.9),
        line(2, 0.5),
        line(2, 1.0, "other"),
        missed("first", 4),
        line(6, math.nan),
        line(8, 0.5),
    ]
    ranking = Ranking(Criterion("first", "reward_mean"), 2, 2, lines)
    assert ranking.reason_to_stop is None
    ranking.add(line(10, 0.4))
    assert (
        ranking.reason_to_stop
        == "2 evaluations in a row did not improve on first's reward_mean of 0.5 at step 2"
    )


@given(st.lists(st.integers(0, 4)), st.booleans(), st.sets(st.integers(0, 12)), st.integers(1, 4))
def test_what_is_kept_holds_the_best_at_every_checkpoint(values, lower, checkpoints, patience):
    ranking, held = Ranking(Criterion("first", "reward_mean", lower), patience), {0}

    def best_up_to(version):
        some = values[: version + 1]
        return some.index(min(some) if lower else max(some))

    for version, value in enumerate(values):
        held.add(version + 1)  # exported while this one is evaluated
        ranking.add(line(version, value))
        saved = {each for each in checkpoints if each <= version}
        bests, undecided = worth_keeping(ranking.standings(is_final=False), held, saved)
        held = {each.version for each in bests} | undecided
        assert held == {*map(best_up_to, saved | {version}), version + 1}
        assert bests[-1] == best_of(ranking.scores)
        assert bool(ranking.reason_to_stop) == (version - best_up_to(version) >= patience)
