"""Polls how full each node's queues are, for the live view."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from asyncrl.actors import Buffer
from asyncrl.pipelines.runtime.actor_set import ActorSet
from asyncrl.utils.queues import Depths

POLL_SECONDS = 1.0


async def poll(actor_set: ActorSet, show: Callable[[dict[str, Depths]], None]) -> NoReturn:
    """An actor that is slow to answer keeps its last figures, and is not asked twice."""
    specs = actor_set.specs.items()
    has_queues = (name for name, spec in specs if spec.replaceable or isinstance(spec.node, Buffer))
    latest: dict[str, Depths] = {name: {} for name in has_queues}

    async def follow(name: str) -> None:
        while True:
            with suppress(Exception):  # the driver notices a failed actor by itself
                latest[name] = await actor_set.actors[name].depths()
            await asyncio.sleep(POLL_SECONDS)

    async with asyncio.TaskGroup() as tasks:
        for name in latest:
            tasks.create_task(follow(name))
        await asyncio.sleep(POLL_SECONDS / 10)  # so that each frame shows fresh answers
        while True:
            show(_by_node(latest, actor_set))
            await asyncio.sleep(POLL_SECONDS)


def _by_node(actors: dict[str, Depths], actor_set: ActorSet) -> dict[str, Depths]:
    nodes: dict[str, Depths] = {}
    for name, depths in actors.items():
        if actor_set.specs[name].generator is not None and name not in actor_set.working:
            continue
        total = nodes.setdefault(actor_set.node_name(name), {})
        for queue, (size, capacity) in depths.items():
            before = total.get(queue, (0, 0))
            total[queue] = (before[0] + size, before[1] + capacity)
    return nodes
