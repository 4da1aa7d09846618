"""A pool of worker processes. A worker that times out or dies is killed and replaced."""

import asyncio
import pickle
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import cloudpickle
from msgspec import Struct

from asyncrl.utils.background import Background
from asyncrl.utils.queues import Signal
from asyncrl.utils.worker_process import Worker, WorkerError

GROW_SECONDS = 0.25  # a call that has waited this long for a worker starts another
MAX_BATCH = 64


class StartError(WorkerError):
    """The function could not be sent to a worker."""


class _Call(Struct, frozen=True):
    request: bytes
    seconds: float
    since: float
    answer: asyncio.Future[bytes]

    def settle(self, answer: bytes | Exception) -> None:
        if self.answer.done():  # the caller was cancelled
            return
        if isinstance(answer, Exception):
            self.answer.set_exception(answer)
        else:
            self.answer.set_result(answer)


class ProcessPool:
    """Calls `function` on the main thread of one of up to `limit` processes, which start as needed.

    Quick calls are sent in batches. Sent singly, each would take an iteration of the event loop, which next
    to a busy engine takes far longer than the call.
    """

    def __init__(self, function: Callable[..., Any], limit: int) -> None:
        self._function, self._limit = function, limit
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessPool, (self._function, self._limit)

    def _reset(self) -> None:
        self._workers: set[Worker] = set()
        self._waiting: deque[_Call] = deque()
        self._batch_size = 1
        self._changed = Signal()
        self._tasks = Background()
        self._growing: asyncio.Task[None] | None = None

    def _open(self) -> None:
        if self._growing is None or self._growing.done():  # the workers end with their event loop
            self._reset()
            self._growing = self._tasks.start(self._grow())

    async def call(self, *arguments: Any, seconds: float) -> Any:
        """Calls the function in a worker. The timeout counts from when the worker begins the call.

        If the caller is cancelled, the worker still finishes the call: restarting it would cost more.
        """
        self._open()
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append(_Call(cloudpickle.dumps(arguments), seconds, time.monotonic(), answer))
        self._changed.fire()
        return pickle.loads(await answer)

    async def start(self) -> None:
        """Starts a worker if there is none."""
        self._open()
        if not self._workers:
            await self._add_worker()

    async def close(self) -> None:
        """Kills the workers. The pool can be used again afterwards, on any event loop."""
        await self._tasks.close()
        for worker in self._workers:
            await worker.kill()
        for call in self._waiting:
            call.answer.cancel()
        self._reset()

    @property
    def _full(self) -> bool:
        return len(self._workers) >= self._limit

    def _first(self) -> _Call | None:
        while self._waiting and self._waiting[0].answer.done():
            self._waiting.popleft()
        return self._waiting[0] if self._waiting else None

    async def _grow(self) -> None:
        """Adds a worker, up to the limit, whenever there is none or a call has waited GROW_SECONDS."""
        while True:
            call = await self._changed.until(lambda: None if self._full else self._first())
            if self._workers and (patience := call.since + GROW_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(patience)
                continue
            try:
                await self._add_worker()
            except StartError as error:
                if first := self._first():
                    first.settle(error)

    async def _add_worker(self) -> None:
        try:
            worker = await Worker.start(self._function)
        except Exception as error:
            raise StartError(f"its worker process could not start: {error}") from error
        self._workers.add(worker)
        self._tasks.start(self._feed(worker))

    async def _feed(self, worker: Worker) -> None:
        """Sends waiting calls to this worker until it dies."""
        try:
            while await self._changed.until(self._first) and worker.alive:
                await self._run_batch(worker)
        finally:
            await worker.kill()
            self._workers.discard(worker)
            self._changed.fire()

    async def _run_batch(self, worker: Worker) -> None:
        """Doubles the batch size while calls are quick. After a slow call or a crash, requeues the rest."""
        batch: deque[_Call] = deque()
        while len(batch) < self._batch_size and self._first():
            batch.append(self._waiting.popleft())
        size, quick = len(batch), True
        try:
            worker.send([(call.request, call.seconds) for call in batch])
            while batch and quick:
                answer, quick = await worker.answer(batch[0].seconds)
                batch.popleft().settle(answer)
        finally:
            self._batch_size = min(MAX_BATCH, max(self._batch_size, 2 * size)) if quick else 1
            if batch:
                self._waiting.extendleft(reversed(batch))
                self._changed.fire()
