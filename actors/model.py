"""One replica of a `Model`: an engine whose weights never change."""

import asyncio
import itertools
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from msgspec import structs

from asyncrl.actors.engine_base import EngineActor
from asyncrl.actors.peers import PeerLost, Peers
from asyncrl.config.generator import Generator
from asyncrl.engines import Engine, EngineSettings
from asyncrl.errors import ConfigError
from asyncrl.models.chat import Messages, load_tokenizer
from asyncrl.rollout.conversation import Reply
from asyncrl.rollout.policy import Policy
from asyncrl.types import Array, ImageSpan, Sampling
from asyncrl.utils.queues import Depths

T = TypeVar("T")

FAILURE_SECONDS = 5  # an engine that has failed in a call ends its `run` within this time


class ModelActor(EngineActor):
    def __init__(self, settings: EngineSettings, policy: Generator) -> None:
        """`policy` names the model whose tokens are scored."""
        super().__init__(settings)
        self._policy = policy
        self._has_failed = asyncio.Event()
        self._mismatched: dict[int, str] = {}
        self._image_token = -1  # the policy's, if it is shown images
        self._scores_images = False

    async def start(self, peers: Peers) -> None:
        await super().start(peers)
        await self._build()
        own = self._settings.spec
        if isinstance(own.engine, str) and isinstance(self._policy.engine, str):
            self._mismatched = await asyncio.to_thread(_mismatched_tokens, self._policy, own)
            if self._policy.images:
                found = await asyncio.to_thread(_compare_images, self._policy, own)
                self._image_token, self._scores_images = found

    async def run(self) -> None:
        try:
            await self._engine.run()
        finally:
            self._has_failed.set()

    async def chat(
        self, messages: str | Messages, sampling: Sampling, seed: int, options: Mapping[str, Any]
    ) -> Reply:
        policy = Policy(cast(Engine, self._watched), sampling, seed)
        return await self._unless_broken(policy.chat(messages, **options))

    async def score(self, tokens: list[int], images: Sequence[ImageSpan] = ()) -> Array:
        if images and not self._scores_images:
            needs = "images=True and the same image processor"
            raise ValueError(f"to score the policy's images, it needs {needs}")
        if not images and (self._image_token, self._image_token) in itertools.pairwise(tokens):
            raise ValueError("these tokens stand for images; pass the sequence's `images` too")
        vocabulary, longest = self._engine.vocab_size, self._engine.context_length - 1
        if not 0 < len(tokens) <= longest:
            raise ValueError(f"it can score 1 to {longest} tokens, and was given {len(tokens)}")
        for token in tokens:
            if token in self._mismatched:
                difference = self._mismatched[token]
                raise ValueError(f"its tokenizer is not the policy's: token {token} {difference}")
            if not 0 <= token < vocabulary:
                raise ValueError(f"token {token} is outside its vocabulary of {vocabulary}")
        if len(tokens) == 1:
            return np.zeros(1, np.float32)
        scored = await self._unless_broken(self._watched.score(tokens, None, images))
        return np.array([0, *scored], np.float32)

    async def depths(self) -> Depths:
        return {}

    def describe(self) -> str:
        return "serves calls" if hasattr(self, "_engine") else "is loading its engine"

    async def _unless_broken(self, call: Awaitable[T]) -> T:
        """Raises PeerLost if the engine has failed, so that the caller tries another replica."""
        try:
            return await call
        except (ValueError, TypeError):
            raise
        except Exception as error:
            try:
                await asyncio.wait_for(self._has_failed.wait(), FAILURE_SECONDS)
            except TimeoutError:
                raise error from None
            raise PeerLost("its engine has failed") from error


def _compare_images(policy: Generator, own: Generator) -> tuple[int, bool]:
    """Returns the policy's image token, and whether the two would process an image alike."""
    from asyncrl.models.image_processor import processor_for
    from asyncrl.models.vision_check import TrialPrompt

    theirs: Any = processor_for(policy)
    try:
        ours = processor_for(structs.replace(own, image_options=policy.image_options))
    except ConfigError:  # it lacks those options
        ours = None
    return theirs.syntax.token_id, ours is not None and TrialPrompt(ours).images == TrialPrompt(theirs).images


def _mismatched_tokens(policy: Generator, own: Generator) -> dict[int, str]:
    """Returns the ids that stand for other text in the two tokenizers, each with the difference."""
    theirs, ours = (
        {number: text for text, number in load_tokenizer(each.model, each.options).get_vocab().items()}
        for each in (policy, own)
    )
    return {
        number: f"is {text!r} to the policy, and {repr(ours[number]) if number in ours else 'unknown'} to it"
        for number, text in theirs.items()
        if ours.get(number) != text
    }
