"""What a reward, a tool or an actor starts ends with it."""

import inspect
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from asyncrl.actors.base import Actor
from asyncrl.utils.process_pool import ProcessPool
from asyncrl.utils.worker_process import WorkerError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="some of these escape on other systems")


def start_every_kind():
    """A child, one in its own session, one with no environment too, a daemon and a fork."""
    ways = [{}, {"start_new_session": True}, {"start_new_session": True, "env": {}}]
    pids = [subprocess.Popen(["sleep", "100"], **way).pid for way in ways]
    pids.append(int(subprocess.check_output("setsid env -i sleep 100 >/dev/null & echo $!", shell=True)))
    if not (forked := os.fork()):
        os.setsid()
        time.sleep(100)
        os._exit(0)
    return [*pids, forked]


def start_and_hold_the_gil():
    print(os.getpid(), *start_every_kind(), flush=True)
    eval("9**9**9**9")


PRELUDE = f"""
import asyncio, os, signal, subprocess, time
from asyncrl.utils.descendants import end_descendants_with_this_process
from asyncrl.utils.process_pool import ProcessPool
{"".join(map(inspect.getsource, (start_every_kind, start_and_hold_the_gil)))}
"""
IN_A_WORKER = "asyncio.run(ProcessPool(start_and_hold_the_gil, 1).call(seconds=100))"
IN_AN_ACTOR = "end_descendants_with_this_process(); start_and_hold_the_gil()"


@contextmanager
def owner_of(code, **options):
    """Yields a process that runs `code`, and the processes whose pids it prints."""
    command, started = [sys.executable, "-c", PRELUDE + code], []
    with psutil.Popen(command, stdout=subprocess.PIPE, start_new_session=True, **options) as owner:
        try:
            started = [psutil.Process(int(pid)) for pid in owner.stdout.readline().split()]
            assert started
            yield owner, started
        finally:
            for process in (owner, *started):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def watcher_of(owner):
    def watches(command):
        return command[-2:-1] == [str(owner.pid)] and command[-3].endswith("descendants.py")

    [watcher] = (p for p in psutil.process_iter(["cmdline"]) if watches(p.info["cmdline"] or []))
    return watcher


def running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def all_gone(processes):
    deadline = time.monotonic() + 30
    while any(map(running, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(running, processes))


@pytest.mark.parametrize("code", [IN_A_WORKER, IN_AN_ACTOR], ids=["worker", "actor"])
def test_subprocesses_end_when_their_owner_is_killed_and_no_others_do(code):
    with owner_of(code) as (owner, started), owner_of(code) as (_, others):
        watcher = watcher_of(owner)
        owner.kill()
        assert all_gone([*started, watcher])
        assert all(map(running, others))


def test_they_end_when_the_owners_children_and_group_are_killed_first_as_ray_does():
    with owner_of(IN_A_WORKER) as (owner, started):
        owner.suspend()
        for child in owner.children():
            child.kill()
        os.killpg(owner.pid, signal.SIGKILL)
        assert all_gone(started)


def test_signals_to_the_whole_job_do_not_stop_the_clean_up():
    with owner_of(IN_A_WORKER) as (owner, started):
        watcher = watcher_of(owner)
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP):
            watcher.send_signal(number)
        owner.kill()
        assert all_gone([*started, watcher])


@pytest.mark.parametrize(
    "code",
    [
        IN_AN_ACTOR,
        f"signal.signal(signal.SIGTERM, signal.SIG_IGN); {IN_A_WORKER}",
        f"signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]); {IN_A_WORKER}",
    ],
    ids=["actor", "ignored", "blocked"],
)
def test_sigterm_still_ends_a_users_subprocess(code):
    with owner_of(code) as (_, [parent, *started]):
        for process in started:
            process.terminate()
        assert all_gone(started)
        assert running(parent)


def test_a_workers_own_workers_are_followed_too():
    code = f"asyncio.run(ProcessPool(lambda: {IN_A_WORKER}, 1).call(seconds=100))"
    with owner_of(code) as (owner, started):
        owner.kill()
        assert all_gone(started)


@pytest.mark.parametrize("code", [IN_A_WORKER, IN_AN_ACTOR], ids=["worker", "actor"])
def test_where_the_limit_cannot_be_set_the_environment_is_the_mark(code):
    def forbid():
        resource.setrlimit(psutil.RLIMIT_LOCKS, (1000, 1000))

    with owner_of(code, preexec_fn=forbid) as (owner, started):
        owner.kill()
        assert all_gone(started[:3])


@pytest.mark.parametrize("end", ["hang", "crash", "close"])
async def test_a_worker_takes_its_own_subprocesses_along_and_no_other_workers(end):
    def act(name):
        return {"start": start_every_kind, "hang": signal.pause, "crash": lambda: os._exit(3)}[name]()

    pool, other = ProcessPool(act, 1), ProcessPool(act, 1)
    started, others = [[*map(psutil.Process, await each.call("start", seconds=50))] for each in (pool, other)]
    if end == "close":
        await pool.close()
    else:
        with pytest.raises(WorkerError):
            await pool.call(end, seconds=0.5)
    assert all_gone(started)
    assert all(map(running, others))
    await pool.close()
    await other.close()


@pytest.mark.slow
@pytest.mark.parametrize("by_ray", [False, True], ids=["sigkill", "ray.kill"])
async def test_they_end_with_a_ray_actor_while_its_ray_runs_on(embedded_ray, by_ray):
    from asyncrl.actors import remote

    class Starter(Actor):
        async def pids(self):
            self.pool = ProcessPool(start_every_kind, 1)
            own = subprocess.Popen(["sleep", "100"], start_new_session=True, env={})  # noqa: ASYNC220
            return [os.getpid(), own.pid, *await self.pool.call(seconds=50)]

    actor = remote.spawn(Starter, (), has_children=True)
    owner, *started = map(psutil.Process, await actor.pids())
    if by_ray:
        remote.kill(actor)
    else:
        owner.kill()
    assert all_gone([owner, *started])
