"""Runs several coroutines at once."""

import asyncio
from collections.abc import Awaitable, Coroutine, Iterable
from contextlib import suppress
from typing import Any, NoReturn


async def until_cancelled() -> NoReturn:
    await asyncio.Future()
    raise AssertionError


async def gather_or_cancel(*loops: Coroutine[Any, Any, Any]) -> list[Any]:
    """Like `gather`, but the first to fail cancels the others."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(loop) for loop in loops]
    except BaseExceptionGroup as errors:
        first: BaseException = errors
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first


async def first_completed(*calls: Awaitable[Any]) -> None:
    """Waits until one ends or raises, and cancels the others."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def gather_within(seconds: float, calls: Iterable[Awaitable[Any]]) -> list[Any]:
    """Returns each call's result or error. One that takes longer is cancelled, and gives TimeoutError."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await asyncio.gather(*tasks, return_exceptions=True)
    return [TimeoutError() if task.cancelled() else task.exception() or task.result() for task in tasks]
