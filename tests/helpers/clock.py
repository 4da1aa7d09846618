"""Simulated time: a test says how long each part takes, and nothing waits for a real clock.

Time stands still while a task or a thread has work to do, and then jumps to the event loop's next timer.
So what a run measures is what the test fed it, however loaded the machine is.
"""

import asyncio
import threading
import time
from contextlib import contextmanager
from unittest import mock

from asyncrl.utils import timers


class Clock:
    def __init__(self, loop):
        self._loop, self._loop_thread = loop, threading.current_thread()
        self._now = float(round(time.monotonic()))
        self._select, self._wrap_future = loop._selector.select, asyncio.wrap_future
        self._thread_calls = set()
        self._blocked = set()  # an event for each of those calls that waits for time to pass
        self._events, self._stopped = [], False

    def monotonic(self):
        return self._now

    def block(self, seconds):
        """Holds the calling thread until the time has moved on by this much."""
        if threading.current_thread() is self._loop_thread:
            self._now += seconds
        elif seconds:
            over = threading.Event()
            self._events.append(over)
            if not self._stopped:
                self._loop.call_soon_threadsafe(self._hold, over, seconds)
                over.wait()

    def _hold(self, over, seconds):
        self._blocked.add(over)
        self._loop.call_later(seconds, self._release, over)

    def _release(self, over):
        self._blocked.discard(over)
        over.set()

    def stop(self):
        """Lets go of the threads that outlive their run, as those of a killed actor do."""
        self._stopped = True
        for over in self._events:
            over.set()

    def wrap_future(self, future, *, loop=None):
        """Every call that the loop hands to a thread passes through here."""
        call = self._wrap_future(future, loop=loop)
        self._thread_calls.add(call)
        call.add_done_callback(self._thread_calls.discard)
        return call

    def select(self, timeout):
        if timeout == 0:
            return self._select(0)
        if timeout is None or len(self._thread_calls) > len(self._blocked):
            return self._select(None)
        if not (events := self._select(0)):
            self._now += timeout
        return events


@contextmanager
def simulated_time():
    """For the running event loop, and the threads that it waits for."""
    loop = asyncio.get_running_loop()
    clock = Clock(loop)
    with (
        mock.patch.object(loop._selector, "select", clock.select),
        mock.patch.object(asyncio, "wrap_future", clock.wrap_future),
        mock.patch.object(asyncio.futures, "wrap_future", clock.wrap_future),
        mock.patch.object(timers, "monotonic", clock.monotonic),
        mock.patch.multiple(time, monotonic=clock.monotonic, sleep=clock.block),
    ):
        try:
            yield
        finally:
            clock.stop()


async def spend(seconds):
    """A task's work takes this much simulated time."""
    _current()
    await asyncio.sleep(seconds)


def spend_in_thread(seconds):
    """A thread's work takes this much simulated time."""
    _current().block(seconds)


def _current():
    clock = time.monotonic.__self__
    assert isinstance(clock, Clock), "this needs the fixture `simulated_clock`"
    return clock
