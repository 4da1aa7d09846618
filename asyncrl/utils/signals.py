"""Ctrl-C and SIGTERM."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def on_stop_signal(callback: Callable[[int], None]) -> Iterator[None]:
    """The first signal goes to `callback`, on the running event loop. A second ends the process."""
    loop, received = asyncio.get_running_loop(), False

    def handle(number: int, _frame: object) -> None:
        nonlocal received
        if received:
            os._exit(128 + number)
        received = True
        loop.call_soon_threadsafe(callback, number)

    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                handlers.callback(signal.signal, number, signal.signal(number, handle))
        yield
