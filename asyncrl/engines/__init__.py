"""The protocol that every engine follows."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct, structs

from asyncrl.config.generator import Generator
from asyncrl.config.lora import Lora, StoredLora
from asyncrl.errors import ConfigError
from asyncrl.models.chat import Chat
from asyncrl.models.folders import locate
from asyncrl.types import Array, Finish, ImageSpan, Sampling, Spans
from asyncrl.weights import Weights

MAX_ENGINES_PER_GPU = 4  # a decode step has a fixed cost on the GPU, so more engines add nothing
UNLIMITED = 1 << 20  # the context length of a model that has no limit


class EngineSettings(Struct, frozen=True, kw_only=True):
    """The user's settings, with `engine` resolved, and what follows from the learner and the placement."""

    spec: Generator
    dtype: str = "auto"
    gpu: bool = False
    threads: int | None = None
    cache_bytes: int | None = None  # for the KV cache
    lora: Lora | None = None  # then each version is an adapter, and version 0 is all zeros or the stored one
    adapter: str | None = None  # the folder of a fixed adapter to sample from
    slots: int = 0  # for the server's adapters, in place of `lora`
    slot_rank: int = 0  # the highest rank that those may have
    sleeps: bool = False
    reports_experts: bool = False  # if it can
    fast_path: bool = True
    trains: bool = True  # a learner must be able to compute what it samples
    receives_on_gpu: bool = False  # or else the next version waits in CPU memory
    trains_vision: bool = False

    @property
    def stored_adapter(self) -> str | None:
        """The folder of the adapter that it samples from at first."""
        return self.lora.folder if isinstance(self.lora, StoredLora) else self.adapter

    def on_its_base(self) -> "EngineSettings":
        """Replaces an adapter's or a run's folder by its base model. Without `lora`, the adapter is fixed."""
        base, adapter = locate(self.spec.model)
        fixed = self.adapter or (None if self.lora else adapter)
        return structs.replace(self, spec=structs.replace(self.spec, model=base), adapter=fixed)


class Request(Struct, eq=False):
    prompt: tuple[int, ...]
    sampling: Sampling
    seed: int
    progress: int = 0  # tokens so far: the engine counts here, for a caller that gives up
    slot: int | None = None  # of an adapter, in place of the live weights
    stop_tokens: tuple[int, ...] = ()  # besides the model's own
    images: tuple[ImageSpan, ...] = ()  # only if the engine's `chat` has a processor for them


class Sample(Struct, frozen=True):
    tokens: list[int]  # with the end token, or the one in which a stop string ended
    logprobs: list[float]  # under the distribution that was really drawn from
    versions: Spans  # may name an older version than the true one, never a newer one
    finish: Finish
    experts: Array | None = None  # a mixture's choices: (all tokens but the last, layers, experts per token)


class Engine(Protocol):
    chat: Chat
    workers: int  # the processes that hold its model
    context_length: int
    vocab_size: int
    version: int
    supports_lora: bool

    async def run(self) -> None:
        """Runs for as long as the engine is in use, and raises if it breaks."""

    async def sample(self, request: Request) -> Sample:
        """Cancelling the call aborts the request."""

    async def score(
        self, tokens: Sequence[int], slot: int | None = None, images: Sequence[ImageSpan] = ()
    ) -> Array:
        """The logprob of each token after the first, at temperature 1."""

    async def load_weights(self, weights: Weights) -> float:
        """Move to a newer version between two decode steps. Requests in flight go on with their KV cache.

        Returns the seconds for which decoding stood still. Weights that do not fit are refused and change
        nothing. A failure half way breaks the engine.
        """

    async def load_adapter(self, slot: int, folder: str) -> None:
        """Put a PEFT adapter in a slot, and free the one that was there. Requests on it move to the new one.

        Slots count from 0, and are first filled in order.
        """

    async def sleep(self) -> None:
        """Finish the requests in flight, and free the GPU's memory. New requests wait."""

    async def wake(self) -> None:
        """With the weights and adapters that it had. It does nothing to an engine that is awake."""

    def close(self) -> None: ...


def build_engine(settings: EngineSettings) -> Engine:
    """Blocks while the model loads. Imports are late, because each costs seconds."""
    kind, settings = settings.spec.engine, settings.on_its_base()
    if kind == "vllm":
        from asyncrl.engines.vllm import VllmEngine

        return VllmEngine(settings)
    if isinstance(kind, str):
        from asyncrl.engines.transformers import TransformersEngine

        return TransformersEngine(settings)
    engine: Engine = kind(settings)
    if settings.lora and not getattr(engine, "supports_lora", False):
        raise ConfigError(f"the engine {type(engine).__name__} does not support LoRA; train without it")
    return engine
