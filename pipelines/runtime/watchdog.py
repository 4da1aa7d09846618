"""Notices a crash or a run that makes no progress, and says what each actor waits for."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from asyncrl.actors.peers import PeerLost
from asyncrl.pipelines.runtime.actor_set import ActorSet
from asyncrl.pipelines.runtime.failures import Crash, failure
from asyncrl.utils.tasks import gather_within

ANSWER_SECONDS = 5


async def check_for_crash(actor_set: ActorSet) -> None:
    """An actor also fails when one that it calls has died. Then the dead one is the cause."""
    actors = {name: actor_set.actors[name] for name, s in actor_set.specs.items() if not s.replaceable}
    pings = await gather_within(ANSWER_SECONDS, (actor.ping() for actor in actors.values()))
    for (name, actor), answer in zip(actors.items(), pings, strict=True):
        frozen = actor_set.pool.frozen(actor)
        if frozen or (isinstance(answer, Exception) and not isinstance(answer, TimeoutError)):
            raise Crash(failure(name, answer, frozen)) from None


async def until_stalled(actor_set: ActorSet, timeout: float, waits_for_gpus: Callable[[], bool]) -> str:
    """Returns a report after `timeout` seconds with no progress. It polls: a stuck actor cannot call."""
    seen, still, interval = 0, 0.0, min(timeout / 4, 10)
    while still < timeout:
        await asyncio.sleep(interval)
        if not waits_for_gpus():  # which has a timeout of its own
            still += interval  # not by the clock, which runs on while the whole job is suspended
        with suppress(TimeoutError, PeerLost):
            async with asyncio.timeout(ANSWER_SECONDS):  # wait_for can swallow a cancellation in Python 3.11
                count = await actor_set.buffer.progress_count()
            if count != seen:
                seen, still = count, 0
    return f"nothing has moved for {timeout:g} s.\n{await describe(actor_set)}"


async def describe(actor_set: ActorSet) -> str:
    reports = await asyncio.gather(*(_report(actor_set, name) for name in actor_set.actors))
    states, stacks = ("\n".join(filter(None, texts)) for texts in zip(*reports, strict=True))
    return f"{states}\n\n{stacks}"


async def _report(actor_set: ActorSet, name: str) -> tuple[str, str]:
    if actor_set.pool.is_pending(actor_set.actors[name]):
        return f"  {name} waits for Ray to find room for it", ""
    try:
        state, stacks = await asyncio.wait_for(actor_set.actors[name].report(), ANSWER_SECONDS)
    except TimeoutError:
        causes = "it is stopped, its event loop is blocked, or Ray has no room for it"
        return f"  {name} does not answer: {causes}", ""
    except PeerLost:
        return f"  {name} is dead", ""
    return f"  {name} {state}", f"Stacks of {name}:\n{stacks}"
