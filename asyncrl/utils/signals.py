"""The signals that stop a run or ask it to save."""

import asyncio
import faulthandler
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

SAVE = signal.SIGUSR1
TO_WHOLE_JOB = {signal.SIGTERM, SAVE}  # Slurm and systemd send these to every process
REPEAT_SECONDS = 3  # a wrapper such as `uv run` passes its own SIGTERM on, so the driver gets two


@contextmanager
def on_stop_signal(callback: Callable[[int], None]) -> Iterator[None]:
    """The first signal goes to `callback`, on the running event loop. A second ends the process."""
    loop = asyncio.get_running_loop()
    received: list[float] = []

    def handle(number: int) -> None:
        if not received:
            received.append(time.monotonic())
            loop.call_soon_threadsafe(callback, number)
        elif number == signal.SIGINT or time.monotonic() - received[0] > REPEAT_SECONDS:
            os._exit(128 + number)

    with handled(handle, signal.SIGINT, signal.SIGTERM):
        yield


@contextmanager
def handled(handle: Callable[[int], object], *numbers: int) -> Iterator[None]:
    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                before = signal.signal(number, lambda number, _frame: handle(number))
                handlers.callback(signal.signal, number, before)
        yield


@contextmanager
def blocked_in_children() -> Iterator[None]:
    """Processes that start meanwhile outlive a signal to the whole job, so that the driver can save."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, TO_WHOLE_JOB)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ignore_blocked_sigterm() -> None:
    """Ignores SIGTERM instead of blocking it, so that users' code can terminate its subprocesses."""
    if signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
        # A handler is not inherited, and this is the only one that a thread but the main one can set.
        faulthandler.register(signal.SIGTERM, os.open(os.devnull, os.O_WRONLY), all_threads=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
