"""Notices a run that makes no progress, and says what each actor waits for."""

import asyncio
from contextlib import suppress

from asyncrl.actors.peers import PeerLost
from asyncrl.pipelines.runtime.actor_set import ActorSet

ANSWER_SECONDS = 5


async def watch(actor_set: ActorSet, timeout: float) -> str:
    """Returns once there is no result, step or weight update. It polls: a stuck actor cannot report."""
    moves, still, interval = 0, 0.0, min(timeout / 4, 10)
    while still < timeout:
        await asyncio.sleep(interval)
        still += interval  # not by the clock, which runs on while the whole job is suspended
        with suppress(TimeoutError, PeerLost):
            if (now := await asyncio.wait_for(actor_set.buffer.moves(), ANSWER_SECONDS)) != moves:
                moves, still = now, 0
    return f"nothing has moved for {timeout:g} s.\n{await describe(actor_set)}"


async def describe(actor_set: ActorSet) -> str:
    reports = await asyncio.gather(*(_report(actor_set, name) for name in actor_set.actors))
    states, stacks = ("\n".join(filter(None, texts)) for texts in zip(*reports, strict=True))
    return f"{states}\n\n{stacks}"


async def _report(actor_set: ActorSet, name: str) -> tuple[str, str]:
    try:
        state, stacks = await asyncio.wait_for(actor_set.actors[name].report(), ANSWER_SECONDS)
    except TimeoutError:
        return (
            f"  {name} does not answer: it is stopped, its event loop is blocked, or Ray has no room for it",
            "",
        )
    except PeerLost:
        return f"  {name} is dead", ""
    return f"  {name} {state}", f"Stacks of {name}:\n{stacks}"
