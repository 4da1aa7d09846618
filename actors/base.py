"""What all actors share. They are plain asyncio objects; `remote` is what puts them on Ray."""

from __future__ import annotations

import asyncio
import gc
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from msgspec import Struct

from asyncrl.utils.stacks import stacks

if TYPE_CHECKING:
    from asyncrl.actors.broadcaster import BroadcasterActor
    from asyncrl.actors.buffer import BufferActor
    from asyncrl.actors.generator import GeneratorActor
    from asyncrl.actors.learner import LearnerActor
    from asyncrl.actors.router import Router
    from asyncrl.types import Group
    from asyncrl.utils.queues import Depths
    from asyncrl.wire import GroupResult

EdgeType = Literal["leases", "groups", "batches", "weights"]


class Node(Struct, frozen=True, eq=False):
    """A box of the graph."""

    takes: ClassVar[EdgeType]
    gives: ClassVar[EdgeType]

    @property
    def label(self) -> str:
        return type(self).__name__.lower()


class Port(Struct, frozen=True):
    """One end of an edge."""

    node: Node
    edge_type: EdgeType
    inward: bool


class Inbox(Protocol):
    async def put(self, results: list[GroupResult]) -> None: ...


class Route(Struct, frozen=True):
    """An edge for groups, to the replicas of one node."""

    when: Callable[[Group], bool] | None
    replicas: Sequence[Inbox]


class Peers(Struct, frozen=True):
    buffer: BufferActor
    broadcaster: BroadcasterActor
    learners: Sequence[LearnerActor]
    generators: Mapping[int, GeneratorActor]
    routes: Sequence[Route] = ()  # this actor's own, with the default last
    name: str = ""  # of this actor's node in the graph; given only to `start`


class PeerLost(Exception):
    """The actor that was called is dead, or about to be replaced. The driver sees to it."""


class Actor:
    """Built, started, run and closed, in that order. No actor runs until all have started."""

    _peers: Peers
    _router: Router  # only of those that pass groups on

    async def start(self, peers: Peers) -> None:
        """Load whatever is slow to load."""
        self._peers = peers

    async def run(self) -> None:
        """All of the actor's loops. The driver waits on this call, so no failure goes unseen."""
        raise NotImplementedError

    async def close(self) -> None:
        pass

    async def ping(self) -> bool:
        return True

    async def wait_forever(self) -> None:
        """Never returns, so that the death of an actor which has finished is still seen."""
        await asyncio.Future()

    async def rewire(self, peers: Peers) -> None:
        """A generator or a stage has been replaced."""
        self._peers = peers

    async def report(self) -> tuple[str, str]:
        """For the watchdog: what this actor waits for, and its stacks."""
        return self.describe() if hasattr(self, "_peers") else "has not started", stacks()

    async def depths(self) -> Depths:
        """For the live view."""
        return {"outbox": self._router.depth} if hasattr(self, "_router") else {}

    def describe(self) -> str:
        raise NotImplementedError


def freeze_gc() -> None:
    """Call once started, or garbage collection walks all of torch and every episode again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


async def gather_or_cancel(*loops: Coroutine[Any, Any, Any]) -> list[Any]:
    """Run coroutines side by side. The first to fail cancels the others, and its own error is raised."""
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
