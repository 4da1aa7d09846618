"""The model, as an environment sees it during one episode."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from msgspec import structs

from asyncrl.config.generator import Limits
from asyncrl.engines import Engine, Request, Sample
from asyncrl.models.chat import Messages, as_messages
from asyncrl.models.reasoning import REASONING_ENDED, ends_reasoning, opener_in, opens_reasoning
from asyncrl.models.replies import MISREAD
from asyncrl.models.template import split_prefill
from asyncrl.models.tool_calls import normalise
from asyncrl.rollout.conversation import (
    Asked,
    Reply,
    SampledReply,
    Turn,
    ask,
    extend_prefix,
    sequences,
    text_versions,
)
from asyncrl.rollout.images import GroupImages
from asyncrl.rollout.timers import Timers
from asyncrl.types import Sampling, Trajectory
from asyncrl.utils.pacer import Pacer
from asyncrl.utils.seeds import derive_seed

_PROMPT_END = 16  # tokens, enough to hold the marker that opens reasoning
_CUT_OFF = ("max_output_tokens", "finish_reason='length'", "length limit was reached")  # in clients' errors
_TOKENIZERS = ThreadPoolExecutor(4, "tokenizer")  # the loop's own threads may all be waiting for a turn


class LimitReached(ValueError):
    """The episode may take no more turns."""


class Policy:
    """Samples from the model, and records each turn for training."""

    def __init__(
        self,
        engine: Engine,
        sampling: Sampling,
        seed: int,
        limits: Limits = Limits(),
        serve: Callable[["Policy"], str] | None = None,
        timers: Timers | None = None,
        pacer: Pacer | None = None,
        images: GroupImages | None = None,
    ) -> None:
        self.info: dict[str, Any] = {}  # becomes the trajectory's info
        self._refusals: set[str] = set()  # the reasons for which turns were refused
        self._warnings: set[str] = set()  # each is shown once in a run
        self._at_limit = False  # a turn was refused, and none has started since
        self._engine, self._sampling, self._seed = engine, sampling, seed
        self._limits, self._serve, self._pacer = limits, serve, pacer
        self._timers, self._images = Timers(timers), images or GroupImages()
        self._began = time.monotonic()
        self._turns: list[Turn] = []
        self._requests: list[Request] = []
        self._reserved = 0  # tokens sampled, plus the most that turns in flight may sample
        self._in_flight: set[asyncio.Future[None]] = set()
        self._in_order = asyncio.Lock()  # so that turns get their seeds in the order of the calls
        self._built: Trajectory | None = None  # cached: both a reward and the runtime ask for it

    async def chat(
        self,
        messages: str | Messages,
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        max_new_tokens: int | None = None,
        stop: Sequence[str] | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> Reply:
        """Answer a conversation, or a single user message. `tools` are JSON schemas, as OpenAI takes them.

        If it ends with the start of the assistant's turn, the model goes on from there. If it continues
        from an earlier reply, only what follows that reply is tokenized. A content may have image parts.
        """
        chat = self._engine.chat.with_options(template_options)
        plain = [*map(normalise, as_messages(messages))]
        if not plain:
            raise ValueError("the conversation has no messages")
        if tools and chat.replies.fault:
            self._warnings.add(MISREAD.format(chat.replies.fault))
        async with self._in_order:
            if not all(isinstance(each["content"], str) for each in plain):
                plain = await self._with_marks(plain)
            asked = ask(plain, list(tools), self._turns, chat)
            prompt = extend_prefix(self._turns, asked, chat)
            if not prompt and self._turns:  # a whole history at each turn would hold up other episodes
                loop = asyncio.get_running_loop()
                prompt = await loop.run_in_executor(_TOKENIZERS, chat.start, asked.rendered)
        return await self._take_turn(prompt or chat.start(asked.rendered), asked, max_new_tokens, stop)

    async def sample(
        self, tokens: Sequence[int], *, max_new_tokens: int | None = None, stop: Sequence[str] | None = None
    ) -> Reply:
        """Continue these tokens."""
        async with self._in_order:
            prompt = tuple(map(int, tokens))
        if prompt and min(prompt) < 0:  # a negative token would be taken for an image's
            raise self._outside_vocabulary()
        return await self._take_turn(prompt, None, max_new_tokens, stop)

    def encode(self, text: str) -> list[int]:
        """Tokenizes `text` without adding special tokens."""
        return list(self._engine.chat.encode(text))

    @property
    def base_url(self) -> str:
        """An endpoint for OpenAI's and Anthropic's clients. It records its turns in this episode."""
        if self._serve is None:
            raise RuntimeError("base_url is available only on a policy that a generator created")
        return self._serve(self)

    @contextmanager
    def until_limit(self) -> Iterator[None]:
        """Suppresses LimitReached, unless no turn has been taken yet."""
        try:
            yield
        except LimitReached:
            if not self._turns:
                raise
            self._stop_at_limit()

    def trajectory(self) -> Trajectory:
        """Returns the episode so far."""
        if self._built is not None and self._built.info is self.info:
            return self._built
        made = sequences(self._turns, partial(self._images.find, chat=self._engine.chat))
        if self._at_limit and made:
            made[-1] = structs.replace(made[-1], finish="length")
        self.info.pop(REASONING_ENDED, None)
        if made and opens_reasoning(*self._prompt_text((last := self._turns[-1]).prompt, last.asked)):
            self.info[REASONING_ENDED] = ends_reasoning(last.reply.text)
        text = "\n".join(turn.reply.text for turn in self._turns)
        runs = text_versions(self._turns, self._engine.chat)
        self._built = Trajectory(tuple(made), text, info=self.info, text_versions=runs)
        return self._built

    @property
    def tokens_sampled(self) -> int:
        """Includes turns that are still in flight."""
        return sum(request.progress for request in self._requests)

    async def _with_marks(self, messages: Sequence[Any]) -> list[Any]:
        """Reads the messages' images now, and writes each into its message's text as a mark."""
        return await self._images.mark(messages, self._engine.chat)

    def _outside_vocabulary(self) -> ValueError:
        size = self._engine.vocab_size
        return ValueError(f"the prompt has a token outside the model's vocabulary of {size}")

    def _prompt_text(self, prompt: tuple[int, ...], asked: Asked | None) -> tuple[str, str]:
        """Returns the prompt's text, or at least its end, and the prefill that it ends with."""
        if asked:
            return asked.rendered, split_prefill(asked.messages)[1]
        return self._engine.chat.decode(prompt[-_PROMPT_END:]), ""

    def _is_limit(self, error: BaseException | None) -> bool:
        """Whether this is LimitReached after some turns, or a cut-off turn, as a client raises it."""
        if error is None or not self._turns:
            return False
        if self._turns[-1].reply.finish == "length" and any(words in str(error) for words in _CUT_OFF):
            return True
        if not self._refusals:
            return False
        inside = error.exceptions if isinstance(error, BaseExceptionGroup) else [error.__cause__]
        named = isinstance(error, LimitReached) or any(reason in str(error) for reason in self._refusals)
        return named or any(map(self._is_limit, inside))

    def _stop_at_limit(self) -> None:
        self._at_limit, self._built = True, None

    def _tokens_allowed(self, prompt: tuple[int, ...]) -> int:
        """Returns how many tokens the next turn may sample, or raises LimitReached."""
        limits, context = self._limits, self._engine.context_length
        tokens_left = math.inf if limits.tokens is None else limits.tokens - self._reserved
        if len(prompt) >= context:
            reason = f"the prompt has {len(prompt)} tokens; it may have 1 to {context - 1}"
        elif limits.turns and len(self._requests) >= limits.turns:
            reason = f"the episode has had its {limits.turns} turns"
        elif tokens_left < 1:
            reason = f"the episode has had its {limits.tokens} tokens"
        elif limits.seconds and self._turns and time.monotonic() - self._began > limits.seconds:
            reason = f"the episode has had its {limits.seconds:g} seconds"
        else:
            self._at_limit = False
            return int(min(context - len(prompt), tokens_left))
        self._refusals.add(reason)
        self._stop_at_limit()
        raise LimitReached(reason)

    async def _sample_within_limit(self, request: Request) -> Sample:
        self._in_flight.add(ended := asyncio.Future[None]())
        self._reserved += request.sampling.max_new_tokens
        try:
            sample = await self._engine.sample(request)
            self._reserved += len(sample.tokens)
            return sample
        finally:
            self._reserved -= request.sampling.max_new_tokens
            self._in_flight.remove(ended)
            ended.set_result(None)

    async def _take_turn(
        self, prompt: tuple[int, ...], asked: Asked | None, limit: int | None, stop: Sequence[str] | None
    ) -> Reply:
        engine, sampling = self._engine, self._sampling
        if not prompt:
            raise ValueError("the prompt has 0 tokens")
        if max(prompt) >= engine.vocab_size:
            raise self._outside_vocabulary()
        limit = sampling.max_new_tokens if limit is None else limit
        # Wait for turns in flight, which may use fewer tokens than they reserved.
        while self._in_flight and self._limits.tokens and self._reserved + limit > self._limits.tokens:
            await asyncio.wait(self._in_flight, return_when=asyncio.FIRST_COMPLETED)
        limit = min(self._tokens_allowed(prompt), limit)
        stop = sampling.stop if stop is None else (stop,) if isinstance(stop, str) else tuple(stop)
        if (limit, stop) != (sampling.max_new_tokens, sampling.stop):
            sampling = structs.replace(sampling, max_new_tokens=limit, stop=stop)

        tokens, images = self._images.find(prompt, engine.chat)
        request = Request(tokens, sampling, derive_seed(self._seed, len(self._requests)), images=images)
        self._requests.append(request)
        with self._timers.engine:
            sample = await (self._sample_within_limit if self._limits.tokens else engine.sample)(request)

        reply = self._reply(prompt, asked, sample, stop)
        self._turns.append(Turn(prompt, sample, reply, asked))
        self._built = None
        if self._pacer:  # an engine may end a thousand turns in one step
            await self._pacer.wait()
        return reply

    def _record(self, asked: Asked, prompt: tuple[int, ...], tokens: tuple[int, ...]) -> None:
        """Adds a turn that was given, and not sampled."""
        if (length := len(prompt) + len(tokens)) > (context := self._engine.context_length):
            raise ValueError(f"the conversation has {length} tokens, and the model's context only {context}")
        sample = Sample([*tokens], [0.0] * len(tokens), ((self._engine.version, len(tokens)),), "stop")
        self._turns.append(Turn(prompt, sample, self._reply(prompt, asked, sample, ()), asked))
        self._built = None

    def _reply(
        self, prompt: tuple[int, ...], asked: Asked | None, sample: Sample, stop: Sequence[str]
    ) -> Reply:
        chat = asked.chat if asked else self._engine.chat
        text, stopped_by = chat.decode(sample.tokens), None
        if ends := [(text.index(string) + len(string), string) for string in stop if string in text]:
            end, stopped_by = min(ends)
            text = text[:end]
        rendered, prefill = self._prompt_text(prompt, asked)
        tools, opener = asked.tools if asked else (), opener_in(rendered, prefill)
        parsed = chat.replies.parse(prefill + text, tools, opener, is_cut=sample.finish == "length")
        return SampledReply(
            text=text,
            tokens=[*sample.tokens],
            logprobs=sample.logprobs,
            finish=sample.finish,
            prompt_length=len(prompt),
            stop=stopped_by,
            tool_calls=parsed.found.calls,
            prefill=prefill,
            reasoning=parsed.reasoning,
            answer=parsed.answer,
            broken_call=parsed.found.broken,
            _without_calls=parsed.found.words,
        )
