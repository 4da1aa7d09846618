"""A worker process that calls a user's function: both the parent's side and the child's."""

import asyncio
import ctypes
import faulthandler
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

import cloudpickle

from asyncrl.utils.descendants import kill_marked, start_marked
from asyncrl.utils.user_code import explain

START_SECONDS = 300  # for its imports, which count toward no call's deadline
QUICK_SECONDS = 0.02  # after this long a worker gives up the rest of its batch, for others to share

_MAIN = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _serve; _serve(int(sys.argv[1]))"
_PR_SET_PDEATHSIG = 1


class WorkerError(Exception):
    """The function raised, or its process ended. The message holds the traceback."""

    @property
    def last_line(self) -> str:
        return str(self).strip().splitlines()[-1]


class WorkerTimeout(WorkerError):
    """The call took too long. This is not a TimeoutError that the function itself raised."""


class Worker:
    def __init__(
        self,
        process: subprocess.Popen[bytes],
        mark: int,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process, self._mark, self._reader, self._writer = process, mark, reader, writer
        self._killed = False

    @classmethod
    async def start(cls, function: Callable[..., Any]) -> Self:
        pickled = cloudpickle.dumps(function)
        ours, theirs = socket.socketpair()
        with theirs:
            streams = await asyncio.open_unix_connection(sock=ours)
            process, mark = _spawn(theirs.fileno())
        worker = cls(process, mark, *streams)
        try:
            worker.send([(pickled, START_SECONDS)])
            answer, _ = await worker.answer(START_SECONDS)
            if isinstance(answer, WorkerError):
                raise answer
        except BaseException:
            await worker.kill()
            raise
        return worker

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, batch: Sequence[tuple[bytes, float]]) -> None:
        """Sends (pickled arguments, timeout) for each call."""
        if not self._writer.is_closing():  # if the worker has just died, `answer` reports it
            self._writer.write(_framed(batch))

    async def answer(self, seconds: float) -> tuple[bytes | WorkerError, bool]:
        """Returns the next call's pickled result, and whether the worker continues with its batch."""
        try:
            async with asyncio.timeout(seconds):
                size = int.from_bytes(await self._reader.readexactly(8))
                result, quick = pickle.loads(await self._reader.readexactly(size))
        except TimeoutError:
            await self.kill()
            return WorkerTimeout(f"it timed out after {seconds:g} s, and its process was killed"), False
        except (EOFError, ConnectionError):
            return WorkerError(f"its process ended with exit code {await self.kill()}"), False
        return WorkerError(result) if isinstance(result, str) else result, quick

    async def kill(self) -> int:
        if not self._killed:  # only once: the pid may be reused later
            self._killed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            kill_marked({self._mark})  # those that left its process group
            self._writer.transport.abort()
        while (code := self._process.poll()) is None:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        return code


def _spawn(descriptor: int) -> tuple[subprocess.Popen[bytes], int]:
    command = [sys.executable, "-P", "-c", _MAIN, str(descriptor), *map(str, sys.path)]
    # Its own process group, so that its children are killed with it.
    return start_marked(command, stdin=subprocess.DEVNULL, pass_fds=[descriptor], process_group=0)


def _framed(message: Any) -> bytes:
    data = pickle.dumps(message)
    return len(data).to_bytes(8) + data


def _serve(descriptor: int) -> None:
    """The worker's main loop. The first request is the pickled function, and each later one is a call."""
    if sys.platform == "linux":  # die with the parent, even if stuck in a call
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # The parent may ignore or block SIGTERM, and the function's subprocesses would inherit that.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    os.set_inheritable(descriptor, False)
    parent, function = socket.socket(fileno=descriptor), None
    parent.setblocking(True)
    messages = parent.makefile("rb")
    while batch := messages.read(int.from_bytes(messages.read(8))):
        began = time.monotonic()
        for request, seconds in pickle.loads(batch):
            if sys.platform != "linux":
                faulthandler.dump_traceback_later(seconds + 5, exit=True)
            result: bytes | str = b""
            try:
                if function is None:
                    function = pickle.loads(request)
                else:
                    result = cloudpickle.dumps(function(*pickle.loads(request)))
            except BaseException as error:
                result = explain(error)
            faulthandler.cancel_dump_traceback_later()
            sys.stdout.flush()
            quick = time.monotonic() - began < QUICK_SECONDS
            parent.sendall(_framed((result, quick)))
            if not quick:
                break
