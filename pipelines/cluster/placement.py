"""Dividing the hardware between the learner, the engines and the stages."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec import Struct, field, structs

from asyncrl.actors import Generator, Learner, Model
from asyncrl.config.automatic import given
from asyncrl.config.generator import Tokenizer
from asyncrl.engines import MAX_ENGINES_PER_GPU, EngineSettings
from asyncrl.errors import require, require_count
from asyncrl.models.hub import SMALL_MODEL, ModelShape
from asyncrl.pipelines.cluster.engine_choice import engine_name, with_engine
from asyncrl.pipelines.cluster.hardware import Hardware as Hardware
from asyncrl.pipelines.cluster.hardware import TooFewGpus as TooFewGpus
from asyncrl.pipelines.cluster.memory_estimate import (
    AMPLE_CACHE_TOKENS,
    CACHE_SHARE,
    MIN_CACHE_TOKENS,
    Memory,
    TooLarge,
)
from asyncrl.pipelines.cluster.split import TENSOR_PARALLEL, Split, Splitter, divides_heads, given_parallel
from asyncrl.pipelines.cluster.workload import BatchShape
from asyncrl.training import TrainerSettings

CPU_TOKEN_BUDGET = 1024
CORES_PER_ENGINE = 2.5  # vLLM keeps two processes busy, and the learner needs its share
TURNS = {"auto": None, "always": True, "never": False}  # from --take-turns
RAY_UNITS = 10_000  # in a GPU
PREFILL_TOKENS = 2048  # of a Model's engine, in one step
NO_ENGINE = "none"
_ASKED = "as asked"
_USUAL_BATCH = BatchShape()


class Share(Struct, frozen=True):
    """The GPUs of each replica of a stage or a Model."""

    gpus: float = 0
    # For a fraction, which of the GPUs that hold fractions each replica is on. None is the learner's.
    shared_gpus: tuple[int | None, ...] = ()
    cache_bytes: int | None = None

    def summary(self, replicas: int) -> str:
        whole = f"{self.gpus:g} GPU{'s' * (self.gpus > 1)}" if self.gpus else "the CPU"
        where = f"{self.gpus:.0%} of a GPU" if self.shared_gpus else whole
        return f"{replicas} replicas, each on {where}" if replicas > 1 else f"1 replica, on {where}"


class Placement(Struct, frozen=True, kw_only=True):
    engine: str
    generators: int
    token_budget: int
    generator_gpus: float = 0
    learner_gpus: float = 0
    threads: int | None = None  # torch's, for each engine and each rank on a CPU
    activation_checkpointing: bool = field(default=False, name="recompute")  # its name in run.json
    cache_bytes: int | None = None  # each engine's KV cache, on each of its GPUs
    why_turns: str | None = None  # if the engine and the learner take turns
    learners: int | None = None  # by default, the Learner's `ranks`
    shards: int | None = None  # the ranks that share one copy of the model; by default, all
    receives_on_gpu: bool = False  # an engine's GPUs have room for the next version, beside the live one
    tensor_parallel: int = 1  # the GPUs, or on a CPU the workers, of each engine
    shares: dict[str, Share] = {}  # by the names of the stages and models that have GPUs
    set_aside: int = 0  # the GPUs that only those use

    def ranks(self, learner: Learner) -> int:
        return self.learners or int(learner.ranks)

    def gpus(self, learner: Learner) -> int:
        return math.ceil(self.generators * self.generator_gpus + self.ranks(learner) * self.learner_gpus)

    @property
    def takes_turns(self) -> bool:
        return self.why_turns is not None

    def summary(self, ranks: int) -> str:
        engines = f"{self.generators} {self.engine} engine{'s' * (self.generators > 1)}"
        engines += f" (tensor-parallel {self.tensor_parallel})" if self.tensor_parallel > 1 else ""
        copies = f" ({ranks // self.shards} replicas of {self.shards})" if self.shards else ""
        where = "their own GPUs" if self.learner_gpus == 1 else "one GPU" if self.learner_gpus else "the CPU"
        turns = f", taking turns ({self.why_turns})" if self.takes_turns else ""
        learner = f"{ranks} learner rank{'s' * (ranks > 1)}{copies}"
        if self.engine == NO_ENGINE:
            return f"{learner} on {'one GPU' if self.learner_gpus and ranks == 1 else where}"
        return f"{engines} and {learner} on {where}{turns}"

    def engine_settings(self, generator: Generator, learner: Learner) -> EngineSettings:
        return EngineSettings(
            spec=with_engine(generator, self.engine, self.tensor_parallel),
            dtype=learner.dtype,
            gpu=self.generator_gpus > 0,
            threads=self.threads,
            cache_bytes=self.cache_bytes,
            lora=learner.lora,
            sleeps=self.takes_turns,
            reports_experts=learner.router_replay,
            fast_path=learner.fast_path,
            receives_on_gpu=self.receives_on_gpu,
            trains_vision=learner.train_vision,
        )

    def model_settings(self, model: Model, share: Share) -> EngineSettings:
        spec, gpu = model._as_generator(), share.gpus > 0
        engine = engine_name(spec, gpu=gpu)
        require(engine == "vllm" or share.gpus <= 1, f"only vLLM can run {model.label} on several GPUs")
        if engine == "vllm" and gpu:
            spec = structs.replace(spec, options={"max_num_batched_tokens": PREFILL_TOKENS} | spec.options)
        return EngineSettings(
            spec=with_engine(spec, engine, math.ceil(share.gpus)),
            dtype=model.dtype,
            gpu=gpu,
            threads=None if gpu else self.threads,
            cache_bytes=share.cache_bytes,
            trains=False,
        )

    def trainer_settings(self, learner: Learner, rank: int, seed: int) -> TrainerSettings:
        return TrainerSettings(
            spec=structs.replace(learner, ranks=self.ranks(learner)),
            rank=rank,
            seed=seed,
            gpu=self.learner_gpus > 0,
            threads=self.threads,
            token_budget=self.token_budget,
            activation_checkpointing=self.activation_checkpointing,
            takes_turns=self.takes_turns,
            shards=self.shards,
        )


def place(
    generator: Generator,
    learner: Learner,
    stage_gpus: int,
    shape: ModelShape | None,
    hardware: Hardware,
    longest: int = 0,
    adapters: int = 1,
    batch: BatchShape = _USUAL_BATCH,
) -> Placement:
    """`shape` is None if the engine and the trainer are fakes. A sequence of `longest` tokens should fit.

    On one GPU, activation checkpointing is used only if that sequence would not fit otherwise, and the
    engine and the learner take turns only if even that is not enough.
    """
    if isinstance(generator, Tokenizer):
        return _learner_alone(generator, learner, shape, hardware, batch)
    gpus = hardware.gpus - stage_gpus
    if gpus < 0:
        raise TooFewGpus({"stages and models": stage_gpus}, hardware.gpus)
    parallel = _checked_parallel(generator, shape)
    single_gpu = _least_ranks(learner) == 1 and parallel == 1
    could_take_turns = single_gpu and generator.replicas in (None, 1)
    if learner.take_turns:
        require(could_take_turns, "taking turns is for one engine and one rank, on one GPU")
    if not hardware.gpus or shape is None:
        return _on_cpus(generator, learner, hardware)
    longest = within_context(longest, generator, shape)

    def fit(way: Callable[[Memory], Placement], *, turns: bool = False) -> Placement:
        memory = partial(Memory, shape, learner, turns, adapters)
        if learner.activation_checkpointing is None:
            with suppress(TooLarge):
                return way(memory(longest, recompute=False))
        return way(memory(0, recompute=learner.activation_checkpointing is not False))

    why_turns = _ASKED
    if not learner.take_turns:
        if gpus != 1 or not single_gpu:
            engine = engine_name(generator, gpu=True)
            splitter = Splitter(generator, engine, learner, stage_gpus, shape, batch, longest, adapters)
            return _on_own_gpus(engine, splitter.choose(hardware))
        try:
            return fit(partial(_colocated, generator, learner, hardware, shape))
        except TooLarge as error:
            if learner.take_turns is False or not could_take_turns:
                raise
            why_turns = f"side by side, {error.estimate}"
    if not gpus:
        raise TooFewGpus({"engine and learner": 1, "stages and models": stage_gpus}, hardware.gpus)
    return fit(partial(_in_turns, generator, learner, hardware, why_turns), turns=True)


def context_of(generator: Generator, shape: ModelShape) -> int | None:
    """Returns the engine's context length, if it has a limit."""
    chosen = generator.options.get("max_model_len")
    return chosen if isinstance(chosen, int) and chosen > 0 else shape.context


def within_context(tokens: int, generator: Generator, shape: ModelShape) -> int:
    return min(tokens, context_of(generator, shape) or tokens)


def _least_ranks(learner: Learner) -> int:
    return given(learner.ranks) or learner.shards or 1


def _checked_parallel(generator: Generator, shape: ModelShape | None) -> int:
    require_count(1, tensor_parallel_size=generator.options.get(TENSOR_PARALLEL))
    parallel = given_parallel(generator) or 1
    if shape and shape.heads > 1:
        heads = f"the model's {shape.heads} attention heads and {shape.kv_heads} key heads"
        fault = f"{heads} cannot be divided over --tensor-parallel {parallel}"
        require(divides_heads(shape, parallel), fault)
    return parallel


def _on_cpus(generator: Generator, learner: Learner, hardware: Hardware) -> Placement:
    generators, ranks = generator.replicas or 1, _least_ranks(learner)
    return Placement(
        engine=engine_name(generator, gpu=False),
        generators=generators,
        token_budget=learner.token_budget or CPU_TOKEN_BUDGET,
        activation_checkpointing=bool(learner.activation_checkpointing),
        threads=max(1, hardware.cores // (1 if learner.take_turns else generators + ranks)),
        why_turns=_ASKED if learner.take_turns else None,
        learners=ranks,
        shards=None if learner.shards == ranks else learner.shards,
        tensor_parallel=given_parallel(generator) or 1,
    )


def _learner_alone(
    tokenizer: Tokenizer, learner: Learner, shape: ModelShape | None, hardware: Hardware, batch: BatchShape
) -> Placement:
    if not hardware.gpus or shape is None:
        placement = _on_cpus(tokenizer, learner, hardware)
        threads = max(1, hardware.cores // placement.ranks(learner))
        return structs.replace(placement, engine=NO_ENGINE, threads=threads)
    longest = within_context(batch.longest, tokenizer, shape)
    splitter = Splitter(tokenizer, NO_ENGINE, learner, 0, shape, batch, longest, 1)
    ranks = splitter.choose_for_learner_alone(hardware)
    return structs.replace(_on_own_gpus(NO_ENGINE, Split(ranks, 1, 1, None, False)), generator_gpus=0)


def _on_own_gpus(engine: str, split: Split) -> Placement:
    ranks = split.ranks
    return Placement(
        engine=engine,
        generators=split.generators,
        token_budget=ranks.token_budget,
        generator_gpus=split.tensor_parallel,
        learner_gpus=1,
        activation_checkpointing=ranks.recompute,
        cache_bytes=split.cache_bytes,
        learners=ranks.count,
        shards=None if ranks.shards == ranks.count else ranks.shards,
        receives_on_gpu=split.receives_on_gpu,
        tensor_parallel=split.tensor_parallel,
    )


def _in_turns(
    generator: Generator, learner: Learner, hardware: Hardware, why: str, memory: Memory
) -> Placement:
    for_activations, for_cache = memory.spare_in_turns(hardware.gpu_bytes)
    return Placement(
        engine=engine_name(generator, gpu=True),
        generators=1,
        token_budget=learner.token_budget or memory.token_budget(for_activations),
        generator_gpus=0.5,
        learner_gpus=0.5,
        activation_checkpointing=memory.checkpointing,
        cache_bytes=int(CACHE_SHARE * for_cache),
        why_turns=why,
        learners=1,
    )


def _colocated(
    generator: Generator, learner: Learner, hardware: Hardware, shape: ModelShape, memory: Memory
) -> Placement:
    """Python limits a small model's engine, so several share the GPU. Each slows the others' tokens."""
    engines = generator.replicas
    if engines is None:
        budget = learner.token_budget or memory.token_budget((hardware.gpu_bytes - memory.learner) / 3)
        left = hardware.gpu_bytes - memory.learner - max(budget, memory.least_budget) * memory.activations
        fitting = left // (memory.engine + AMPLE_CACHE_TOKENS * memory.cache)
        most = min(generator.max_replicas or MAX_ENGINES_PER_GPU, MAX_ENGINES_PER_GPU)
        needed = math.ceil(SMALL_MODEL / shape.parameters)
        engines = max(1, min(fitting, int(hardware.cores / CORES_PER_ENGINE), most, needed))
    spare = memory.spare(hardware.gpu_bytes, engines)
    least_cache = engines * MIN_CACHE_TOKENS * memory.cache
    budget = learner.token_budget or memory.token_budget(min(spare / 2, spare - least_cache))
    share = (RAY_UNITS // (engines + 1)) / RAY_UNITS
    return Placement(
        engine=engine_name(generator, gpu=True),
        generators=engines,
        token_budget=budget,
        generator_gpus=share,
        learner_gpus=share,
        activation_checkpointing=memory.checkpointing,
        cache_bytes=int(0.9 * (spare - max(budget, memory.least_budget) * memory.activations) / engines),
        learners=1,
    )
