"""Every use of Ray's private modules. Check them before raising Ray's ceiling in pyproject.toml."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._private import ray_constants, state, worker
from ray._private.node import Node
from ray._private.ray_logging import global_worker_stdstream_dispatcher as dispatcher

_PRINTER = "ray_print_logs"


def start_private_ray() -> None:
    """Starts Ray on loopback, and without its API server, which always asks cloud metadata addresses."""
    before = ray_constants.ENABLE_RAY_CLUSTER, Node.start_api_server
    ray_constants.ENABLE_RAY_CLUSTER = False  # its environment variable was read when Ray was imported
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    try:
        ray.init("local", include_dashboard=False, logging_level=logging.WARNING)
    finally:
        ray_constants.ENABLE_RAY_CLUSTER, Node.start_api_server = before  # type: ignore[method-assign]
    # Its processes have SIGTERM blocked, so Ray would wait in vain for each of them to end.
    node: Any = worker._global_node
    kill_all = node.kill_all_processes
    node.kill_all_processes = lambda **options: kill_all(**options | {"allow_graceful": False})


def find_process(handle: Any) -> tuple[str, int] | None:
    """Returns an actor's node and process id. The public way needs the API server."""
    actor = state.actors(handle._actor_id.hex())
    is_running = actor.get("Pid") and actor["State"] != "DEAD"
    return (actor["Address"]["NodeID"], actor["Pid"]) if is_running else None


def find_node(handle: Any) -> str | None:
    """Returns the id of the node that an actor was given, even if it is dead."""
    node = state.actors(handle._actor_id.hex()).get("Address", {}).get("NodeID")
    return node if node and node != ray.NodeID.nil().hex() else None


@contextmanager
def intercept_output(take: Callable[[dict[str, Any]], bool]) -> Iterator[None]:
    """Offers each batch of the workers' lines to `take`. Ray prints those for which it returns false."""
    printer = dict(dispatcher.handlers).get(_PRINTER)
    if printer:  # or else whoever joined Ray has turned its forwarding off
        dispatcher.add_handler("asyncrl", lambda batch: take(batch) or printer(batch))
        dispatcher.remove_handler(_PRINTER)
    try:
        yield
    finally:
        if printer:
            dispatcher.remove_handler("asyncrl")
            dispatcher.add_handler(_PRINTER, printer)
