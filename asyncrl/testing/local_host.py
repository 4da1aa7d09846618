"""Actors in this process."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from asyncrl.actors.base import Actor
from asyncrl.actors.peers import PeerLost
from asyncrl.utils.background import Background


class LocalActor:
    """Stands in for Ray's proxy, and can be killed as an actor can: its calls end, and raise PeerLost."""

    def __init__(self, actor: Actor) -> None:
        self.actor, self.dead = actor, False
        self._calls = Background()

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]] | Any:
        if name.startswith("_"):
            return getattr(self.actor, name)

        async def call(*arguments: Any) -> Any:
            await asyncio.sleep(0)
            if not self.dead:
                task = self._calls.start(getattr(self.actor, name)(*arguments))
                await asyncio.wait([task])  # a caller that gives up does not cancel the call
            if self.dead:
                raise PeerLost("it was killed")
            return task.result()

        return call

    def die(self) -> None:
        self.dead = True
        self._calls.cancel()
