"""Pings one actor, and decides when it is frozen."""

import asyncio
from collections.abc import Callable
from typing import Any

from asyncrl.pipelines.cluster.host import ActorSpec, Host
from asyncrl.utils.tasks import gather_within

INTERVAL = 5.0  # seconds between pings, at most
LONGEST_CALL = 1800.0  # for a node that has no timeout of its own


class Heartbeat:
    def __init__(
        self, actor: Any, spec: ActorSpec, host: Host, limit: float, warn: Callable[[str], None]
    ) -> None:
        self._actor, self._spec, self._host, self._limit, self._warn = actor, spec, host, limit, warn
        self._interval = min(INTERVAL, limit / 6)
        self._has_answered = self._has_warned = False
        self.silence = 0.0  # counted in intervals, so it stands still while the driver is suspended

    async def until_frozen(self) -> str:
        """Returns the cause. Raises PeerLost if the actor dies."""
        while True:
            await asyncio.sleep(self._interval)
            ping = asyncio.ensure_future(self._actor.check_work(self._interval, self._limit))
            try:
                if cause := await self._wait_for(ping):
                    return cause
            finally:
                ping.cancel()

    async def _wait_for(self, ping: asyncio.Future[str | None]) -> str | None:
        """Users' code may block an event loop and be healthy, until its node's timeout has failed it."""
        longest = max(self._limit, getattr(self._spec.node, "timeout", LONGEST_CALL))
        while not (await asyncio.wait([ping], timeout=self._interval))[0]:
            self.silence += self._interval
            if self.silence < self._limit:
                continue
            [stopped] = await gather_within(LONGEST_CALL, [self._host.is_stopped(self._actor)])
            if stopped is True and not ping.done():
                return f"its process is stopped, and has not answered for {self.silence:.0f} s"
            if self._has_answered and not ping.done():  # until then, it may be waiting for a GPU
                blocked = f"event loop has been blocked for {self.silence:.0f} s"
                if self.silence >= longest:
                    return f"its {blocked}"
                if not self._has_warned:
                    self._has_warned, kind = True, type(self._spec.node).__name__
                    self._warn(f"a {kind}'s {blocked}; at {longest:g} s it counts as frozen")
        self.silence, self._has_answered = 0, True
        return ping.result()
