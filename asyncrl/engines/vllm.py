"""The engine for GPUs: vLLM's AsyncLLM, with weights replaced in flight."""

import asyncio
import itertools
import os
import pickle
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

# vLLM reads these as it is imported.
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("TQDM_DISABLE", "1")
os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # forking a process with threads can hang

import msgspec
import numpy as np
import torch
from vllm import AsyncEngineArgs, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from asyncrl.engines import EngineSettings, Request, Sample
from asyncrl.engines.drain import Drain
from asyncrl.engines.finite import require_finite
from asyncrl.engines.vllm_images import VllmImages
from asyncrl.engines.vllm_options import engine_options, zeroes_blocks
from asyncrl.errors import ConfigError, first_few, one_line, require
from asyncrl.models import loading, lora
from asyncrl.models.adapters import stored_lora
from asyncrl.models.chat import Chat, load_tokenizer
from asyncrl.models.folders import read_adapter_config
from asyncrl.models.image_processor import processor_for
from asyncrl.types import Array, ImageSpan, Sampling, merge_spans
from asyncrl.utils.queues import Signal
from asyncrl.weights import Weights
from asyncrl.weights.receive import receive

_HUB_NAMES = {"download_dir": "cache_dir", "hf_token": "token"}  # vLLM's options, as transformers calls them
# Requests name no folder that exists, so vLLM could never quietly read an old adapter again.
_LOADED = "/asyncrl/has/loaded/this/adapter"
_MARKER = (0, 0)  # a lone token's prefill crashes vLLM's CPU kernel for Gated DeltaNet


class VllmEngine:
    """Its options go to `AsyncEngineArgs`."""

    supports_lora = True

    def __init__(self, settings: EngineSettings) -> None:
        spec, settings = settings.spec, _with_own_scales(settings)
        model = loading.skeleton(spec.model, torch.float32, spec.options)
        arguments = _arguments(settings, model)
        # A pipeline's adapter is slot 0. Each version replaces it there, so requests in flight move on to it.
        self._live_slot = 0 if settings.lora or settings.adapter else None
        self._fixed_adapter, self._stored_adapter = settings.adapter, settings.stored_adapter
        self._adapts_experts = arguments.enable_mixed_moe_lora_format
        where = {_HUB_NAMES.get(name, name): value for name, value in spec.options.items()}
        self._source: bytes | None = pickle.dumps((model.config, spec.model, where))  # until it is sent
        self._trains_whole = settings.trains and not arguments.enable_lora
        if settings.lora:
            config = lora.attach_lora(model, settings.lora, torch.float32)
            self._lora_config, self._factors = lora.with_one_scale(model, config)
        self._trains_vision = settings.trains_vision
        trained = loading.trained_parameters(model, vision=settings.trains_vision)
        self._shapes = loading.shapes(lora.lora_tensors(model) if arguments.enable_lora else trained)
        images = processor_for(spec, settings.stored_adapter, getattr(torch, arguments.dtype))
        tokenizer = load_tokenizer(settings.stored_adapter or spec.model, spec.options)
        # On a large GPU, this usage context raises the default of max_num_batched_tokens.
        self._llm = AsyncLLM.from_engine_args(arguments, usage_context=UsageContext.OPENAI_API_SERVER)
        listed = self._llm.model_config.try_get_generation_config().get("eos_token_id")
        self.chat = Chat(tokenizer, spec.template_options, loading.end_tokens(listed, tokenizer), images)
        self._images = VllmImages(self._llm, images) if images else None
        self.workers: int = self._llm.vllm_config.parallel_config.world_size
        self.context_length: int = self._llm.model_config.max_model_len
        self.vocab_size: int = self._llm.model_config.get_vocab_size()
        self.version = 0
        self._streamed = 0  # no output still to be read comes from a version older than this
        self._ids = map(str, itertools.count())
        self._update = asyncio.Lock()
        self._changed = Signal()
        self._drain = Drain()
        self._loads: Counter[int | None] = Counter()  # of each slot
        self._broken: BaseException | None = None
        self._zeroes_on_gpu = settings.gpu and zeroes_blocks(settings)
        # Requests wait until `run` has prepared the engine for these.
        self._starting = self._live_slot is not None or self._zeroes_on_gpu or bool(images)

    async def run(self) -> None:
        """Polls: vLLM has no event for its death, and never answers a weight update that it died in."""
        marking = asyncio.create_task(self._mark_updates())
        try:
            while not (await asyncio.wait([marking], timeout=1))[0]:
                if self._llm.errored:
                    raise RuntimeError("vLLM's engine has died")
            marking.result()
        finally:
            marking.cancel()

    async def sample(self, request: Request) -> Sample:
        async with self._drain.passing():
            return await self._sample(request)

    async def score(
        self, tokens: Sequence[int], slot: int | None = None, images: Sequence[ImageSpan] = ()
    ) -> Array:
        parameters = SamplingParams(max_tokens=1, logprobs=0, prompt_logprobs=0, detokenize=False)
        async with self._drain.passing():
            await self._admit()
            try:
                [*_, output] = [output async for output in self._generate(tokens, parameters, slot, images)]
            except Exception as error:
                self._note_failure(error, images)
                raise
        pairs = zip(output.prompt_logprobs[1:], tokens[1:], strict=True)
        logprobs = np.array([choices[token].logprob for choices, token in pairs], np.float32)
        require_finite(logprobs)
        return logprobs

    async def load_weights(self, weights: Weights) -> float:
        weights.layout.check(self._shapes)
        async with self._update:
            if weights.version <= self.version:
                raise ValueError(f"version {weights.version} is not newer than {self.version}")
            try:
                # vLLM runs one call between two decode steps, so there is nothing to pause and resume.
                if self._live_slot is not None:
                    seconds = await self._load_live_adapter(receive(weights, torch.device("cpu")))
                else:
                    seconds = await self._load_whole(weights)
            except BaseException as error:
                self._break(error)
                raise
            self.version, self._starting = weights.version, False
        self._changed.fire()
        return seconds

    async def load_adapter(self, slot: int, folder: str) -> None:
        async with self._drain.passing():
            await self._fill_slot(slot, folder)

    async def sleep(self) -> None:
        await self._drain.close()
        async with self._update:
            await self._llm.sleep(level=1)  # level 2 would discard the base, which no adapter brings back

    async def wake(self) -> None:
        if self._drain.closed:
            await self._llm.wake_up()
            self._drain.open()

    def close(self) -> None:
        self._llm.shutdown()

    async def _prepare_for_weights(self) -> None:
        if source := self._source:
            await self._llm.collective_rpc("asyncrl_prepare", args=(source,))
            self._source = None

    async def _load_whole(self, weights: Weights) -> float:
        await self._prepare_for_weights()
        encoded = msgspec.json.encode(weights).decode()
        seconds, left = zip(*await self._llm.collective_rpc("asyncrl_load", args=(encoded,)), strict=True)
        _require_all_taken(left, "train with LoRA, or pass --engine transformers")
        return float(max(seconds))

    async def _fill_slot(self, slot: int, folder: str) -> float:
        """Always in place: after a removal, vLLM could move an adapter into the gap under a running batch."""
        began = time.monotonic()
        await self._llm.add_lora(self._lora_request(slot, folder, load_inplace=True))
        self._loads[slot] += 1
        seconds = time.monotonic() - began
        unused = await self._llm.collective_rpc("asyncrl_unused_lora", args=(slot + 1,))
        _require_all_taken(unused, "pass --engine transformers, or train with other --lora-targets")
        return seconds

    def _lora_request(self, slot: int, folder: str, **options: bool) -> LoRARequest:
        return LoRARequest(
            f"slot-{slot}", slot + 1, folder, is_3d_lora_weight=self._adapts_experts, **options
        )

    async def _load_live_adapter(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> float:
        """vLLM reads adapters only from a folder."""
        factors = self._factors
        scaled = ((name, each * factors[name] if name in factors else each) for name, each in tensors)
        with tempfile.TemporaryDirectory(prefix="asyncrl-adapter-") as folder:
            await asyncio.to_thread(lambda: lora.write_adapter(Path(folder), self._lora_config, dict(scaled)))
            return await self._fill_slot(0, folder)

    async def _sample(self, request: Request) -> Sample:
        await self._admit()
        first = version = self.version
        spans, logprobs = [], list[float]()
        try:
            stream = self._generate(request.prompt, _params(request), request.slot, request.images)
            async with aclosing(stream) as outputs:
                async for output in outputs:
                    completion = output.outputs[0]
                    spans.append((version, len(completion.token_ids) - request.progress))
                    request.progress = len(completion.token_ids)
                    version = self._streamed = max(self._streamed, first)
                    flat = completion.logprobs  # the sampled token comes first at each position
                    new = [flat.logprobs[start] for start in flat.start_indices[len(logprobs) :]]
                    require_finite(new)  # vLLM would go on drawing arbitrary tokens
                    logprobs += new
        except Exception as error:
            self._note_failure(error, () if spans else request.images)
            raise
        await self._admit()  # an update that is under way may yet fail, and spoil these tokens
        if completion.finish_reason not in ("stop", "length"):
            raise RuntimeError(f"vLLM ended a request with the reason {completion.finish_reason!r}")
        tokens, experts = list(completion.token_ids), completion.routed_experts
        if experts is not None:  # vLLM may have sampled past a stop string
            experts = experts[: len(request.prompt) + len(tokens) - 1]
        return Sample(tokens, logprobs, merge_spans(spans), completion.finish_reason, experts)

    async def _mark_updates(self) -> None:
        """Waits for an update, and then finds the place in vLLM's output where it took effect.

        Output is read with a delay, so tokens that arrive after an update may have been sampled before
        it. But it is read in order: all that follows the first token of a new request is new.
        """
        await self._start()
        while True:
            await self._changed.until(lambda: bool(self._broken) or self._streamed < self.version)
            with suppress(FloatingPointError):  # diverged weights mark the place as well as any
                await self.sample(Request(_MARKER, Sampling(max_new_tokens=1), seed=0))

    async def _start(self) -> None:
        """Does the preparations that need an event loop, such as loading the first adapter."""
        async with self._update:
            if self._trains_whole:  # now, or decoding would stand still for it in the first update
                await self._prepare_for_weights()
            if self._images:  # or the first requests would wait for this, and could lose their order
                await self._llm.get_supported_tasks()
            if self._zeroes_on_gpu:
                await self._llm.collective_rpc("asyncrl_prepare_zeroing")
            if self._fixed_adapter:
                await self._fill_slot(0, self._fixed_adapter)
            elif self._starting and self._stored_adapter:
                stored = await asyncio.to_thread(lora.read_adapter, self._stored_adapter)
                await self._load_live_adapter((name, each.float()) for name, each in stored.items())
            elif self._starting and self._live_slot is not None:
                await self._load_live_adapter((name, torch.zeros(s)) for name, s in self._shapes.items())
            self._starting = False
        self._changed.fire()

    def _generate(
        self, tokens: Sequence[int], parameters: SamplingParams, slot: int | None, images: Sequence[ImageSpan]
    ) -> Any:
        slot = self._live_slot if slot is None else slot
        # The salt keeps a request away from prefixes that older weights computed.
        salt = f"v{self.version}.{self._loads[slot]}"
        prompt = {"type": "token", "prompt_token_ids": list(tokens), "cache_salt": salt}
        if images and self._images:
            prompt |= self._images.prompt(tokens, images, self.version if self._trains_vision else 0)
        adapter = None if slot is None else self._lora_request(slot, _LOADED)
        return self._llm.generate(prompt, parameters, next(self._ids), lora_request=adapter)

    async def _admit(self) -> None:
        await self._changed.until(lambda: bool(self._broken) or not (self._update.locked() or self._starting))
        if self._broken:
            raise RuntimeError("vLLM has died, or a weight update failed half way") from self._broken

    def _note_failure(self, error: Exception, maybe_unsent: Sequence[ImageSpan]) -> None:
        if self._llm.errored:
            self._break(error)
        elif self._images and maybe_unsent:
            self._images.note_refusal()

    def _break(self, error: BaseException) -> None:
        self._broken = self._broken or error
        self._changed.fire()


def check_supported(settings: EngineSettings) -> None:
    """Raises ConfigError if vLLM cannot serve the model like this. It loads no weights."""
    settings = settings.on_its_base()
    _arguments(settings, loading.skeleton(settings.spec.model, torch.float32, settings.spec.options))


def _with_own_scales(settings: EngineSettings) -> EngineSettings:
    """An older vLLM gives all of an adapter's layers one scale. Loaded as a version, each keeps its own."""
    config = read_adapter_config(settings.adapter) if settings.adapter else {}
    scales_differ = config.get("rank_pattern") or config.get("alpha_pattern")
    if not (settings.adapter and scales_differ) or config.get("target_parameters"):
        return settings
    return msgspec.structs.replace(settings, adapter=None, lora=stored_lora(settings.adapter))


def _require_all_taken(left_by_worker: Sequence[Sequence[str]], advice: str) -> None:
    """A worker of several may have no use for a tensor."""
    if left := sorted(set.intersection(*map(set, left_by_worker))):
        raise RuntimeError(f"vLLM did not take {first_few(left)}; {advice}")


def _arguments(settings: EngineSettings, model: Any) -> AsyncEngineArgs:
    from vllm.model_executor.models import supports_lora

    arguments, advice = AsyncEngineArgs(**engine_options(settings, model)), "pass --engine transformers"
    if settings.spec.images:  # a newer vLLM would normalise the pixels a second time
        arguments.mm_device_do_normalize = False
    try:
        config = arguments.create_model_config()
    except Exception as error:  # it runs each family's own code for reading a config
        fault = f"vLLM cannot serve {type(model).__name__} ({one_line(error)})"
        raise ConfigError(f"{fault}; {advice}") from error
    if settings.spec.images and config.is_mm_prefix_lm:  # its CPU kernel would silently mask the later tokens
        require(settings.gpu, f"vLLM attends both ways within this model's images only on a GPU; {advice}")
    if arguments.enable_lora:
        kind, name = config.registry.resolve_model_cls(config.architectures, config)
        require(supports_lora(kind), f"vLLM does not support LoRA for {name}; train without it, or {advice}")
        arguments.enable_mixed_moe_lora_format &= not getattr(kind, "is_3d_moe_weight", False)
    return arguments


def _params(request: Request) -> SamplingParams:
    sampling = request.sampling
    return SamplingParams(
        max_tokens=sampling.max_new_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k or 0,
        stop=list(sampling.stop),
        stop_token_ids=list(request.stop_tokens),
        seed=request.seed,
        logprobs=0,
        flat_logprobs=True,
        detokenize=bool(sampling.stop),
        skip_special_tokens=False,  # a stop string may be made of them
        spaces_between_special_tokens=False,
        skip_clone=True,
    )
