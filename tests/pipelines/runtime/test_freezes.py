"""Frozen work and slow work, with the default limits and simulated time."""

import asyncio
import signal
import subprocess
import time

import pytest

from asyncrl import RunError
from asyncrl.actors import Map
from asyncrl.testing.fakes import ScriptedEngine
from tests.helpers.clock import spend
from tests.helpers.runs import LongRun, engine, pipeline

pytestmark = pytest.mark.usefixtures("simulated_clock")


class FreezingRun(LongRun):
    """`freeze` has an actor answer no more calls, as SIGSTOP does. `stopped` is what its host then sees."""

    frozen, stopped, warned_at = None, True, None

    def freeze(self, name):
        async def never(*_):
            await asyncio.Future()

        self.frozen = self.actor_set.actors[name]
        for method in dir(self.frozen.actor):
            if asyncio.iscoroutinefunction(getattr(type(self.frozen.actor), method, None)):
                setattr(self.frozen.actor, method, never)
        if hasattr(self.frozen.actor, "_router"):
            self.frozen.actor._router.send = never

    async def is_stopped(self, actor):
        return self.stopped and actor is self.frozen

    def warn(self, text):
        self.warned_at = self.warned_at or time.monotonic()
        super().warn(text)


async def relay(group):
    return group


def graph(**settings):
    learner = {"ranks": 2, "checkpoint_every": 2} | settings.pop("learner", {})
    return pipeline(24, Map(relay), step_seconds=1, retries=0, learner=learner, **settings)


@pytest.mark.parametrize("name", ["generator", "relay", "learner[0]", "learner[1]", "buffer", "broadcaster"])
async def test_a_frozen_actor_is_named_within_two_minutes_and_no_row_is_lost(tmp_path, name):
    run = FreezingRun(graph(), tmp_path, max_restarts=1)
    task = await run.reach(3)
    run.freeze(name)
    began = time.monotonic()
    await task
    [warning] = run.warnings
    assert warning.startswith(f"{name} froze: its process is stopped")
    assert ("Replacing" if name in ("generator", "relay") else "from the last checkpoint") in warning
    assert run.warned_at - began < 120
    assert run.outcomes == {"trained": 24}


async def test_a_blocked_event_loop_is_warned_of_and_has_until_its_nodes_timeout(tmp_path):
    run = FreezingRun(graph(), tmp_path, max_restarts=1)
    run.stopped = False
    task = await run.reach(8)
    run.freeze("relay")
    await task
    assert "a Map's event loop has been blocked for 90 s" in run.warnings[0]
    assert run.warnings[1].startswith("relay froze: its event loop has been blocked for 600 s")
    assert run.outcomes == {"trained": 24}


@pytest.mark.parametrize(("method", "cause"), [("sample", "made no token"), ("load_weights", "not loaded")])
@pytest.mark.parametrize("bound", [0, 2])
async def test_an_engine_that_answers_and_does_nothing_is_replaced(tmp_path, method, cause, bound):
    hung_at = []

    async def hang(self, argument):
        if self.version >= 3 and not run.warnings:
            hung_at.append(time.monotonic())
            await asyncio.Future()
        return await getattr(ScriptedEngine, method)(self, argument)

    hanging = type("Hanging", (ScriptedEngine,), {method: hang})
    run = FreezingRun(graph(generator={"engine": hanging}, max_staleness=bound), tmp_path, max_restarts=1)
    await run
    [warning] = run.warnings
    assert warning.startswith(f"generator froze: its engine has {cause}")
    assert run.warned_at - hung_at[0] < 120
    assert run.outcomes == {"trained": 24}


@pytest.fixture
def child():
    with subprocess.Popen(["sleep", "60"]) as process:
        yield process
        process.kill()


async def test_an_engine_that_was_slow_once_gets_no_longer_when_its_process_is_stopped(tmp_path, child):
    class Stopping(ScriptedEngine):
        async def sample(self, request):
            if self.version == 3 and not run.warnings:
                child.send_signal(signal.SIGSTOP)
                hung_at.append(time.monotonic())
                await asyncio.Future()
            await spend(80 * (self.version == 0))
            return await super().sample(request)

    hung_at = []
    run = FreezingRun(graph(generator={"engine": Stopping}, max_staleness=0), tmp_path, max_restarts=1)
    await run
    assert run.warned_at - hung_at[0] < 120


async def slow_stage(group):
    await spend(500 * (group.row["n"] == 5))
    return group


@pytest.mark.parametrize(
    "settings",
    [
        {"generator": engine(seconds=lambda _: 300)},
        {"generator": engine(seconds=lambda prompt: 1000 if prompt == "row 5" else 1)},
        {"generator": engine(seconds=lambda prompt: 1200 if prompt == "row 5" else 1, chunks=8)},
        {"generator": engine(load_seconds=200)},
        {"step_seconds": 1200},
        {"stages": [Map(slow_stage)]},
    ],
)
async def test_slow_work_is_left_alone(tmp_path, settings):
    stages = settings.get("stages", [])
    others = {name: value for name, value in settings.items() if name != "stages"}
    run = await LongRun(pipeline(8, *stages, max_staleness=0, **others), tmp_path)
    assert run.warnings == []
    assert run.outcomes == {"trained": 8}


@pytest.mark.parametrize("part", ["begin_save", "end_save"])
async def test_a_save_that_never_ends_restarts_the_run(tmp_path, part):
    run = LongRun(graph(learner={"ranks": 1}), tmp_path, max_restarts=1, stall_timeout=60)
    task = await run.reach(3)
    leader = run.actor_set.leader.actor
    leader._computing += part == "begin_save"  # which runs on the trainer's thread
    setattr(leader, part, lambda *_: asyncio.Event().wait())
    await task
    assert run.warnings[0].startswith("nothing has moved for 60 s")
    assert "resuming from step 2" in run.said


async def test_a_step_that_never_ends_restarts_the_run(tmp_path):
    run = LongRun(graph(learner={"ranks": 1}), tmp_path, max_restarts=1)
    task = await run.reach(6)
    await spend(0.5)
    run.actor_set.leader.actor._compute = lambda *_: asyncio.Future()
    await task
    assert run.warnings[0].startswith("learner froze: its step has not ended")
    assert "resuming from step 6" in run.said


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        (30, r"(?s)had not saved 30 s after.*learner\[1\] does not answer"),
        (900, r"not save: learner\[1\] froze"),
    ],
)
async def test_a_stop_has_a_deadline(tmp_path, limit, cause):
    run = FreezingRun(graph(learner={"checkpoint_every": 25}), tmp_path, stop_timeout=limit, max_restarts=5)
    task = await run.reach(3)
    run.freeze("learner[1]")
    run.supervisor.stop.set()
    with pytest.raises(RunError, match=cause):
        await task
