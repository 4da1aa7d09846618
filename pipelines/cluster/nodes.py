"""The nodes of a Ray cluster: which of them may be taken away, which have been, and asking for more."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

MARKET_TYPE = "ray.io/market-type"  # Ray's own label
SHUTDOWN_SECONDS = 5  # on a node that is shut down, an engine may end this much earlier than Ray does
PROBE_SECONDS = 120  # Ray gives up on a silent node well within this


def not_spot() -> dict[str, str]:
    """A label selector for all but engines. If the driver's own node is spot, no choice would help."""
    is_spot = _node(ray.get_runtime_context().get_node_id())["Labels"].get(MARKET_TYPE) == "spot"
    return {} if is_spot else {MARKET_TYPE: "!spot"}


def is_avoided(node: dict[str, Any]) -> bool:
    """By all but engines."""
    return node["Labels"].get(MARKET_TYPE) == "spot" and bool(not_spot())


def count_gpus(*, with_spot: bool = True) -> int:
    alive = (node for node in ray.nodes() if node["Alive"])
    counted = (node for node in alive if with_spot or node["Labels"].get(MARKET_TYPE) != "spot")
    return int(sum(node["Resources"].get("GPU", 0) for node in counted))


@contextmanager
def reserved(lasting: Sequence[int], anywhere: Sequence[int] = ()) -> Iterator[Any]:
    """A placement group with a bundle for each count of GPUs. The `lasting` ones avoid spot nodes."""
    bundles = [{"GPU": float(gpus)} for gpus in (*lasting, *anywhere)]
    selectors = [not_spot()] * len(lasting) + [{}] * len(anywhere)
    group = ray.util.placement_group(bundles, strategy="PACK", bundle_label_selector=selectors)
    try:
        yield group
    finally:
        ray.util.remove_placement_group(group)


def wait_for_gpus(lasting: Sequence[int], anywhere: Sequence[int], seen: int, deadline: float) -> None:
    """Asks the autoscaler for these bundles, while Ray has the `seen` GPUs. It has no event for a change.

    A pending placement group is the request. One from `request_resources` would replace those of other
    jobs, and would outlive a driver that is killed.
    """
    if seen >= (asked := sum(lasting) + sum(anywhere)):  # so the model needs more than the settings say
        anywhere = [*anywhere, *[1] * (seen + 1 - asked)]
    with reserved(lasting, anywhere):
        while count_gpus() == seen and time.monotonic() < deadline:
            time.sleep(1)


async def name_if_lost(node_id: str) -> str | None:
    """An actor's call can fail before Ray knows that its node has gone, so the node is tried too."""
    if node_id == ray.get_runtime_context().get_node_id():
        return None
    node = await asyncio.to_thread(_node, node_id)
    name = f"{node['NodeManagerAddress']} ({node_id[:8]})"
    if node["Alive"]:
        await asyncio.sleep(SHUTDOWN_SECONDS)
        where = NodeAffinitySchedulingStrategy(node_id, soft=False)
        probe = ray.remote(lambda: None).options(num_cpus=0, scheduling_strategy=where).remote()
        with suppress(TimeoutError, ray.exceptions.RayError):
            try:
                await asyncio.wait_for(probe, PROBE_SECONDS)
            except ray.exceptions.TaskUnschedulableError:  # it is dead, or is being drained
                return name
        node = await asyncio.to_thread(_node, node_id)
    return None if node["Alive"] else name


def _node(node_id: str) -> dict[str, Any]:
    # Ray keeps only so many dead nodes.
    forgotten = {"Alive": False, "NodeManagerAddress": "of unknown address"}
    return next((node for node in ray.nodes() if node["NodeID"] == node_id), forgotten)
