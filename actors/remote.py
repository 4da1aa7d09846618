"""Puts actors on Ray. A proxy has its actor's methods, so no other actor code knows about Ray."""

import os
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import ray

from asyncrl.actors.base import Actor
from asyncrl.actors.peers import PeerLost
from asyncrl.utils import descendants, signals

# Calls over this limit would wait inside Ray, where a waiting `put` could block the call that frees it.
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
            try:
                return await getattr(self._handle, method).remote(*arguments)
            except ray.exceptions.RayActorError as error:
                raise PeerLost(str(error)) from None

        return call


def spawn(
    kind: type[Actor],
    arguments: tuple[Any, ...],
    *,
    gpus: float = 0,
    where: Any = "DEFAULT",
    has_children: bool = False,
    labels: Mapping[str, str] = {},
) -> Any:
    """`where` is a scheduling strategy, and `labels` a selector of nodes.

    With `has_children`, the processes that it starts end with it.
    No CPU is reserved, so a small machine has room for every actor.
    """
    options: dict[str, Any] = {"num_cpus": 0, "num_gpus": gpus, "max_concurrency": MAX_CALLS}
    options["enable_task_events"] = False  # Ray would record each of thousands of calls a second
    options |= {"label_selector": dict(labels)} if labels else {}

    def in_own_process(self: Actor, *arguments: Any) -> None:
        signals.ignore_blocked_sigterm()
        if gpus:
            _show_only_own_gpus()
        if has_children:
            descendants.end_descendants_with_this_process()
        kind.__init__(self, *arguments)

    remote_kind: Any = ray.remote(type(kind.__name__, (kind,), {"__init__": in_own_process}))
    return Proxy(remote_kind.options(**options, scheduling_strategy=where).remote(*arguments))


def _show_only_own_gpus() -> None:
    """Ray does this too, unless its RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES is set.

    Ray lists the GPUs in a different order in each process, so they are sorted.
    """
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(sorted(map(str, ray.get_gpu_ids())))


def kill(proxy: Any) -> None:
    ray.kill(proxy._handle)


def node_address() -> str:
    return str(ray.util.get_node_ip_address()) if ray.is_initialized() else "127.0.0.1"
