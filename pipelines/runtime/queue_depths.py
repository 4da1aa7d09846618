"""How full each node's queues are. Only the live view asks."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from asyncrl.pipelines.runtime.actor_set import ActorSet
from asyncrl.utils.queues import Depths

POLL_SECONDS = 1.0


async def poll(actor_set: ActorSet, show: Callable[[dict[str, Depths]], None]) -> NoReturn:
    """An actor that is slow to answer keeps its last figures, and is not asked twice."""
    latest: dict[str, Depths] = {
        name: {}
        for name, spec in actor_set.specs.items()
        if spec.replaceable or actor_set.actors[name] is actor_set.buffer
    }

    async def follow(name: str) -> None:
        while True:
            with suppress(Exception):  # whatever is wrong with an actor, the driver hears of it itself
                latest[name] = await actor_set.actors[name].depths()
            await asyncio.sleep(POLL_SECONDS)

    async with asyncio.TaskGroup() as tasks:
        for name in latest:
            tasks.create_task(follow(name))
        await asyncio.sleep(POLL_SECONDS / 10)  # so that what is shown has only just been asked
        while True:
            show(_by_node(latest))
            await asyncio.sleep(POLL_SECONDS)


def node_name(actor: str) -> str:
    """A replica's name, without its number."""
    return re.sub(r"\[\d+\]$", "", actor)


def _by_node(actors: dict[str, Depths]) -> dict[str, Depths]:
    nodes: dict[str, Depths] = {}
    for name, depths in actors.items():
        total = nodes.setdefault(node_name(name), {})
        for queue, (held, most) in depths.items():
            before = total.get(queue, (0, 0))
            total[queue] = (before[0] + held, before[1] + most)
    return nodes
