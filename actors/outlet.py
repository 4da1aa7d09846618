"""Where groups leave a generator or a stage. Each takes exactly one path."""

import math

from asyncrl.actors.base import Inbox, Peers, together
from asyncrl.messages import Group
from asyncrl.queues import Queue
from asyncrl.usercode import explain
from asyncrl.wire import Parcel

CAPACITY = 64  # groups, for each route


class Outlet:
    def __init__(self, peers: Peers) -> None:
        self._buffer = peers.buffer
        self._routes = [(route, Queue[Parcel](CAPACITY)) for route in peers.routes]
        self._lost = Queue[Parcel](CAPACITY)  # straight to the buffer, which frees their places

    async def run(self) -> None:
        """Each replica downstream has one call in flight, so one that is busy is passed over."""
        await together(
            _forward(self._lost, self._buffer, 1),
            *(
                _forward(queue, replica, len(route.replicas))
                for route, queue in self._routes
                for replica in route.replicas
            ),
        )

    async def send(self, parcel: Parcel, group: Group | None) -> None:
        """Waits for room on the group's route. The replicas behind it make room by finishing groups."""
        queue = self._lost
        try:
            if group is not None:
                parcel = parcel.holding(group)
                if parcel.verdict == "finished":
                    queue = next(
                        queue for route, queue in self._routes if not route.when or route.when(group)
                    )
        except Exception as error:
            parcel = parcel.ended("failed", explain(error))
        await queue.put([parcel])


async def _forward(queue: Queue[Parcel], inbox: Inbox, replicas: int) -> None:
    while True:
        share = CAPACITY if replicas == 1 else max(1, math.ceil(len(queue) / replicas))
        await inbox.put(await queue.take(share))
