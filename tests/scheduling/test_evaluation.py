"""Evaluation during training. The reward is the version that sampled, so a result shows its true version."""

import asyncio
import math

import pytest

from asyncrl import Evaluation, SingleTurn
from asyncrl.actors import Map
from asyncrl.scheduling.evaluation import EvalRun
from asyncrl.wire import SequenceSummary, TrajectorySummary
from tests.helpers.runs import Run, crash_at, engine, pipeline, read, rows


def by_version(group):
    """As a stage, which evaluations pass through too."""
    if group.lease.evaluation:
        assert {version for t in group.trajectories for version, _ in t.versions} == {group.lease.version}
    return group.scored([trajectory.versions[0][0] for trajectory in group.trajectories])


def graph(generators, seconds=0.02, every=3, **settings):
    held_out = Evaluation([{"prompt": "held out"}] * 7, every=every)
    slow = engine(
        seconds=lambda prompt: seconds if prompt == "held out" else 0.001, chunks=4, load_seconds=0.002
    )
    settings |= {"generator": slow | {"replicas": generators}, "evaluations": [held_out], "retries": 0}
    return pipeline(200, Map(by_version), env=SingleTurn(), max_staleness=2, step_seconds=0.005, **settings)


def results(out):
    return [(line["version"], line["rows"], line["reward_mean"]) for line in read(out, "evals")]


@pytest.mark.parametrize("generators", [1, 2, 3])
async def test_each_result_comes_from_the_version_that_it_names(tmp_path, generators):
    run = await Run(graph(generators), tmp_path, steps=10)
    assert results(tmp_path) == [(version, 7, version) for version in (0, 3, 6, 9, 10)]
    assert len(run.actor_set.leader._snapshots) <= 3


@pytest.mark.parametrize(("generators", "reached"), [(1, 3), (2, 5)])
async def test_training_goes_on_only_if_a_generator_is_free(tmp_path, generators, reached):
    async def hold(group):
        """Evaluation of version 3 lasts until training has gone as far as it can."""
        if group.lease.version == 3 and group.lease.index == 0:
            while run.actor_set.leader._state.version < reached:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.2)
            seen.append(run.actor_set.leader._state.version)
        return by_version(group)

    seen, evaluations = [], [Evaluation(rows(3), every=3)]
    settings = {"generator": {"replicas": generators}, "evaluations": evaluations, "max_staleness": 2}
    run = Run(pipeline(200, Map(hold), env=SingleTurn(), **settings), tmp_path, steps=7)
    await run
    assert seen == [reached]
    assert results(tmp_path) == [(version, 3, version) for version in (0, 3, 6, 7)]


@pytest.mark.parametrize("generators", [1, 2])
async def test_an_evaluation_whose_generator_dies_goes_on_at_its_version(tmp_path, generators):
    run = Run(graph(generators, seconds=0.1), tmp_path, steps=7, max_restarts=1)
    task = await run.reach(3)
    await asyncio.sleep(0.05)
    run.actor_set.actors["generator[1]" if generators > 1 else "generator"].die()
    await task
    assert results(tmp_path) == [(version, 7, version) for version in (0, 3, 6, 7)]
    assert "Replacing generator" in run.warnings[0]


@pytest.mark.parametrize(("every", "third"), [(3, (3, 7, 3)), (4, (3, 0, None))], ids=["again", "missed"])
async def test_an_interrupted_evaluation_runs_on_its_own_version_or_is_missed(tmp_path, every, third):
    learner = {"checkpoint_every": every}
    await crash_at(Run(graph(2, seconds=0.3, learner=learner), tmp_path, steps=7), 5)
    assert results(tmp_path) == [(0, 7, 0)]
    await Run(graph(2, learner=learner), tmp_path, steps=7)
    assert results(tmp_path) == [(0, 7, 0), third, (6, 7, 6), (7, 7, 7)]


def test_accuracy_pass_at_k_and_the_standard_error():
    eval_run = EvalRun(Evaluation(rows(3), group_size=4), 0, retries=0)
    for row, rewards in enumerate([[1, 0, 0, 0], [0, 0, 0, 0], [1, 1, 0, 0]]):
        eval_run.add(
            row,
            [TrajectorySummary((SequenceSummary(((0, 1),), "stop"),), "", each, {}, {}) for each in rewards],
        )
    expected = {
        "accuracy": 0.25,
        "pass@2": (1 / 2 + 5 / 6) / 3,
        "pass@4": 2 / 3,
        "reward_stderr": 0.25 / math.sqrt(3),
    }
    assert {name: eval_run.result()[name] for name in expected} == pytest.approx(expected)
