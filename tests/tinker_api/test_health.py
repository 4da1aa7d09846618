"""`healthz` while actors die, freeze and are replaced."""

import asyncio
import subprocess
import sys
import threading
import time

import psutil
import pytest

from asyncrl.actors.tinker import TinkerEngineActor, TinkerTrainerActor
from asyncrl.pipelines.runtime import tinker_backend, tinker_health
from tests.helpers.tinker_server import HEALTHY, TEXT, datum, health, sample, serving, snapshot, step, tinker
from tests.tinker_api.test_server import command

KINDS = {"learner": TinkerTrainerActor, "engine": TinkerEngineActor}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(tinker_backend, "REPAIR_SECONDS", 0.02)
    monkeypatch.setattr(tinker_health, "ANSWER_SECONDS", 0.1)


def until(condition):
    while not condition():
        time.sleep(0.02)


def until_healthy(url):
    until(lambda: health(url) == HEALTHY)


def fault(url):
    status, answer = health(url)
    assert (status, answer["status"]) == (503, "unhealthy")
    return answer["detail"]


def silence(proxy):
    """From now on it answers no call, as a stopped process would not."""

    async def never(*_):
        await asyncio.Future()

    for name in "fault", "check_work", "compute", "sample":
        setattr(proxy.actor, name, never)


@pytest.mark.parametrize("take_turns", ["never", "always"])
def test_a_dead_actor_is_reported_and_replaced_with_no_call(tiny, tmp_path, monkeypatch, take_turns):
    with serving(tiny(), tmp_path, take_turns=take_turns) as server:
        assert health(server.url) == HEALTHY
        for name, kind in KINDS.items():
            gate, begin = asyncio.Event(), kind.begin

            async def held_back(*arguments, gate=gate, begin=begin):
                await gate.wait()
                return await begin(*arguments)

            monkeypatch.setattr(kind, "begin", held_back)
            server.do(server.actor(kind).die)
            assert fault(server.url) == f"the {name} failed: PeerLost: it was killed"
            server.do(gate.set)
            until_healthy(server.url)
        step(trainer := server.trainer(), [datum(TEXT)])
        assert sample(snapshot(trainer))
        assert len(server.warnings) == 2


def test_a_server_that_has_given_up_says_so_until_its_failures_are_old(tiny, tmp_path):
    with serving(tiny(), tmp_path, max_restarts=0) as server:
        sampler = snapshot(server.trainer())
        server.do(server.actor(TinkerEngineActor).die)
        with pytest.raises(tinker.RequestFailedError, match="it was killed"):
            sample(sampler)
        assert "it is not replaced for now: the engine failed" in fault(server.url)
        server.service._backend._pool.budget._window = 0
        until_healthy(server.url)
        assert sample(sampler)


def test_a_busy_actor_is_healthy_and_a_frozen_one_is_reported_and_replaced(tiny, tmp_path):
    with serving(tiny(), tmp_path, freeze_timeout=0.9) as server:
        trainer, stopped, gate = server.trainer(), [], threading.Event()
        sampler, learner = snapshot(trainer), server.actor(TinkerTrainerActor)

        async def is_stopped(actor):
            return actor in stopped

        server.is_stopped = is_stopped
        learner._thread.submit(gate.wait)
        slow = trainer.forward_backward([datum(TEXT)], "cross_entropy")
        answer = health(server.url)
        gate.set()
        assert answer == HEALTHY
        slow.result()

        silence(learner)
        waiting = trainer.forward_backward([datum(TEXT)], "cross_entropy")
        until(lambda: health(server.url) != HEALTHY)
        assert "the learner failed: it has not answered" in fault(server.url)
        stopped.append(learner)
        with pytest.raises(tinker.RequestFailedError, match="the learner failed: it froze: its process is"):
            waiting.result()

        stopped.append(engine := server.actor(TinkerEngineActor))
        silence(engine)
        assert sample(sampler)
        assert any("the engine failed: it froze" in each for each in server.warnings)
        until_healthy(server.url)
        step(server.trainer(), [datum(TEXT)])


def test_an_idle_engine_with_a_stopped_process_counts_as_frozen():
    actor = TinkerEngineActor(None)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        try:
            assert asyncio.run(actor.fault()) is None
            (process := psutil.Process(child.pid)).suspend()
            until(lambda: process.status() == psutil.STATUS_STOPPED)
            assert (cause := asyncio.run(actor.fault()))
            assert [asyncio.run(actor.check_work(5, 10)) for _ in range(2)] == [None, cause]
        finally:
            child.kill()


def find(title):
    """Among the processes that this test has started."""
    family = psutil.Process().children(recursive=True)
    alive = (each for each in family if each.status() != psutil.STATUS_ZOMBIE)
    return max((each for each in alive if title in " ".join(each.cmdline())), key=lambda each: each.pid)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "inner"),
    [
        ("--engine transformers --learners 2", "ray::TinkerEngineActor"),
        pytest.param("--engine vllm --generators 1", "VLLM::EngineCore", marks=pytest.mark.vllm),
    ],
    ids=["transformers", "vllm"],
)
def test_real_processes_that_are_stopped_or_killed(tiny, tmp_path, flags, inner):
    with (
        command(tiny(), tmp_path, *flags.split(), "--freeze-timeout", "12") as given,
        tinker.ServiceClient(base_url=(url := given["TINKER_BASE_URL"]), api_key="tml-test") as client,
    ):
        trainer = client.create_lora_training_client(tiny(), rank=4).result()
        step(trainer, [datum(TEXT)], lr=1e30)
        for _ in range(6):
            with pytest.raises(tinker.RequestFailedError, match="the adapter has diverged"):
                sample(snapshot(trainer))
        assert health(url) == HEALTHY

        (learner := find("ray::TinkerTrainerActor")).suspend()
        assert "its process is stopped" in fault(url)
        with pytest.raises(tinker.RequestFailedError, match="the learner failed: it froze"):
            step(trainer, [datum(TEXT)])
        until_healthy(url)

        (engine := find(inner)).suspend()
        assert "is stopped" in fault(url)
        until_healthy(url)
        assert not psutil.wait_procs([learner, engine], timeout=60)[1]

        find("ray::TinkerTrainerActor").kill()
        until(lambda: health(url) != HEALTHY)
        until_healthy(url)
        step(trainer := client.create_lora_training_client(tiny(), rank=4).result(), [datum(TEXT)])
        assert sample(snapshot(trainer))
