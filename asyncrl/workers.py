"""Worker processes for the user's synchronous code. One that overruns or dies is killed and replaced."""

import asyncio
import ctypes
import faulthandler
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle

from asyncrl.background import Background
from asyncrl.usercode import explain

START_SECONDS = 300  # for a worker's imports, which count toward no call's deadline
GROW_SECONDS = 0.25  # a call that has waited this long for a worker starts another

_MAIN = "import sys; sys.path[:] = sys.argv[2:]; from asyncrl.workers import _serve; _serve(int(sys.argv[1]))"
_PR_SET_PDEATHSIG = 1


class WorkerError(Exception):
    """The function raised, or its process ended. The message holds the traceback."""

    @property
    def last_line(self) -> str:
        return str(self).strip().splitlines()[-1]


class StartError(WorkerError):
    """The function could not be sent to a worker."""


class Workers:
    """Calls `function` on the main thread of one of up to `limit` processes, which start as needed."""

    def __init__(self, function: Callable[..., Any], limit: int) -> None:
        self._function, self._limit = function, limit
        self._all: set[_Worker] = set()
        self._idle: asyncio.Queue[_Worker | WorkerError] = asyncio.Queue()
        self._turn = asyncio.Lock()  # only the first in line may start a worker
        self._tasks = Background()
        self._starting = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self._function, self._limit)

    async def call(self, *arguments: Any, seconds: float) -> Any:
        """The deadline counts from when a worker takes the call."""
        request = cloudpickle.dumps((seconds, arguments))
        worker = await self._take()
        # A caller that gives up leaves the worker to finish: starting another would cost more.
        return await asyncio.shield(self._tasks.start(self._ask(worker, request, seconds)))

    async def start(self) -> None:
        """See that a worker is ready."""
        self._idle.put_nowait(await self._take())

    async def close(self) -> None:
        """It can be used again afterwards, on any event loop."""
        await self._tasks.close()
        for worker in list(self._all):
            await self._discard(worker)
        self._idle, self._turn, self._starting = asyncio.Queue(), asyncio.Lock(), False

    async def _take(self) -> "_Worker":
        loop = asyncio.get_running_loop()
        patience = loop.time() + GROW_SECONDS
        async with self._turn:
            while True:
                wanted = not self._all or loop.time() >= patience
                if wanted and self._idle.empty() and not self._starting and len(self._all) < self._limit:
                    self._starting = True
                    self._tasks.start(self._start())
                with suppress(TimeoutError):
                    async with asyncio.timeout(GROW_SECONDS):
                        found = await self._idle.get()
                    if isinstance(found, WorkerError):
                        raise found
                    if found.process.poll() is None:
                        return found
                    await self._discard(found)

    async def _start(self) -> None:
        worker = None
        try:
            self._all.add(worker := _Worker())
            await worker.ask(cloudpickle.dumps(self._function), START_SECONDS)
            self._idle.put_nowait(worker)
        except Exception as error:
            if worker:
                await self._discard(worker)
            self._idle.put_nowait(StartError(f"its worker process could not start: {error}"))
        finally:
            self._starting = False

    async def _ask(self, worker: "_Worker", request: bytes, seconds: float) -> Any:
        try:
            return await worker.ask(request, seconds)
        finally:
            if worker.healthy:
                self._idle.put_nowait(worker)
            else:
                await self._discard(worker)

    async def _discard(self, worker: "_Worker") -> None:
        self._all.discard(worker)
        await worker.kill()


class _Worker:
    def __init__(self) -> None:
        self.healthy = True
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            command = [sys.executable, "-P", "-c", _MAIN, str(theirs.fileno()), *map(str, sys.path)]
            # A group of its own, so that whatever it has started is killed with it.
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], process_group=0
            )

    async def ask(self, request: bytes, seconds: float) -> Any:
        self.healthy = False
        try:
            async with asyncio.timeout(seconds):
                await asyncio.get_running_loop().sock_sendall(self._socket, _framed(request))
                answer = await self._receive(int.from_bytes(await self._receive(8)))
        except TimeoutError:
            raise WorkerError(f"it timed out after {seconds:g} s, and its process was killed") from None
        except (EOFError, ConnectionError):
            raise WorkerError(f"its process ended with exit code {await self.kill()}") from None
        self.healthy = True
        raised, value = pickle.loads(answer)
        if raised:
            raise WorkerError(value)
        return value

    async def kill(self) -> int:
        if self._socket.fileno() >= 0:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self._socket.close()
        while (code := self.process.poll()) is None:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        return code

    async def _receive(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (piece := await asyncio.get_running_loop().sock_recv(self._socket, size - len(data))):
                raise EOFError
            data += piece
        return data


def _framed(data: bytes) -> bytes:
    return len(data).to_bytes(8) + data


def _serve(descriptor: int) -> None:
    """A worker's life: the first message is the function, and each later one a call."""
    if sys.platform == "linux":  # a loop that never ends would not notice that its parent has
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.set_inheritable(descriptor, False)
    parent, function = socket.socket(fileno=descriptor), None
    parent.setblocking(True)
    messages = parent.makefile("rb")
    while request := messages.read(int.from_bytes(messages.read(8))):
        try:
            if function is None:
                function, answer = pickle.loads(request), pickle.dumps((False, None))
            else:
                seconds, arguments = pickle.loads(request)
                if sys.platform != "linux":
                    faulthandler.dump_traceback_later(seconds + 5, exit=True)
                answer = cloudpickle.dumps((False, function(*arguments)))
        except BaseException as error:
            answer = pickle.dumps((True, explain(error)))
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
        parent.sendall(_framed(answer))
