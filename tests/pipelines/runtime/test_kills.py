"""Signals and killed processes, on a real, embedded Ray."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from asyncrl import ConfigError, RunError
from asyncrl.actors import Map
from asyncrl.testing.fakes import ScriptedTrainer
from tests.helpers.ray_runs import assert_no_actor_is_left, assert_parity, processes, real
from tests.helpers.runs import audit, pipeline, read
from tests.helpers.tiny_models import GPU, load, plain_logprobs

pytestmark = pytest.mark.usefixtures("embedded_ray")


@pytest.mark.parametrize(
    ("title", "name"),
    [
        ("GeneratorActor", "generator"),
        ("StageActor", "stage"),
        ("BufferActor", "buffer"),
        ("BroadcasterActor", "broadcaster"),
        ("LearnerActor", r"learner\[1\]"),
    ],
)
def test_a_dead_actor_ends_the_run_with_its_name(tmp_path, title, name):
    driver = os.getpid()

    class Killer(ScriptedTrainer):
        steps = 0

        def optim_step(self, lr, max_grad_norm):
            self.steps += 1
            if self._rank == 0 and self.steps == 2:
                [victim] = (p for p in processes(title, driver) if p.pid != os.getpid())
                victim.kill()
            return 0.0

    graph = pipeline(1000, Map(lambda group: group, name="stage"), learner={"trainer": Killer, "ranks": 2})
    with pytest.raises(RunError, match=f"^{name} died"):
        graph.run(out=tmp_path / "run", quiet=True, max_restarts=0)
    assert_no_actor_is_left()


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_a_signal_saves_settles_every_row_and_leaves_no_process(tmp_path, number):
    with start_run(tmp_path) as run:
        descendants = psutil.Process(run.pid).children(recursive=True)
        with pytest.raises(ConfigError, match="another run is writing"):
            pipeline(9999).run(out=tmp_path)
        os.killpg(run.pid, number) if number == signal.SIGINT else run.send_signal(
            number
        )  # as a terminal does
        run.communicate()
    assert run.returncode in (-number, 128 + number)
    assert survivors(descendants) == []
    audit(tmp_path)
    assert any(line["outcome"] == "unused" for line in read(tmp_path, "groups"))
    steps = len(read(tmp_path, "metrics"))
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == [f"step-{steps:06}"]

    pipeline(9999).run(steps=steps + 10, epochs=1, out=tmp_path, quiet=True)
    audit(tmp_path)
    assert sorted(line["row"] for line in read(tmp_path, "groups")) == list(range(2 * steps + 20))


@pytest.mark.slow
def test_a_second_ctrl_c_ends_the_run_at_once(tmp_path):
    with start_run(tmp_path, step_seconds=5, until="step 1") as run:
        descendants = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(signal.SIGINT)
        next(line for line in run.stdout if "saving and stopping" in line)
        run.send_signal(signal.SIGINT)
        assert run.wait() == 130
    assert survivors(descendants) == []
    assert not list(tmp_path.glob("checkpoints/step-*"))


def start_run(out, step_seconds=0.2, until="step 3"):
    code = "from tests.helpers.runs import pipeline\n"
    code += f"pipeline(9999, step_seconds={step_seconds}).run(out={str(out)!r})"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    run = subprocess.Popen([sys.executable, "-c", code], text=True, start_new_session=True, **pipes)
    next(line for line in run.stdout if line.startswith(until))
    return run


def survivors(descendants):
    return [p for p in psutil.wait_procs(descendants, timeout=15)[1] if p.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("moment", ["__init__", "forward_backward", "save"])
def test_a_signal_at_any_moment_leaves_no_process_and_spares_other_runs(tmp_path, moment, number):
    code = f"""
import os, sys, time
from asyncrl import SingleTurn
from asyncrl.testing.fakes import ScriptedTrainer
from tests.helpers.runs import pipeline

def slowly(self, *arguments):
    os.close(os.open({str(tmp_path / "now")!r}, os.O_CREAT))
    time.sleep(2)
    return ScriptedTrainer.{moment}(self, *arguments)

learner = dict(trainer=type("Slow", (ScriptedTrainer,), dict({moment}=slowly)), checkpoint_every=1)
env = SingleTurn(lambda completion, row: sum(completion.encode()))
pipeline(99, env=env, learner=learner).run(out={str(tmp_path / "run")!r})
"""
    with subprocess.Popen([sys.executable, "-c", code]) as run:
        while not (tmp_path / "now").exists():
            assert run.poll() is None
            time.sleep(0.05)
        descendants = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(number)
    assert run.returncode in (-number, 128 + number)
    assert survivors(descendants) == []
    pipeline(99).run(out=tmp_path / "run", quiet=True)  # on the Ray that this process had all along
    assert sorted(line["row"] for line in read(tmp_path / "run", "groups")) == list(range(99))


def test_killed_processes_cost_no_row():
    done = subprocess.run(
        [sys.executable, "benchmarks/chaos.py", "--kills", "4"], stdout=subprocess.PIPE, text=True
    )
    assert done.returncode == 0
    assert json.loads(done.stdout.splitlines()[-1])["kills"] == 4


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.parametrize("title", ["VLLM::EngineCore", "GeneratorActor"])
def test_a_killed_vllm_engine_is_replaced_and_agrees_with_the_learner(tiny, tmp_path, capsys, title):
    driver, marker = os.getpid(), tmp_path / "killed"

    def kill_once(group):
        if group.row["n"] == 4 and not marker.exists():
            marker.write_text(json.dumps([process.pid for process in processes("VLLM::", driver)]))
            processes(title, driver)[0].kill()
        return group

    graph = real(tiny, max_staleness=0, generator={"engine": "vllm", "replicas": 1}, stages=[Map(kill_once)])
    assert_parity(graph.run(steps=4, out=tmp_path / "run"))
    assert "Replacing generator" in capsys.readouterr().err
    assert read(tmp_path / "run", "groups")[-1]["generator"] == 1
    first_engine = [psutil.Process(pid) for pid in json.loads(marker.read_text()) if psutil.pid_exists(pid)]
    assert survivors(first_engine) == []
    assert_no_actor_is_left()


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="two ranks need two GPUs")
def test_a_dead_rank_restarts_the_run_and_it_resumes_on_fewer_ranks(tiny, tmp_path):
    driver, marker = os.getpid(), tmp_path / "killed"

    def kill_once(group):
        if group.row["n"] == 4 and not marker.exists():
            marker.touch()
            processes("LearnerActor", driver)[-1].kill()
        return group

    learner = {"ranks": 2, "checkpoint_every": 1}
    real(tiny, max_staleness=0, learner=learner, stages=[Map(kill_once)]).run(steps=3, out=tmp_path / "run")
    resumed = real(tiny, max_staleness=0).run(steps=4, out=tmp_path / "run")
    assert_parity(resumed)
    straight = real(tiny, max_staleness=0).run(steps=4, out=tmp_path / "straight")
    first, second = (plain_logprobs(load(result.model), range(5, 40)) for result in (resumed, straight))
    assert (first - second).abs().max() < 1e-2
