"""Asks a server's actor whether it can work. The pool waits longer, since it kills a frozen actor."""

from typing import Any

from asyncrl.errors import one_line
from asyncrl.pipelines.cluster.host import Host
from asyncrl.pipelines.runtime.actor_pool import ActorPool
from asyncrl.utils.tasks import gather_within

ANSWER_SECONDS = 1.0
NODE_SECONDS = 20.0  # asking a node about a process may have to start another there


async def find_fault(actor: Any, host: Host, pool: ActorPool, freeze_timeout: float) -> str | None:
    """Returns None for an actor that is only busy."""
    [answer] = await gather_within(ANSWER_SECONDS, [actor.fault()])
    if not isinstance(answer, TimeoutError):
        return one_line(answer) if isinstance(answer, Exception) else answer
    if (silence := pool.silence(actor)) >= freeze_timeout:
        return f"it has not answered for {silence:.0f} s"
    [stopped] = await gather_within(NODE_SECONDS, [host.is_stopped(actor)])
    if isinstance(stopped, Exception):
        return f"it does not answer, and its process cannot be found ({one_line(stopped)})"
    return "its process is stopped" if stopped else None
