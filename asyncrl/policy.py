"""The model, as an environment sees it during one episode."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct, structs

from asyncrl.chat import Messages
from asyncrl.engines import Engine, Request, Sample
from asyncrl.messages import Finish, Sampling, TokenSequence, Trajectory, merge_spans
from asyncrl.seeds import derive_seed


class Reply(Struct, frozen=True):
    """One turn of the model."""

    text: str  # without special tokens, and cut before a stop string
    tokens: list[int]  # exactly as sampled
    finish: Finish


class _Turn(Struct, frozen=True):
    prompt: tuple[int, ...]
    sample: Sample
    text: str
    rendered: str | None  # the prompt as text, if it came from messages

    @property
    def tokens(self) -> tuple[int, ...]:
        return (*self.prompt, *self.sample.tokens)


class Policy:
    """Samples from the model, and records each turn for training."""

    def __init__(self, engine: Engine, sampling: Sampling, seed: int) -> None:
        self.info: dict[str, Any] = {}  # becomes the trajectory's info
        self._engine = engine
        self._sampling = sampling
        self._seed = seed
        self._turns: list[_Turn] = []
        self._requests: list[Request] = []
        self._built: Trajectory | None = None  # a reward and the runtime both ask for it

    async def chat(
        self,
        messages: str | Messages,
        *,
        max_new_tokens: int | None = None,
        stop: Sequence[str] | None = None,
    ) -> Reply:
        """Answer a conversation, or a single user message.

        If the conversation carries on from the last reply, only the new text is encoded.
        """
        chat = self._engine.chat
        text = chat.render([{"role": "user", "content": messages}] if isinstance(messages, str) else messages)
        if self._turns and (last := self._turns[-1]).rendered is not None:
            so_far = last.rendered + chat.decode(last.sample.tokens, special=True)
            if text.startswith(so_far):
                prompt = last.tokens + chat.encode(text.removeprefix(so_far))
                return await self._take_turn(prompt, text, max_new_tokens, stop)
        return await self._take_turn(chat.start(text), text, max_new_tokens, stop)

    async def sample(
        self, tokens: Sequence[int], *, max_new_tokens: int | None = None, stop: Sequence[str] | None = None
    ) -> Reply:
        """Continue these tokens."""
        return await self._take_turn(tuple(map(int, tokens)), None, max_new_tokens, stop)

    def encode(self, text: str) -> list[int]:
        """The tokens of `text`, with no special token added."""
        return list(self._engine.chat.encode(text))

    def trajectory(self) -> Trajectory:
        """The episode so far. A turn whose prompt does not extend the turn before starts a new sequence."""
        if self._built is not None and self._built.info is self.info:
            return self._built
        runs: list[list[_Turn]] = []
        for turn in self._turns:
            if runs and turn.prompt[: len(before := runs[-1][-1].tokens)] == before:
                runs[-1].append(turn)
            else:
                runs.append([turn])
        text = "\n".join(turn.text for turn in self._turns)
        self._built = Trajectory(tuple(map(_sequence, runs)), text, info=self.info)
        return self._built

    @property
    def tokens_sampled(self) -> int:
        """So far, counting turns that have not ended."""
        return sum(request.progress for request in self._requests)

    async def _take_turn(
        self, prompt: tuple[int, ...], rendered: str | None, limit: int | None, stop: Sequence[str] | None
    ) -> Reply:
        engine, sampling = self._engine, self._sampling
        room = engine.context_length - len(prompt)
        if not prompt or room < 1:
            raise ValueError(
                f"the prompt has {len(prompt)} tokens; it may have 1 to {engine.context_length - 1}"
            )
        if min(prompt) < 0 or max(prompt) >= engine.vocab_size:
            raise ValueError(f"the prompt has a token outside the model's vocabulary of {engine.vocab_size}")
        limit = min(room, sampling.max_new_tokens if limit is None else limit)
        stop = sampling.stop if stop is None else (stop,) if isinstance(stop, str) else tuple(stop)
        sampling = structs.replace(sampling, max_new_tokens=limit, stop=stop)

        request = Request(prompt, sampling, derive_seed(self._seed, len(self._requests)))
        self._requests.append(request)
        sample = await engine.sample(request)

        text = engine.chat.decode(sample.tokens)
        text = text[: min((text.index(string) for string in stop if string in text), default=len(text))]
        self._turns.append(_Turn(prompt, sample, text, rendered))
        self._built = None
        return Reply(text, list(sample.tokens), sample.finish)


def _sequence(turns: list[_Turn]) -> TokenSequence:
    tokens = np.array(turns[-1].tokens, np.int32)
    mask = np.zeros(len(tokens), bool)
    logprobs = np.zeros(len(tokens), np.float32)
    for turn in turns:
        sampled = slice(len(turn.prompt), len(turn.prompt) + len(turn.sample.tokens))
        mask[sampled] = True
        logprobs[sampled] = array("f", turn.sample.logprobs)
    versions = merge_spans([span for turn in turns for span in turn.sample.versions])
    return TokenSequence(tokens, mask, logprobs, versions, turns[-1].sample.finish)
