"""The base class of all actors. They are plain asyncio objects, which `remote` puts on Ray."""

import gc

from asyncrl.actors.peers import Peers
from asyncrl.utils.queues import Signal
from asyncrl.utils.stacks import stacks
from asyncrl.utils.tasks import until_cancelled


class Actor:
    """An actor is built, started, run and closed, in that order. No actor runs until all have started."""

    _peers: Peers

    def __init__(self) -> None:
        self._changed = Signal()

    async def start(self, peers: Peers) -> str | None:
        """Loads whatever is slow to load. May return a line for the user."""
        self._peers = peers
        return None

    async def run(self) -> None:
        """Runs all of the actor's loops. The driver waits on this call, so no failure goes unseen."""
        raise NotImplementedError

    async def close(self) -> None:
        pass

    async def ping(self) -> bool:
        return True

    async def check_work(self, interval: float, limit: float) -> str | None:
        """Called every `interval` seconds. Returns why its work is frozen, if `limit` seconds show that."""
        return None

    async def wait_forever(self) -> None:
        """Never returns, so that the death of an actor which has finished is still seen."""
        await until_cancelled()

    async def rewire(self, peers: Peers) -> None:
        """Called when a generator or a stage has been replaced."""
        self._peers = peers
        self._changed.fire()

    async def report(self) -> tuple[str, str]:
        """For the watchdog: what this actor waits for, and its stacks."""
        return self.describe() if hasattr(self, "_peers") else "has not started", stacks()

    def describe(self) -> str:
        raise NotImplementedError


def describe_path(who: str, why_plain: str | None) -> str:
    return f"the {who} takes the " + (f"plain path ({why_plain})" if why_plain else "fast path")


def freeze_gc() -> None:
    """Call after start-up, or each garbage collection walks all of torch's objects and every episode."""
    gc.freeze()
    gc.set_threshold(50_000)
