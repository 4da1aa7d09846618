"""Calls user code so that its failure loses at most one group, and not the run."""

import asyncio
import inspect
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import closing
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def guarded(call: Awaitable[T], seconds: float, timed_out: type[Exception] = TimeoutError) -> T:
    """Awaits `call` with a timeout. Turns SystemExit and stray cancellations into ordinary exceptions."""
    try:
        async with asyncio.timeout(seconds) as clock:
            return await call
    except TimeoutError as error:
        if clock.expired():
            raise timed_out(f"timed out after {seconds:g} s") from error.__cause__
        raise
    except SystemExit as error:  # it would stop the event loop
        raise RuntimeError("it called exit()") from error
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("it awaited something that was cancelled") from error


class OwnThread:
    """Runs calls in order on a daemon thread, so a hung call blocks neither other threads nor exit."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def call(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        result: Future[T] = Future()
        self._calls.put((result, partial(copy_context().run, function, *arguments)))
        return asyncio.wrap_future(result)

    def close(self) -> None:
        """Stops the thread after the calls already queued."""
        self._calls.put(None)

    def _serve(self) -> None:
        for result, call in iter(self._calls.get, None):
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(call())
                except StopIteration as error:  # a future cannot carry it
                    result.set_exception(RuntimeError(explain(error)))
                except BaseException as error:
                    result.set_exception(error)


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    with closing(OwnThread()) as thread:
        return await thread.call(function, *arguments)


def explain(error: BaseException) -> str:
    return "".join(traceback.format_exception(error)).strip()
