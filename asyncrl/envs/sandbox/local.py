"""Runs programs on this machine under supervisor.py, a bounded number at a time."""

import asyncio
import marshal
import os
import signal
import site
import subprocess
import sys
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from asyncrl.envs.sandbox.protocol import Execution, SandboxError
from asyncrl.errors import require, require_count

Process = subprocess.Popen[bytes]

# The file itself, so that the sandbox needs none of the links by which a virtual environment reaches it.
PYTHON = [os.path.realpath(sys._base_executable), "-I", "-S"]  # type: ignore[attr-defined]
SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))

_GRACE_SECONDS = 60  # for the supervisor to start and answer on a busy machine
_ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(site.getsitepackages()),
    "PYTHONHASHSEED": "0",  # so that a program gets the same score each time
    "PYTHONUTF8": "1",
    "PYTHONINTMAXSTRDIGITS": "0",  # contests ask for numbers of any length
    "OMP_NUM_THREADS": "1",  # threads count as processes
    "MALLOC_ARENA_MAX": "1",  # or each thread reserves 64 MB of the address space
}


class LocalSandbox(ABC):
    def __init__(self, concurrency: int | None, **limits: int) -> None:
        require(sys.platform == "linux", f"{type(self).__name__} needs Linux; use a sandbox of your own")
        require_count(1, concurrency=concurrency, **limits)
        require(None not in limits.values(), f"a sandbox's limits cannot be None: {limits}")
        self._concurrency, self._settings_ = concurrency, limits

    async def run(self, code: str, stdin: str = "", seconds: float = 10.0) -> Execution:
        files = {"main.py": code.encode(errors="replace"), "stdin": stdin.encode(errors="replace")}
        request = marshal.dumps(self._settings_ | files | {"seconds": seconds})
        cancelled = threading.Event()
        job = _threads(self._concurrency).submit(self._run, request, seconds, cancelled)
        try:
            return await asyncio.wrap_future(job)
        finally:
            cancelled.set()

    def _run(self, request: bytes, seconds: float, cancelled: threading.Event) -> Execution:
        with tempfile.TemporaryFile() as stdin:
            stdin.write(request)
            stdin.seek(0)
            with self._start(stdin) as process:
                answer, complaint = _wait(process, seconds + _GRACE_SECONDS, cancelled)
        if process.returncode:
            lines = complaint.decode(errors="replace").strip().splitlines()
            raise SandboxError(lines[-1] if lines else f"it ended with code {process.returncode}")
        stdout, stderr, exit_code, limit = marshal.loads(answer)
        return Execution(stdout.decode(errors="replace"), stderr.decode(errors="replace"), exit_code, limit)

    @abstractmethod
    def _start(self, stdin: IO[bytes]) -> AbstractContextManager[Process]: ...


class NoSandbox(LocalSandbox):
    """Runs the model's code as you, with your files and network, and with no limit on processes."""

    def __init__(
        self, *, memory_mb: int = 1024, disk_mb: int = 64, output_mb: int = 8, concurrency: int | None = None
    ) -> None:
        super().__init__(concurrency, memory_mb=memory_mb, disk_mb=disk_mb, output_mb=output_mb)

    @contextmanager
    def _start(self, stdin: IO[bytes]) -> Iterator[Process]:
        command = [*PYTHON, SUPERVISOR]
        with tempfile.TemporaryDirectory() as folder, started(command, stdin=stdin, cwd=folder) as process:
            yield process


@contextmanager
def started(command: list[str], **options: Any) -> Iterator[Process]:
    """Starts a command that runs the supervisor, and ends it on leaving the block."""
    pipes: dict[str, Any] = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=_ENVIRONMENT, start_new_session=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            assert process.stdout
            process.stdout.close()  # at which it ends the program
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)


def _wait(process: Process, seconds: float, cancel: threading.Event) -> tuple[bytes, bytes]:
    deadline = time.monotonic() + seconds
    while not cancel.is_set() and time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=0.05)
    raise SandboxError("cancelled" if cancel.is_set() else f"it gave no answer in {seconds:g} s")


@cache
def _threads(count: int | None) -> ThreadPoolExecutor:
    """Its queue is where programs wait. Unlike a semaphore, it serves any event loop."""
    return ThreadPoolExecutor(count or len(os.sched_getaffinity(0)), "sandbox")
