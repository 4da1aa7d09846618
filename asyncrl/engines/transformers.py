"""The engine for machines without a GPU."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from asyncrl.engines import UNLIMITED, EngineSettings, Request, Sample
from asyncrl.engines.decoder import DecodeState
from asyncrl.engines.decoder_check import choose_decoder
from asyncrl.engines.drain import Drain
from asyncrl.engines.finite import NOT_FINITE, require_finite
from asyncrl.models import loading
from asyncrl.models.chat import Chat, load_tokenizer
from asyncrl.models.image_processor import processor_for
from asyncrl.models.lora import attach_lora, lora_tensors
from asyncrl.models.vision_check import TrialPrompt
from asyncrl.types import Array, Finish, ImageSpan, merge_spans
from asyncrl.utils.queues import Signal
from asyncrl.weights import Weights
from asyncrl.weights.receive import receive

T = TypeVar("T")


class _Job(DecodeState):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.versions: list[tuple[int, int]] = []
        self.result: asyncio.Future[Sample] = asyncio.get_running_loop().create_future()


class TransformersEngine:
    """Its options go to `from_pretrained`, but for `max_num_seqs`: the most requests to decode at once."""

    supports_lora = True

    def __init__(self, settings: EngineSettings) -> None:
        options = dict(settings.spec.options)
        self._capacity = options.pop("max_num_seqs", 96)
        self._device = device = loading.claim_device(settings.gpu, settings.threads)
        dtype = loading.compute_dtype(settings.dtype, device)
        self._model = loading.load_model(settings.spec.model, dtype, options).to(device).requires_grad_(False)
        self._weights = _changing_weights(self._model, settings)
        tokenizer = load_tokenizer(settings.stored_adapter or settings.spec.model, options)
        self._end_tokens = loading.end_tokens(self._model.generation_config.eos_token_id, tokenizer)

        images = processor_for(settings.spec, settings.stored_adapter, dtype)
        self.chat = Chat(tokenizer, settings.spec.template_options, self._end_tokens, images)
        self.workers = 1
        self.context_length = loading.context_length(self._model.config, trains=settings.trains) or UNLIMITED
        self.vocab_size = len(self._model.get_output_embeddings().weight)
        self.version = 0
        trial, may_be_fast = TrialPrompt(images) if images else None, settings.fast_path
        self._decoder, self.why_plain = choose_decoder(self._model, may_be_fast=may_be_fast, trial=trial)
        self._waiting: deque[_Job] = deque()
        self._running: list[_Job] = []
        self._changed = Signal()
        self._drain = Drain()
        self._busy = asyncio.Lock()  # a decode step, a scoring or an update: one at a time
        self._thread = ThreadPoolExecutor(1, "decode", loading.claim_device, (settings.gpu, settings.threads))
        self._broken: BaseException | None = None

    async def run(self) -> None:
        """Waits for a request, and then decodes until none is left."""
        while True:
            await self._changed.until(lambda: bool(self._waiting or self._running or self._broken))
            async with self._busy:
                await self._step()

    async def sample(self, request: Request) -> Sample:
        async with self._drain.passing():
            self._waiting.append(job := _Job(request))
            self._changed.fire()
            return await job.result

    async def score(
        self, tokens: Sequence[int], slot: int | None = None, images: Sequence[ImageSpan] = ()
    ) -> Array:
        async with self._drain.passing(), self._busy:
            logprobs = (await self._compute(self._decoder.score, tokens, slot, images)).numpy()
        require_finite(logprobs)
        return logprobs

    async def load_weights(self, weights: Weights) -> float:
        weights.layout.check(loading.shapes(self._weights))
        async with self._busy:
            if weights.version <= self.version:
                raise ValueError(f"version {weights.version} is not newer than {self.version}")
            try:
                seconds = await self._compute(self._copy, weights)
            except BaseException as error:
                self._broken = error
                self._changed.fire()
                raise
            self.version = weights.version
        return seconds

    async def load_adapter(self, slot: int, folder: str) -> None:
        async with self._drain.passing(), self._busy:
            await self._compute(self._decoder.adapters.load, slot, folder)

    async def sleep(self) -> None:
        await self._drain.close()
        async with self._busy:
            await self._step()  # in which the last requests leave
            await self._compute(self._decoder.move, torch.device("cpu"))

    async def wake(self) -> None:
        if self._drain.closed:
            await self._compute(self._decoder.move, self._device)
            self._drain.open()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    async def _step(self) -> None:
        leaving: set[DecodeState] = {job for job in self._running if job.result.done()}
        self._running = [job for job in self._running if job not in leaving]
        joining: list[_Job] = []
        while self._waiting and len(self._running) + len(joining) < self._capacity:
            if not (job := self._waiting.popleft()).result.done():
                joining.append(job)
        self._running += joining

        await self._compute(self._decoder.step, leaving, joining)

        for job in self._running:
            job.versions.append((self.version, 1))
            job.request.progress = len(job.tokens)
            if job.result.done():
                continue
            if math.isnan(job.logprobs[-1]):
                job.result.set_exception(FloatingPointError(NOT_FINITE))
            elif finish := self._finish(job):
                job.result.set_result(Sample(job.tokens, job.logprobs, merge_spans(job.versions), finish))

    def _finish(self, job: _Job) -> Finish | None:
        sampling = job.request.sampling
        if job.tokens[-1] in self._end_tokens or job.tokens[-1] in job.request.stop_tokens:
            return "stop"
        if sampling.stop:
            # A token holds at least a byte, so this many cover any stop string that has just ended.
            reach = max(len(string.encode()) for string in sampling.stop) + 1
            tail = self.chat.decode(job.tokens[-reach:], special=True)
            if any(string in tail for string in sampling.stop):
                return "stop"
        return "length" if len(job.tokens) == sampling.max_new_tokens else None

    async def _compute(self, function: Callable[..., T], *arguments: Any) -> T:
        if self._broken:
            raise RuntimeError("a weight update failed half way") from self._broken
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))

    @torch.no_grad()
    def _copy(self, weights: Weights) -> float:
        began = time.monotonic()
        for name, tensor in receive(weights, self._model.device):
            self._weights[name].copy_(tensor)
        return time.monotonic() - began


def _changing_weights(model: Any, settings: EngineSettings) -> dict[str, Any]:
    """Those that a version replaces: the model's, or the adapter's that this adds."""
    if settings.adapter:
        model.load_adapter(settings.adapter)
    if not settings.lora:
        return loading.trained_parameters(model, vision=settings.trains_vision)
    attach_lora(model, settings.lora, model.dtype)
    return lora_tensors(model.requires_grad_(False))
