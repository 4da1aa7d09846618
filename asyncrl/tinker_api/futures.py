"""The results that clients poll for."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from msgspec import Struct

from asyncrl.errors import ConfigError, one_line

KEPT_UNREAD, KEPT_READ = 3600.0, 60.0  # seconds; kept after a read, since the response may get lost

Value = bytes | dict[str, Any]  # protobuf, or JSON


class Missing(LookupError):
    """A session, model, sampler or checkpoint does not exist, or has expired."""


class Busy(Exception):
    """A queue is full, and the client should retry later."""


class _Future(Struct):
    done: asyncio.Event
    value: Value = b""
    expires: float = float("inf")


class Futures:
    def __init__(self) -> None:
        self._futures: dict[str, _Future] = {}

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._futures

    def promise(self, request_id: str) -> None:
        self._futures[request_id] = _Future(asyncio.Event())

    def settle(self, request_id: str, value: Value | BaseException) -> None:
        result = self._futures[request_id]
        result.value = _failure(value) if isinstance(value, BaseException) else value
        result.expires = time.monotonic() + KEPT_UNREAD
        result.done.set()

    async def fetch(self, request_id: str, seconds: float) -> Value | None:
        """Waits for the result, and returns None if it is not ready within `seconds`."""
        if (result := self._futures.get(request_id)) is None:
            raise Missing(f"the result of {request_id} has expired, or the server has been restarted")
        with suppress(TimeoutError):
            await asyncio.wait_for(result.done.wait(), seconds)
            result.expires = min(result.expires, time.monotonic() + KEPT_READ)
            return result.value
        return None

    def expire(self, now: float) -> None:
        self._futures = {name: each for name, each in self._futures.items() if each.expires > now}


def _failure(error: BaseException) -> Value:
    """Encodes a failure as a normal response: after an HTTP 5xx the SDK would poll forever."""
    if isinstance(error, ConfigError | Missing):
        return {"error": str(error), "category": "user"}
    return {"error": one_line(error), "category": "server"}
