"""Dividing the hardware between the learner, the engines and the stages."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec

from msgspec import Struct, field, structs

from asyncrl.actors import Generator, Learner
from asyncrl.engines import MAX_ENGINES_PER_GPU, EngineSettings
from asyncrl.errors import ConfigError, require
from asyncrl.models.hub import ModelShape
from asyncrl.pipelines.cluster.memory_estimate import MIN_CACHE_TOKENS, Memory, TooLarge
from asyncrl.training import TrainerSettings

CPU_TOKEN_BUDGET = 1024
CORES_PER_ENGINE = 2.5  # vLLM keeps two processes busy, and the learner needs its share
AMPLE_CACHE_TOKENS = 98_304  # one more engine is added only if each gets this many
CACHE_SHARE = 0.8  # of what an engine's weights leave; its activations need room too
TURNS = {"auto": None, "always": True, "never": False}  # from --take-turns
_ASKED = "as asked"


class TooFewGpus(ConfigError):
    """On a cluster this may pass, when more nodes join."""

    def __init__(self, needs: dict[str, int], available: int) -> None:
        total = sum(needs.values())
        rows = {name: n for name, n in needs.items() if n} | {"needed": total, "available": available}
        table = "".join(f"\n  {name:<20}{count:>4}" for name, count in rows.items())
        super().__init__(f"the pipeline needs {total} GPUs, and Ray has {available}{table}")


class Hardware(Struct, frozen=True):
    cores: int  # of one node
    gpus: int = 0
    gpu_bytes: int = 0  # free on each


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

    def ranks(self, learner: Learner) -> int:
        return self.learners or learner.ranks

    @property
    def takes_turns(self) -> bool:
        return self.why_turns is not None

    def summary(self, ranks: int) -> str:
        engines = f"{self.generators} {self.engine} engine{'s' * (self.generators > 1)}"
        where = "their own GPUs" if self.learner_gpus == 1 else "one GPU" if self.learner_gpus else "the CPU"
        turns = f", taking turns ({self.why_turns})" if self.takes_turns else ""
        return f"{engines} and {ranks} learner rank{'s' * (ranks > 1)} on {where}{turns}"

    def engine_settings(self, generator: Generator, learner: Learner) -> EngineSettings:
        return EngineSettings(
            spec=generator if callable(generator.engine) else structs.replace(generator, engine=self.engine),
            dtype=learner.dtype,
            gpu=self.generator_gpus > 0,
            threads=self.threads,
            cache_bytes=self.cache_bytes,
            lora=learner.lora,
            sleeps=self.takes_turns,
            reports_experts=learner.router_replay,
            fast_path=learner.fast_path,
            receives_on_gpu=self.receives_on_gpu,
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
) -> Placement:
    """`shape` is None if the engine and the trainer are fakes. A sequence of `longest` tokens must fit.

    By default, activation checkpointing is used only if that sequence would not fit otherwise, and the
    engine and the learner take turns only if even that is not enough.
    """
    gpus = hardware.gpus - stage_gpus
    if gpus < 0:
        raise TooFewGpus({"stages": stage_gpus}, hardware.gpus)
    single_gpu = learner.ranks == 1 and _tensor_parallel(generator) == 1
    could_take_turns = single_gpu and generator.replicas in (None, 1)
    if learner.take_turns:
        require(could_take_turns, "taking turns is for one engine and one rank, on one GPU")
    if not hardware.gpus or shape is None:
        return _on_cpus(generator, learner, hardware)

    def fit(way: Callable[[Memory], Placement], *, turns: bool = False) -> Placement:
        memory = partial(Memory, shape, learner, turns, adapters)
        if learner.activation_checkpointing is None:
            with suppress(TooLarge):
                return way(memory(longest, recompute=False))
        return way(memory(0, recompute=learner.activation_checkpointing is not False))

    why_turns = _ASKED
    if not learner.take_turns:
        if gpus != 1 or not single_gpu:
            return fit(partial(_on_own_gpus, generator, learner, hardware, stage_gpus))
        try:
            return fit(partial(_colocated, generator, learner, hardware))
        except TooLarge as error:
            if learner.take_turns is False or not could_take_turns:
                raise
            why_turns = f"side by side, {error.estimate}"
    if not gpus:
        raise TooFewGpus({"engine and learner": 1, "stages": stage_gpus}, hardware.gpus)
    return fit(partial(_in_turns, generator, learner, hardware, why_turns), turns=True)


def _on_cpus(generator: Generator, learner: Learner, hardware: Hardware) -> Placement:
    generators = generator.replicas or 1
    return Placement(
        engine=choose_engine(generator, gpu=False),
        generators=generators,
        token_budget=learner.token_budget or CPU_TOKEN_BUDGET,
        activation_checkpointing=bool(learner.activation_checkpointing),
        threads=max(1, hardware.cores // (1 if learner.take_turns else generators + learner.ranks)),
        why_turns=_ASKED if learner.take_turns else None,
    )


def _on_own_gpus(
    generator: Generator, learner: Learner, hardware: Hardware, stage_gpus: int, memory: Memory
) -> Placement:
    engine, parallel = choose_engine(generator, gpu=True), _tensor_parallel(generator)
    generators = generator.replicas or max(1, (hardware.gpus - stage_gpus - learner.ranks) // parallel)
    if stage_gpus + learner.ranks + generators * parallel > hardware.gpus:
        needs = {"learner ranks": learner.ranks, f"{generators} engines x {parallel}": generators * parallel}
        raise TooFewGpus(needs | {"stages": stage_gpus}, hardware.gpus)
    spare = memory.spare(hardware.gpu_bytes, engines=0)
    # Left to itself, vLLM's cache may leave no room for incoming weights or for NCCL.
    for_cache = int(CACHE_SHARE * (hardware.gpu_bytes - memory.engine / parallel))
    return Placement(
        engine=engine,
        generators=generators,
        token_budget=learner.token_budget or memory.token_budget(spare),
        generator_gpus=parallel,
        learner_gpus=1,
        activation_checkpointing=memory.checkpointing,
        cache_bytes=for_cache if for_cache > 0 else None,
    )


def _in_turns(
    generator: Generator, learner: Learner, hardware: Hardware, why: str, memory: Memory
) -> Placement:
    for_activations, for_cache = memory.spare_in_turns(hardware.gpu_bytes)
    return Placement(
        engine=choose_engine(generator, gpu=True),
        generators=1,
        token_budget=learner.token_budget or memory.token_budget(for_activations),
        generator_gpus=0.5,
        learner_gpus=0.5,
        activation_checkpointing=memory.checkpointing,
        cache_bytes=int(CACHE_SHARE * for_cache),
        why_turns=why,
    )


def _colocated(generator: Generator, learner: Learner, hardware: Hardware, memory: Memory) -> Placement:
    """Python limits an engine long before the GPU does, so several share the GPU if they fit."""
    engines = generator.replicas
    if engines is None:
        budget = learner.token_budget or memory.token_budget((hardware.gpu_bytes - memory.learner) / 3)
        left = hardware.gpu_bytes - memory.learner - max(budget, memory.least_budget) * memory.activations
        fitting = left // (memory.engine + AMPLE_CACHE_TOKENS * memory.cache)
        engines = max(1, min(fitting, int(hardware.cores / CORES_PER_ENGINE), MAX_ENGINES_PER_GPU))
    spare = memory.spare(hardware.gpu_bytes, engines)
    least_cache = engines * MIN_CACHE_TOKENS * memory.cache
    budget = learner.token_budget or memory.token_budget(min(spare / 2, spare - least_cache))
    share = (10_000 // (engines + 1)) / 10_000  # Ray counts in ten-thousandths
    return Placement(
        engine=choose_engine(generator, gpu=True),
        generators=engines,
        token_budget=budget,
        generator_gpus=share,
        learner_gpus=share,
        activation_checkpointing=memory.checkpointing,
        cache_bytes=int(0.9 * (spare - max(budget, memory.least_budget) * memory.activations) / engines),
    )


def _tensor_parallel(generator: Generator) -> int:
    return int(generator.options.get("tensor_parallel_size", 1))


def choose_engine(generator: Generator, *, gpu: bool) -> str:
    if not isinstance(generator.engine, str):
        return "custom"
    engine = ("vllm" if gpu else "transformers") if generator.engine == "auto" else generator.engine
    if engine == "vllm":
        require_vllm()
    parallel = "tensor_parallel_size" in generator.options
    require(engine == "vllm" or not parallel, "only vLLM runs tensor-parallel; pass --engine vllm")
    return engine


def require_vllm() -> None:
    require(find_spec("vllm"), "vLLM is not installed; install asyncrl[vllm], or pass --engine transformers")
