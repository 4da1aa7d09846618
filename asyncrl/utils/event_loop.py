"""Runs a coroutine from code that may or may not be inside an event loop."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")


def run_to_end(main: Coroutine[Any, Any, T]) -> T:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a notebook has a loop of its own in this thread
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(uvloop.run, main).result()
    return uvloop.run(main)
