"""Signals to a whole job, and processes that are stopped, on a real, embedded Ray."""

import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.helpers.ray_runs import processes
from tests.helpers.runs import audit, read
from tests.pipelines.runtime.test_kills import survivors

SCRIPT = """
import subprocess
from asyncrl import SingleTurn
from asyncrl.actors import Map
from tests.helpers.runs import pipeline

def stage(group):
    child = subprocess.Popen(["sleep", "1000"])  # users' code can still terminate what it starts
    child.terminate()
    child.wait()
    return group

env = SingleTurn(lambda completion, row: sum(completion.encode()))
learner = dict(ranks={ranks}, checkpoint_every={every})
graph = pipeline({rows}, Map(stage), env=env, step_seconds=0.2, learner=learner, retries=0)
graph.run(out={out!r}, **{limits!r})
"""


@contextmanager
def started(out, *, rows=9999, ranks=1, every=1000, **limits):
    code = SCRIPT.format(out=str(out), rows=rows, ranks=ranks, every=every, limits=limits)
    run = psutil.Popen(
        [sys.executable, "-c", code], text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    try:
        until(run, "step 3")
        descendants = run.children(recursive=True)
        yield run
        assert survivors(descendants) == []
        audit(out)
    finally:
        send(signal.SIGKILL, [run])


def until(run, start):
    return next(line for line in run.stdout if line.startswith(start))


def send(number, victims):
    for victim in victims:
        with suppress(psutil.NoSuchProcess):
            victim.send_signal(number)


def assert_saved_its_last_step(out):
    assert max(out.glob("checkpoints/*")).name == f"step-{len(read(out, 'metrics')):06}"
    assert {line["outcome"] for line in read(out, "groups")} <= {"trained", "unused"}


def test_signals_to_every_process_save_and_then_stop_the_run(tmp_path):
    with started(tmp_path) as run:
        everyone = [*run.children(recursive=True), run]
        send(signal.SIGUSR1, everyone)
        step = int(until(run, "saved step").split()[2].strip(","))
        assert (tmp_path / f"checkpoints/step-{step:06}").exists()
        until(run, f"step {step + 3}")
        send(signal.SIGTERM, [*everyone, run])  # a wrapper passes its own on
        output = run.communicate()[0]
    assert run.returncode == 143, output
    assert_saved_its_last_step(tmp_path)


@pytest.mark.slow
def test_a_run_saves_and_exits_at_its_time_limit(tmp_path):
    with started(tmp_path, time_limit=70) as run:
        assert "to keep within the time limit" in run.communicate()[0]
    assert run.returncode == 124
    assert_saved_its_last_step(tmp_path)


def test_a_stopped_generator_is_killed_and_replaced(tmp_path):
    with started(tmp_path, rows=30, freeze_timeout=3) as run:
        send(signal.SIGSTOP, processes("GeneratorActor", run.pid))
        assert "generator froze: its process is stopped" in run.communicate()[0]
    assert run.returncode == 0


@pytest.mark.slow
def test_any_other_stopped_actor_is_named_and_the_run_goes_on(tmp_path):
    with started(tmp_path, rows=100, ranks=2, every=2, freeze_timeout=3) as run:
        for name in ("stage", "learner", "buffer", "broadcaster"):
            send(signal.SIGSTOP, processes(f"{name.title()}Actor", run.pid)[-1:])
            assert "froze: its process is stopped" in until(run, f"warning: {name}")
            until(run, "step")
        run.communicate()
    assert run.returncode == 0
    assert sorted(line["row"] for line in read(tmp_path, "groups")) == list(range(100))


@pytest.mark.slow
def test_a_stop_with_a_stopped_rank_ends_at_its_deadline(tmp_path):
    with started(tmp_path, ranks=2, stop_timeout=3) as run:
        send(signal.SIGSTOP, processes("LearnerActor", run.pid)[-1:])
        run.terminate()
        output = run.communicate()[0]
    assert "had not saved 3 s after it was told to stop" in output
    assert "] does not answer" in output
