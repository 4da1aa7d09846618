"""Sends the groups of a generator or a stage downstream. Each takes exactly one route."""

import math
from collections.abc import Callable
from functools import partial

from asyncrl.actors.peers import Inbox, PeerLost, Peers
from asyncrl.types import Group
from asyncrl.utils.queues import Queue, Signal
from asyncrl.utils.tasks import gather_or_cancel
from asyncrl.utils.user_code import explain
from asyncrl.wire import GroupResult

CAPACITY = 64  # groups, for each route


class Router:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._queues = [Queue[GroupResult](CAPACITY) for _ in peers.routes]
        self._lost = Queue[GroupResult](CAPACITY)  # straight to the buffer, which can then lease other rows
        self._rewired = Signal()

    async def run(self) -> None:
        """Each replica downstream has one call in flight, so one that is busy or dead is skipped."""
        await gather_or_cancel(
            self._forward(self._lost, lambda: self._peers.buffer, 1),
            *(
                self._forward(queue, partial(self._replica, number, index), len(route.replicas))
                for number, (route, queue) in enumerate(zip(self._peers.routes, self._queues, strict=True))
                for index in range(len(route.replicas))
            ),
        )

    def rewire(self, peers: Peers) -> None:
        self._peers = peers
        self._rewired.fire()

    @property
    def depth(self) -> tuple[int, int]:
        return sum(map(len, self._queues)), CAPACITY * len(self._queues)

    def describe(self) -> str:
        return f"its outgoing queues hold {[len(queue) for queue in self._queues]} of {CAPACITY} groups"

    async def send(self, result: GroupResult, group: Group | None) -> None:
        """Waits for room on the group's route. The replicas behind it make room by finishing groups."""
        queue = self._lost
        try:
            if group is not None:
                result = result.holding(group)
                if result.verdict == "finished":
                    routes = zip(self._peers.routes, self._queues, strict=True)
                    queue = next(queue for route, queue in routes if not route.when or route.when(group))
        except Exception as error:
            result = result.ended("failed", explain(error))
        await queue.put([result])

    def _replica(self, route: int, index: int) -> Inbox:
        return self._peers.routes[route].replicas[index]

    async def _forward(self, queue: Queue[GroupResult], inbox: Callable[[], Inbox], replicas: int) -> None:
        while True:
            share = CAPACITY if replicas == 1 else max(1, math.ceil(len(queue) / replicas))
            results = await queue.take(share)
            while not await self._hand_over(results, inbox):
                pass

    async def _hand_over(self, results: list[GroupResult], inbox: Callable[[], Inbox]) -> bool:
        """If the replica is dead, waits for the next change of actors. The buffer ignores a repeat."""
        peers = self._peers
        try:
            await inbox().put(results)
        except PeerLost:
            await self._rewired.until(lambda: self._peers is not peers)
            return False
        return True
