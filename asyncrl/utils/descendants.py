"""Ends the processes that a worker or an actor started, however they were started.

A child can leave its parent's process group, be given an empty environment, and outlive its parent. But it
keeps its resource limits. So a process is marked with a random number as its limit on file locks, which Linux
does not enforce, and its descendants are those with the same number. Where that limit cannot be set, the mark
is an environment variable.

Run as a script, this file waits for a process to end, and then kills those that have its marks.
"""

import itertools
import os
import resource
import secrets
import signal
import subprocess
import sys
import warnings
from collections.abc import Container
from contextlib import suppress
from functools import cache
from typing import Any

import psutil

_VARIABLE = "ASYNCRL_STARTED_BY"
_MARKS = 1 << 24  # for each process: the first is its own, and the others are for its workers
_ZOMBIE_SECONDS = 2  # between looks at whether the owner has ended and nobody has waited for it

_started = itertools.count()


def end_descendants_with_this_process() -> None:
    """Whatever this process starts from now on is killed when it ends, even if it ends by SIGKILL."""
    mark = _watched_marks(os.getpid())[0]
    if _limit_is_free():
        _set_limit(os.getpid(), mark)
    else:
        os.environ[_VARIABLE] = str(mark)


def start_marked(command: list[str], **options: Any) -> tuple[subprocess.Popen[bytes], int]:
    """Returns a process and its mark. It and its descendants are killed when this process ends.

    The mark is set just after it starts, so it must wait for input before it starts others.
    """
    mark = _watched_marks(os.getpid())[1 + next(_started) % (_MARKS - 1)]
    if not _limit_is_free():
        return subprocess.Popen(command, env=os.environ | {_VARIABLE: str(mark)}, **options), mark
    process = subprocess.Popen(command, **options)
    with suppress(ProcessLookupError):
        _set_limit(process.pid, mark)
    return process, mark


def kill_marked(marks: Container[int]) -> None:
    killed = {os.getpid()}
    # Look again, since one may have started another meanwhile.
    while found := [pid for pid in psutil.pids() if pid not in killed and _mark_of(pid) in marks]:
        killed.update(found)
        for pid in found:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)


@cache
def _limit_is_free() -> bool:
    """False outside Linux, under a hard limit, and in a sandbox that forbids setting it."""
    try:
        limits = resource.getrlimit(psutil.RLIMIT_LOCKS)
        resource.prlimit(os.getpid(), psutil.RLIMIT_LOCKS, limits)
    except (AttributeError, OSError, ValueError):
        return False
    return limits[1] == resource.RLIM_INFINITY


def _set_limit(pid: int, value: int) -> None:
    resource.prlimit(pid, psutil.RLIMIT_LOCKS, (value, resource.RLIM_INFINITY))


def _mark_of(pid: int) -> int:
    try:
        if _limit_is_free():
            return resource.prlimit(pid, psutil.RLIMIT_LOCKS)[0]
        return int(psutil.Process(pid).environ().get(_VARIABLE, 0))
    except (psutil.Error, OSError, ValueError):  # it has ended, or is another user's
        return 0


@cache  # by pid, since a forked copy of this process needs its own
def _watched_marks(pid: int) -> range:
    """Starts the script that watches this process, and returns the marks that it will look for."""
    first = (1 << 62) + secrets.randbits(38) * _MARKS
    command = [sys.executable, "-P", __file__, str(pid), str(first)]
    # Without the marks of asyncrl's other clean-ups, which could kill it before its work is done.
    env = {name: value for name, value in os.environ.items() if not name.startswith("ASYNCRL_")}
    env["PYTHONPATH"] = os.pathsep.join(str(path) for path in sys.path if path)
    # It inherits this mask, so signals that are sent to a whole job never reach it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        streams: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run(command, env=env, start_new_session=True, check=True, **streams)
    except (OSError, subprocess.CalledProcessError) as error:
        warnings.warn(f"if this process is killed, its subprocesses may live on: {error}", stacklevel=1)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return range(first, first + _MARKS)


def _watch(pid: int, first_mark: int) -> None:
    owner = psutil.Process(pid)
    if _limit_is_free():  # it may have inherited a mark
        _set_limit(os.getpid(), resource.RLIM_INFINITY)
    if os.fork():  # Ray kills an actor's direct children, so this must not be one
        os._exit(0)
    # Not by the end of a pipe, which a forked child of the owner would keep open.
    with suppress(psutil.NoSuchProcess):
        while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
            with suppress(psutil.TimeoutExpired):
                owner.wait(_ZOMBIE_SECONDS)
    kill_marked(range(first_mark, first_mark + _MARKS))


if __name__ == "__main__":
    _watch(*map(int, sys.argv[1:]))
