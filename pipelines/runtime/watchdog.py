"""Ends a run that makes no progress, and says what each actor waits for."""

import asyncio
import time
from contextlib import suppress
from typing import NoReturn

from asyncrl.actors.peers import PeerLost
from asyncrl.errors import RunError
from asyncrl.pipelines.runtime.actor_set import ActorSet

ANSWER_SECONDS = 5


async def watch(actor_set: ActorSet, timeout: float) -> NoReturn:
    """Any result, step or weight update is progress. It polls, since a stuck actor cannot report."""
    moves, since = 0, time.monotonic()
    while time.monotonic() - since < timeout:
        await asyncio.sleep(min(timeout / 4, 10))
        with suppress(TimeoutError, PeerLost):
            if (now := await asyncio.wait_for(actor_set.buffer.moves(), ANSWER_SECONDS)) != moves:
                moves, since = now, time.monotonic()
    raise RunError(f"nothing has moved for {timeout:g} s.\n{await describe(actor_set)}")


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
