"""Sends the calls of a generator's or a stage's user code to the replicas of each `Model`."""

import asyncio
import random
from collections import Counter
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from asyncrl.actors.model_node import Key, calls_go_to
from asyncrl.actors.peers import PeerLost, Peers
from asyncrl.utils.queues import Signal


class ModelClient:
    def __init__(self, peers: Peers) -> None:
        self._models = peers.models
        self._in_flight = Counter[tuple[Key, int]]()
        self._lost: set[tuple[Key, int]] = set()  # since the last change of actors
        self._waiting = Counter[Key]()
        self._rewired = Signal()
        self._loop = asyncio.get_running_loop()

    def serving(self) -> AbstractContextManager[None]:
        return calls_go_to({key: partial(self._call_from_any_loop, key) for key in self._models})

    def rewire(self, peers: Peers) -> None:
        self._models, self._lost = peers.models, set()
        self._rewired.fire()

    def describe(self) -> str:
        waiting = self._waiting.items()
        return "".join(f"; {n} calls wait for the Model {label}" for (label, _), n in waiting if n)

    async def _call_from_any_loop(self, key: Key, method: str, *arguments: Any) -> Any:
        """Code that is not async runs in a thread, and calls through a loop of its own."""
        call = self._call(key, method, *arguments)
        if asyncio.get_running_loop() is self._loop:
            return await call
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, self._loop))

    async def _call(self, key: Key, method: str, *arguments: Any) -> Any:
        """A call that a replica dies in goes to another. With none left, it waits for the replacement."""
        self._waiting[key] += 1
        try:
            while True:
                replica, lost = await self._rewired.until(lambda: self._least_busy(key)), self._lost
                self._in_flight[replica] += 1
                try:
                    return await getattr(self._models[key][replica[1]], method)(*arguments)
                except PeerLost:
                    lost.add(replica)  # not to a newer set, in which this index may be the replacement's
                finally:
                    self._in_flight[replica] -= 1
        except ValueError as error:  # the caller's mistake, so without Ray's traceback in its text
            raise ValueError(f"the Model {key[0]}: {getattr(error, 'cause', error)}") from None
        finally:
            self._waiting[key] -= 1

    def _least_busy(self, key: Key) -> tuple[Key, int] | None:
        """Ties are broken at random, since callers do not know of each other."""
        alive = (replica for n in range(len(self._models[key])) if (replica := (key, n)) not in self._lost)
        return min(alive, key=lambda replica: (self._in_flight[replica], random.random()), default=None)
