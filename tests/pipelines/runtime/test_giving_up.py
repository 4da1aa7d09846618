"""When a run gives up or runs out of time, and what it saves first. All durations are simulated."""

import asyncio
import time

import pytest

from asyncrl import RunError, SingleTurn
from asyncrl.actors import Map
from asyncrl.pipelines import launch
from tests.helpers.clock import spend
from tests.helpers.runs import LongRun, audit, pipeline, read, varied

pytestmark = pytest.mark.usefixtures("simulated_clock")


def saved(out):
    return [int(path.name[5:]) for path in sorted(out.glob("checkpoints/*"))]


async def kill_generators(run, count, seconds_apart):
    task = await run.reach(0)
    for _ in range(count):
        await spend(seconds_apart)
        run.actor_set.actors["generator"].die()
    await task


async def test_deaths_that_are_far_apart_never_end_a_run(tmp_path):
    run = LongRun(pipeline(40, step_seconds=20), tmp_path, max_restarts=1, restart_window=40)
    await kill_generators(run, 7, 45)
    assert len(run.warnings) == 7
    assert run.outcomes == {"trained": 40}


@pytest.mark.parametrize("take_turns", [False, True])
async def test_a_run_that_has_had_too_many_restarts_saves_first(tmp_path, take_turns):
    graph = pipeline(40, step_seconds=20, learner={"take_turns": take_turns})
    run = LongRun(graph, tmp_path, max_restarts=1)
    with pytest.raises(RunError, match="Given up after 1 restarts"):
        await kill_generators(run, 2, 45)
    assert saved(tmp_path) == [len(run.metrics)] != [0]
    assert not (tmp_path / "model").exists()
    assert (await LongRun(graph, tmp_path)).outcomes == {"trained": 40}


async def test_a_stalled_run_saves_first(tmp_path):
    async def stuck(group):
        await asyncio.sleep(500 * (group.row["n"] == 6))
        return group

    with pytest.raises(RunError, match="nothing has moved"):
        await LongRun(pipeline(40, Map(stuck), max_staleness=0), tmp_path, stall_timeout=60)
    assert saved(tmp_path) == [3]


@pytest.mark.parametrize("pace", [{"max_staleness": 0}, {"max_staleness": 2, "step_seconds": 200}])
async def test_a_run_whose_reward_breaks_saves_its_steps_and_tries_the_failed_rows_again(tmp_path, pace):
    async def breaking(completion, row):
        return await varied(completion, row) if row["n"] < 6 else 1 / 0

    with pytest.raises(RunError, match="ZeroDivisionError"):
        await LongRun(pipeline(200, env=SingleTurn(breaking), **pace), tmp_path)
    [step] = saved(tmp_path)
    assert step == len(read(tmp_path, "metrics"))
    run = await LongRun(pipeline(200, max_staleness=0), tmp_path)
    assert f"resuming from step {step}" in run.said
    assert run.outcomes == {"trained": 200}


async def test_a_generator_that_dies_in_a_stop_is_not_replaced(tmp_path):
    run = LongRun(pipeline(40, step_seconds=1), tmp_path)
    task = await run.reach(3)
    run.supervisor.stop.set()
    run.actor_set.actors["generator"].die()
    await task
    assert run.warnings == []
    assert saved(tmp_path) == [len(run.metrics)]


async def test_a_stop_waits_for_a_step_that_is_as_slow_as_usual(tmp_path):
    run = LongRun(pipeline(40, step_seconds=20), tmp_path, stop_timeout=5)
    task = await run.reach(2)
    await spend(1)
    run.supervisor.stop.set()
    await task
    assert saved(tmp_path) == [3]


async def test_a_run_saves_on_request_and_goes_on(tmp_path):
    run = LongRun(pipeline(20, step_seconds=1), tmp_path)
    task = await run.reach(3)
    await spend(0.5)
    run.supervisor.requests.save.set()
    await task
    assert "saved step 4, as asked" in run.said
    assert saved(tmp_path) == [4, 10]
    (tmp_path / "checkpoints/step-000010").rename(tmp_path / "lost")
    assert (await LongRun(pipeline(20), tmp_path)).outcomes == {"trained": 20}


async def test_a_run_has_saved_before_its_time_limit(tmp_path):
    run, began = LongRun(pipeline(200, step_seconds=100), tmp_path, time_limit=1000), time.monotonic()
    with run.folder.locked():
        assert await launch._until_stopped(run.supervisor, run, began) == 124
    assert 700 < time.monotonic() - began < 1000
    assert saved(tmp_path) == [len(run.metrics)]
    assert "finished" not in run.folder.record()
    audit(tmp_path)
