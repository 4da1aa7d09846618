"""Actors on Ray. A proxy has its actor's methods, so no other actor code knows about Ray."""

from collections.abc import Awaitable, Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from asyncrl.actors.base import Actor

# Calls over this limit would wait inside Ray, where a parked `put` could shut out the call that frees it.
# Our queues are what bounds the work.
MAX_CALLS = 100_000


class Proxy:
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def __reduce__(self) -> tuple[Any, ...]:
        return Proxy, (self._handle,)

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        if method.startswith("_"):
            raise AttributeError(method)

        async def call(*arguments: Any) -> Any:
            return await getattr(self._handle, method).remote(*arguments)

        return call


def spawn(kind: type[Actor], arguments: tuple[Any, ...], *, gpus: float = 0, here: bool = False) -> Any:
    """Start an actor, on this node if `here`. It reserves no CPU, so a small machine has room for all."""
    node = ray.get_runtime_context().get_node_id()
    strategy = NodeAffinitySchedulingStrategy(node, soft=False) if here else "DEFAULT"
    options: dict[str, Any] = {"num_cpus": 0, "num_gpus": gpus, "max_concurrency": MAX_CALLS}
    return Proxy(ray.remote(kind).options(**options, scheduling_strategy=strategy).remote(*arguments))


def kill(proxy: Any) -> None:
    ray.kill(proxy._handle)


def node_address() -> str:
    """Where other actors reach this process."""
    return str(ray.util.get_node_ip_address()) if ray.is_initialized() else "127.0.0.1"
