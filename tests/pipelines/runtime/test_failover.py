"""Actors that die, and runs in which nothing moves. All durations are simulated."""

import asyncio
import random
from collections import Counter

import pytest

from asyncrl import ConfigError, Evaluation, RunError, SingleTurn
from asyncrl.actors import Map
from asyncrl.models.hub import ModelShape
from asyncrl.pipelines import launch
from asyncrl.pipelines.cluster.placement import Hardware
from asyncrl.testing.fakes import ScriptedEngine
from tests.helpers.clock import spend, spend_in_thread
from tests.helpers.runs import Run, engine, pipeline, read, rows, varied


async def relay(group):
    await spend(0.003)
    return group


def busy(size=40, replicas=2, **settings):
    return pipeline(
        size,
        Map(relay, replicas=replicas),
        generator=engine(seconds=lambda _: 0.005, chunks=2) | {"replicas": replicas},
        learner={"checkpoint_every": 3, "ranks": 2},
        step_seconds=0.002,
        **{"max_staleness": 2, "retries": 0} | settings,
    )


@pytest.mark.parametrize("bound", [0, 2])
@pytest.mark.parametrize("name", ["generator", "generator[0]", "relay", "relay[1]"])
async def test_a_dead_generator_or_stage_is_replaced_and_training_goes_on(
    simulated_clock, tmp_path, name, bound
):
    run = Run(busy(replicas=1 + ("[" in name), max_staleness=bound), tmp_path, max_restarts=1)
    task = await run.reach(4)
    actor_set = run.actor_set
    actor_set.actors[name].die()
    await task
    assert run.actor_set is actor_set
    assert run.outcomes == {"trained": 40}
    assert [warning.split()[0] for warning in run.warnings] == [name]


@pytest.mark.parametrize("name", ["buffer", "broadcaster", "learner[0]", "learner[1]"])
async def test_any_other_death_restarts_the_run_from_its_checkpoint(simulated_clock, tmp_path, name):
    run = Run(busy(), tmp_path, max_restarts=1)
    task = await run.reach(5)
    first = run.metrics[0]
    run.actor_set.actors[name].die()
    await task
    assert run.outcomes == {"trained": 40}
    assert run.metrics[0] == first
    assert [warning.startswith(f"{name} died") for warning in run.warnings] == [True]


@pytest.mark.parametrize("seed", range(8))
async def test_random_deaths_of_generators_and_stages_cost_no_row_and_no_evaluation(
    simulated_clock, tmp_path, seed
):
    rng = random.Random(seed)
    graph = busy(60, max_staleness=rng.choice([0, 1, 3]), evaluations=[Evaluation(rows(30))])
    run = Run(graph, tmp_path, max_restarts=1000)
    task = await run.reach(0)
    while not task.done():
        await spend(0.01 + rng.random() * 0.03)
        if run.actor_set.buffer._open:
            run.actor_set.actors[rng.choice(["generator[0]", "generator[1]", "relay[0]", "relay[1]"])].die()
    await task
    assert run.warnings
    assert run.outcomes == {"trained": 60}
    assert [(line["version"], line["rows"]) for line in read(tmp_path, "evals")] == [(0, 30), (30, 30)]


async def test_the_others_train_on_while_a_replacement_starts(simulated_clock, tmp_path):
    versions = []  # the learner's, before and after the replacement's start

    class SlowToReturn(ScriptedEngine):
        def __init__(self, settings):
            super().__init__(settings)
            if run.warnings:
                versions.append(run.actor_set.leader._state.version)
                spend_in_thread(10)
                versions.append(run.actor_set.leader._state.version)

    run = Run(
        pipeline(40, generator={"engine": SlowToReturn, "replicas": 2}, step_seconds=1),
        tmp_path,
        max_restarts=1,
    )
    task = await run.reach(3)
    run.actor_set.actors["generator[1]"].die()
    await task
    before, after = versions
    assert before < 12 <= after
    assert Counter(line["generator"] for line in run.groups)[2] > 0


async def test_restarts_are_bounded_and_the_first_cause_is_reported(tmp_path):
    causes = iter(["the first cause", "a second", "a third"])

    class Fragile(ScriptedEngine):
        async def load_weights(self, weights):
            raise MemoryError(next(causes))

    with pytest.raises(RunError, match=r"(?s)^generator failed.*the first cause.*after 2 restarts.*a third"):
        await Run(pipeline(40, generator={"engine": Fragile}), tmp_path, max_restarts=2)


async def test_the_watchdog_says_who_waits_for_what(simulated_clock, tmp_path):
    async def stuck_judge(group):
        if group.row["n"] == 4:
            await asyncio.Future()
        return group

    with pytest.raises(RunError) as caught:
        await Run(pipeline(40, Map(stuck_judge), max_staleness=0), tmp_path, stall_timeout=1)
    for expected in (
        "nothing has moved for 1 s",
        "stuck_judge waits for 1 calls; its inbox holds 0 of 16",
        "waits for 1 more (train row 4)",
        "learner is at version 2 and waits for a batch",
        "generator holds version 2 and waits for a lease",
        "broadcaster waits for version 3",
        "in stuck_judge",
    ):
        assert expected in str(caught.value)


async def test_the_watchdog_leaves_a_slow_run_alone(simulated_clock, tmp_path):
    run = await Run(pipeline(20, env=SingleTurn(varied), step_seconds=0.25), tmp_path, stall_timeout=2)
    assert len(run.metrics) == 10


async def test_a_learner_that_does_not_see_the_folder_says_so(tmp_path):
    with pytest.raises(RunError, match=r"does not see .* shared storage"):
        await Run(pipeline(4), tmp_path / "elsewhere").supervisor.run()


def test_placement_waits_for_late_nodes_and_then_gives_up(monkeypatch, tmp_path):
    graph = pipeline(4, learner={"ranks": 2}, generator={"replicas": 2})
    shape, listener = ModelShape(2, 64, 128, 32, 320, 10**5), Run(graph, tmp_path)
    counts = iter([2, 2, 3, 4, 2])
    monkeypatch.setattr(launch.ray_cluster, "survey", lambda: Hardware(8, next(counts), 80 << 30))
    asked = []
    monkeypatch.setattr(launch.nodes, "wait_for_gpus", lambda *bundles: asked.append(bundles[:3]))
    assert launch._wait_for_placement(graph._graph, shape, 60, listener).generators == 2
    assert [warning.partition("Ray has ")[2][0] for warning in listener.warnings] == ["2", "3"]
    assert asked == [([1, 1], [1, 1], seen) for seen in (2, 2, 3)]
    with pytest.raises(ConfigError, match="needs 4 GPUs"):
        launch._wait_for_placement(graph._graph, shape, 0, listener)
