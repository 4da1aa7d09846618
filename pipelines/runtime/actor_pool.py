"""Spawns, watches and closes actors, and counts their failures. Pipelines and the server both use it."""

import asyncio
from collections.abc import Callable
from typing import Any

from asyncrl.errors import RunError
from asyncrl.pipelines.cluster.host import ActorSpec, Host
from asyncrl.utils.tasks import gather_within

CLOSE_SECONDS = 20


class ActorPool:
    def __init__(self, host: Host, max_restarts: int, warn: Callable[[str], None]) -> None:
        self._host, self._max_restarts, self._warn = host, max_restarts, warn
        self._alive: list[Any] = []
        self._runs: dict[Any, asyncio.Task[None]] = {}
        self._failures: list[object] = []

    def spawn(self, spec: ActorSpec) -> Any:
        self._alive.append(actor := self._host.spawn(spec))
        return actor

    def watch(self, actor: Any) -> asyncio.Task[None]:
        """The actor's one `run` call, which ends if it fails, dies or is closed."""
        if actor not in self._runs:
            self._runs[actor] = asyncio.create_task(actor.run())
        return self._runs[actor]

    async def close(self, *actors: Any) -> None:
        """Gives them time to clean up, and kills them."""
        self._alive = [actor for actor in self._alive if actor not in actors]
        try:
            await gather_within(0, (self._runs[actor] for actor in actors if actor in self._runs))  # cancels
            await gather_within(CLOSE_SECONDS, (actor.close() for actor in actors))
        finally:  # even for a caller that is cancelled, or they would keep their GPUs
            for actor in actors:
                self._host.kill(actor)

    async def close_all(self) -> None:
        await self.close(*self._alive)

    def count_failure(self, cause: object, remedy: str) -> None:
        self._failures.append(cause)
        if (count := len(self._failures)) <= self._max_restarts:
            self._warn(f"{cause}\n{remedy} (restart {count} of at most {self._max_restarts})")

    def check_restarts(self) -> None:
        """Raises once there have been too many, with the first cause: later ones may only follow from it."""
        if len(self._failures) > self._max_restarts:
            last = f"\n\nGiven up after {self._max_restarts} restarts. The last cause: {self._failures[-1]}"
            raise RunError(f"{self._failures[0]}{last if self._max_restarts else ''}") from None
