"""Runs actors in this process, without Ray."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from asyncrl.actors.base import Actor
from asyncrl.actors.peers import PeerLost
from asyncrl.utils.background import Background


class LocalActor:
    """Replaces a Ray actor's proxy. After `die`, pending and new calls raise PeerLost."""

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
                await asyncio.wait([task])  # as in Ray, cancelling the caller does not cancel the call
            if self.dead:
                raise PeerLost("it was killed")
            return task.result()

        return call

    def die(self) -> None:
        self.dead = True
        self._calls.cancel()
