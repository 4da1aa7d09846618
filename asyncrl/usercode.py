"""Calling the user's code so that whatever it does costs one group, and not the run."""

import asyncio
import inspect
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def guarded(call: Awaitable[T], seconds: float) -> T:
    """Await it under a time limit. However it goes wrong, an ordinary exception comes out."""
    try:
        async with asyncio.timeout(seconds) as clock:
            return await call
    except TimeoutError as error:
        if clock.expired():
            raise TimeoutError(f"timed out after {seconds:g} s") from error.__cause__
        raise
    except SystemExit as error:  # it would stop the event loop
        raise RuntimeError("it called exit()") from error
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("it awaited something that was cancelled") from error


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    """On a thread of its own. If it never returns, it holds up neither other calls nor the process's exit."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(function(*arguments))
            except StopIteration as error:  # a future cannot carry it
                result.set_exception(RuntimeError(explain(error)))
            except BaseException as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)


def explain(error: BaseException) -> str:
    return "".join(traceback.format_exception(error)).strip()
