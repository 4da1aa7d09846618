"""User stages: a function from a group to a group, or to nothing."""

import asyncio
import inspect
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

from asyncio_throttle import Throttler

from asyncrl.actors.base import Actor, EdgeType, Node, Peers, gather_or_cancel
from asyncrl.actors.router import Router
from asyncrl.errors import require, require_count, require_positive
from asyncrl.types import Group
from asyncrl.utils.queues import Depths, Queue
from asyncrl.utils.timers import Timer
from asyncrl.utils.user_code import explain, guarded, is_async
from asyncrl.wire import GroupResult


class Map(Node, frozen=True, eq=False):
    """Applies `function` to each group. It returns the group to pass on, or None to filter it out.

    It may be async. A class, or a `partial` of one, is built once inside each replica, and then called.
    """

    takes: ClassVar[EdgeType] = "groups"
    gives: ClassVar[EdgeType] = "groups"

    function: Callable[..., Any]
    concurrency: int = 16
    replicas: int = 1
    retries: int = 0
    rate_limit: float | None = None
    timeout: float = 600.0
    gpus: int = 0
    name: str | None = None

    def __post_init__(self) -> None:
        require(callable(self.function), f"a stage must be a function or a class, not {self.function!r}")
        require_count(1, concurrency=self.concurrency, replicas=self.replicas)
        require_count(0, retries=self.retries, gpus=self.gpus)
        require_positive(rate_limit=self.rate_limit, timeout=self.timeout)

    @property
    def label(self) -> str:
        return self.name or str(getattr(_unwrapped(self.function), "__name__", super().label))


class Filter(Map, frozen=True, eq=False):
    """Keeps the groups for which `function` is true. Evaluation groups always pass."""


def _unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.func if isinstance(function, partial) else function


class StageActor(Actor):
    def __init__(self, spec: Map) -> None:
        self._spec = spec
        self._inbox = Queue[GroupResult](spec.concurrency)
        self._threads = ThreadPoolExecutor(spec.concurrency, spec.label)
        self._busy = 0
        self._throttler = None
        if spec.rate_limit:
            rate = spec.rate_limit / spec.replicas
            burst = max(1, int(rate))
            self._throttler = Throttler(burst, period=burst / rate)

    async def start(self, peers: Peers) -> None:
        await super().start(peers)
        self._router = Router(peers)
        self._name = peers.name or self._spec.label
        self._function = self._spec.function
        if isinstance(_unwrapped(self._function), type):
            self._function = await asyncio.to_thread(self._function)

    async def run(self) -> None:
        await gather_or_cancel(self._router.run(), *(self._work() for _ in range(self._spec.concurrency)))

    async def put(self, results: list[GroupResult]) -> None:
        await self._inbox.put(results)

    async def rewire(self, peers: Peers) -> None:
        self._router.rewire(peers)

    async def depths(self) -> Depths:
        return {"inbox": (len(self._inbox), self._inbox.capacity), **await super().depths()}

    def describe(self) -> str:
        inbox = f"{len(self._inbox)} of {self._inbox.capacity} groups"
        return f"waits for {self._busy} calls; its inbox holds {inbox}; {self._router.describe()}"

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _work(self) -> None:
        """Waits for a group, and then for room downstream."""
        label, slots = self._spec.label, self._spec.concurrency * self._spec.replicas
        working, limited = f"stage/{self._name}", f"rate_limit/{self._name}"
        throttled = Timer()
        while True:
            [result] = await self._inbox.take(1)
            self._busy += 1
            began = time.monotonic()
            try:
                group = await self._apply(result, throttled)
            except Exception as error:
                result, group = result.ended("failed", f"in the stage {label}: {explain(error)}"), None
            else:
                if group is None:
                    result = result.ended("filtered", f"by the stage {label}")
            self._busy -= 1
            seconds, held = time.monotonic() - began, throttled.take()
            result = result.timed({working: seconds - held, limited: held}, {working: seconds / slots})
            await self._router.send(result, group)

    async def _apply(self, result: GroupResult, throttled: Timer) -> Group | None:
        group = result.open()
        if isinstance(self._spec, Filter):
            return (
                group if result.lease.evaluation or await self._call_with_retries(group, throttled) else None
            )
        mapped = await self._call_with_retries(group, throttled)
        if mapped is not None and not isinstance(mapped, Group):
            raise TypeError(f"a Map returns a Group or None, not a {type(mapped).__name__}")
        return mapped

    async def _call_with_retries(self, group: Group, throttled: Timer) -> Any:
        for attempt in range(self._spec.retries):
            with suppress(Exception):
                return await self._attempt(group, throttled)
            await asyncio.sleep(min(0.1 * 2**attempt, 10))  # a service that is failing needs a rest
        return await self._attempt(group, throttled)

    async def _attempt(self, group: Group, throttled: Timer) -> Any:
        if self._throttler:
            with throttled:
                await self._throttler.acquire()
        return await guarded(self._call(group), self._spec.timeout)

    async def _call(self, group: Group) -> Any:
        if is_async(self._function):
            return await self._function(group)
        result = await asyncio.wrap_future(self._threads.submit(self._function, group))
        return await result if inspect.isawaitable(result) else result
