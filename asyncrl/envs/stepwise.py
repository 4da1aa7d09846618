"""Environments that are written with `reset` and `step`."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from asyncrl.chat import Messages
from asyncrl.errors import require
from asyncrl.messages import Row, Score
from asyncrl.policy import Policy
from asyncrl.usercode import is_async


class Stepwise:
    """`make(row)` gives an object for one episode, whose methods may be async or run in threads:

    - `reset()` gives the first observation: text, or a list of messages;
    - `step(text)` gives `(observation, reward, done)`, and the episode's reward is the sum of these;
    - `close()`, if there is one, is called however the episode ends.
    """

    def __init__(self, make: Callable[[Row], Any]) -> None:
        require(callable(make), f"Stepwise takes a class or a function of a row, not {make!r}")
        self._make = make
        self._settings_ = {"make": make}

    async def rollout(self, row: Row, policy: Policy) -> Score:
        episode = await _call(self._make, row)
        try:
            messages, total, done = _messages(await _call(episode.reset)), 0.0, False
            with policy.until_limit():
                while not done:
                    reply = await policy.chat(messages)
                    observation, reward, done = await _call(episode.step, reply.text)
                    messages += [reply.message, *_messages(observation)]
                    total += reward
            return total
        finally:
            if hasattr(episode, "close"):
                await _call(episode.close)


def _messages(observation: str | Messages | None) -> list[Any]:
    return (
        [{"role": "user", "content": observation}] if isinstance(observation, str) else [*(observation or ())]
    )


async def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    result = function(*arguments) if is_async(function) else await asyncio.to_thread(function, *arguments)
    return await result if inspect.isawaitable(result) else result
