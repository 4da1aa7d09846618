"""Environments that are written with `reset` and `step`."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from typing import Any

from asyncrl.data.image_parts import mixed_parts
from asyncrl.errors import require
from asyncrl.models.chat import as_messages
from asyncrl.rollout.policy import Policy
from asyncrl.types import Row, Score
from asyncrl.utils.user_code import OwnThread, is_async

CLOSE_SECONDS = 10


class Stepwise:
    """`make(row)` returns an object for one episode. Its methods are async, or all run on one thread:

    - `reset()` returns the first observation: text, an image, a list of those, or a list of messages;
    - `step(text)` returns `(observation, reward, done)`, and the episode's reward is their sum;
    - `close()`, if there is one, is called however the episode ends.
    """

    def __init__(self, make: Callable[[Row], Any]) -> None:
        require(callable(make), f"Stepwise takes a class or a function of a row, not {make!r}")
        self._make = make
        self._settings_ = {"make": make}

    async def rollout(self, row: Row, policy: Policy) -> Score:
        with closing(OwnThread()) as thread:

            async def call(function: Callable[..., Any], *arguments: Any) -> Any:
                start = function if is_async(function) else partial(thread.call, function)
                result = await start(*arguments)
                return await result if inspect.isawaitable(result) else result

            episode = await call(self._make, row)
            try:
                observation, messages, total, done = await call(episode.reset), [], 0.0, False
                with policy.until_limit():
                    while not done:
                        # Images are read now, since the next step may draw over them.
                        messages += await policy._with_marks(observed(observation))
                        reply = await policy.chat(messages)
                        observation, reward, done, *more = await call(episode.step, reply.text)
                        messages.append(reply.message)
                        total += reward
                        done = done or (len(more) == 2 and more[0])  # Gymnasium's `truncated`
                return total
            finally:
                if hasattr(episode, "close"):  # with a timeout: a hung step may still hold the thread
                    await asyncio.wait([asyncio.ensure_future(call(episode.close))], timeout=CLOSE_SECONDS)


def observed(observation: Any) -> list[Any]:
    """Returns the messages that show the model an observation."""
    if parts := mixed_parts(observation):
        return [{"role": "user", "content": parts}]
    if isinstance(observation, tuple) and len(observation) == 2 and not isinstance(observation[0], Mapping):
        return observed(observation[0])  # Gymnasium's `reset` returns (observation, info)
    if isinstance(observation, list) and observation and all(isinstance(each, str) for each in observation):
        return as_messages("".join(observation))
    return as_messages(observation if isinstance(observation, str) else observation or ())
