"""User stages: a function from a group to a group, or to nothing."""

import asyncio
import inspect
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from asyncio_throttle import Throttler

from asyncrl.actors.base import Actor
from asyncrl.actors.model_client import ModelClient
from asyncrl.actors.peers import Peers
from asyncrl.actors.router import Router
from asyncrl.config.stage import Filter, Map, unwrapped
from asyncrl.types import Group
from asyncrl.utils.queues import Depths, Queue
from asyncrl.utils.tasks import gather_or_cancel
from asyncrl.utils.timers import Timer
from asyncrl.utils.user_code import explain, guarded, is_async
from asyncrl.wire import GroupResult


class StageActor(Actor):
    def __init__(self, spec: Map) -> None:
        super().__init__()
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
        self._router, self._models = Router(peers), ModelClient(peers)
        self._name = peers.name
        self._function = self._spec.function
        if isinstance(unwrapped(self._function), type):
            self._function = await asyncio.to_thread(self._function)

    async def run(self) -> None:
        with self._models.serving():
            await gather_or_cancel(self._router.run(), *(self._work() for _ in range(self._spec.concurrency)))

    async def put(self, results: list[GroupResult]) -> None:
        await self._inbox.put(results)

    async def rewire(self, peers: Peers) -> None:
        self._router.rewire(peers)
        self._models.rewire(peers)

    async def depths(self) -> Depths:
        return {"inbox": (len(self._inbox), self._inbox.capacity), "outbox": self._router.depth}

    def describe(self) -> str:
        inbox = f"{len(self._inbox)} of {self._inbox.capacity} groups"
        queues = self._router.describe() + self._models.describe()
        return f"waits for {self._busy} calls; its inbox holds {inbox}; {queues}"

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
            keep = result.lease.evaluation or await self._call_with_retries(group, throttled)
            return group if keep else None
        mapped = await self._call_with_retries(group, throttled)
        if mapped is not None and not isinstance(mapped, Group):
            raise TypeError(f"a Map returns a Group or None, not a {type(mapped).__name__}")
        return mapped

    async def _call_with_retries(self, group: Group, throttled: Timer) -> Any:
        for attempt in range(self._spec.retries):
            with suppress(Exception):
                return await self._attempt(group, throttled)
            await asyncio.sleep(min(0.1 * 2**attempt, 10))  # exponential backoff
        return await self._attempt(group, throttled)

    async def _attempt(self, group: Group, throttled: Timer) -> Any:
        if self._throttler:
            with throttled:
                await self._throttler.acquire()
        return await guarded(self._call(group), self._spec.timeout)

    async def _call(self, group: Group) -> Any:
        if is_async(self._function):
            return await self._function(group)
        result = await asyncio.wrap_future(self._threads.submit(copy_context().run, self._function, group))
        return await result if inspect.isawaitable(result) else result
