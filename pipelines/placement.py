"""Dividing the hardware between the learner, the engines and the stages."""

from contextlib import suppress
from importlib.util import find_spec

from msgspec import Struct

from asyncrl.actors import Generator, Learner
from asyncrl.actors.learner import objective
from asyncrl.errors import ConfigError, require
from asyncrl.pipelines.hub import ModelShape

GIB = 1 << 30
CPU_TOKEN_BUDGET = 1024
MIN_TOKEN_BUDGET, MAX_TOKEN_BUDGET = 1024, 16384
CORES_PER_ENGINE = 2.5  # vLLM keeps two processes busy, and the learner needs its share
MAX_ENGINES_PER_GPU = 4  # a decode step has a fixed cost on the GPU, so more only take turns
MIN_CACHE_TOKENS = 32_768  # for the only engine; one more is added only if each gets ROOMY_CACHE_TOKENS
ROOMY_CACHE_TOKENS = 98_304


class TooFewGpus(ConfigError):
    """On a cluster, more nodes may yet join."""

    def __init__(self, needs: dict[str, int], available: int) -> None:
        total = sum(needs.values())
        self.summary = f"the pipeline needs {total} GPUs, and Ray has {available}"
        rows = {name: count for name, count in needs.items() if count} | {
            "needed": total,
            "available": available,
        }
        super().__init__(self.summary + "".join(f"\n  {name:<20}{count:>4}" for name, count in rows.items()))


class _TooLarge(ConfigError):
    pass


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
    recompute: bool = False  # activation checkpointing
    cache_bytes: int | None = None  # each engine's KV cache, on a shared GPU


def place(
    generator: Generator,
    learner: Learner,
    stage_gpus: int,
    shape: ModelShape | None,
    hardware: Hardware,
    longest: int = 0,
) -> Placement:
    """`shape` is None where the engine and the trainer are scripted. `longest` is a sequence's, in tokens.

    Unless the learner says, activations are recomputed only if such a sequence would not fit otherwise.
    """
    arguments = generator, learner, stage_gpus, shape, hardware
    if learner.activation_checkpointing is None and hardware.gpus:
        with suppress(_TooLarge):
            return _place(*arguments, longest, recompute=False)
        return _place(*arguments, 0, recompute=True)
    return _place(*arguments, 0, recompute=bool(learner.activation_checkpointing))


def _place(
    generator: Generator,
    learner: Learner,
    stage_gpus: int,
    shape: ModelShape | None,
    hardware: Hardware,
    longest: int,
    *,
    recompute: bool,
) -> Placement:
    gpus = hardware.gpus - stage_gpus
    if gpus < 0:
        raise TooFewGpus({"stages": stage_gpus}, hardware.gpus)
    if not hardware.gpus or shape is None:
        generators = generator.replicas or 1
        return Placement(
            engine=_engine(generator, "transformers"),
            generators=generators,
            token_budget=learner.token_budget or CPU_TOKEN_BUDGET,
            recompute=recompute,
            threads=max(1, hardware.cores // (generators + learner.ranks)),
        )

    engine = _engine(generator, "vllm")
    width = generator.options.get("tensor_parallel_size", 1)
    memory = _Memory(shape, learner, longest, recompute)
    if gpus == 1 and learner.ranks == 1 and width == 1:
        return _share_one_gpu(engine, generator, learner, memory, hardware)

    generators = generator.replicas or max(1, (gpus - learner.ranks) // width)
    needed = stage_gpus + learner.ranks + generators * width
    if needed > hardware.gpus:
        needs = {"learner ranks": learner.ranks, f"{generators} engines x {width}": generators * width}
        raise TooFewGpus(needs | {"stages": stage_gpus}, hardware.gpus)
    spare = memory.spare(hardware, engines=0)
    budget = learner.token_budget or memory.token_budget(spare)
    return Placement(
        engine=engine,
        generators=generators,
        token_budget=budget,
        generator_gpus=width,
        learner_gpus=1,
        recompute=recompute,
    )


class _Memory:
    """Estimates, in bytes."""

    def __init__(self, shape: ModelShape, learner: Learner, longest: int, recompute: bool) -> None:
        self.recompute = recompute
        width = 4 if learner.dtype == "float32" else 2
        weights = shape.parameters * width
        trained = 4 * shape.parameters  # in fp32
        if learner.lora:
            trained = 4 * learner.lora.rank * shape.layers * (11 * shape.hidden + 3 * shape.inner)
        # Masters, gradients, and Adam's two moments unless they are on the host.
        state = trained * (2 if learner.offload_optimizer else 4)
        gathered = 0 if recompute or learner.ranks > 1 else weights  # as they are computed
        if learner.lora:
            held = state + weights // learner.ranks
        else:
            reference = trained * ("reference_logprobs" in objective(learner)[1].needs)
            snapshots = 2 * weights * (learner.ranks == 1)
            held = (state + reference) // learner.ranks + snapshots
        self.learner = held + gathered + 3 * GIB  # CUDA itself, and a chunk of logits
        layer = width * (14 * shape.hidden + 4 * shape.inner) * (2 if learner.lora else 1)  # for each token
        self.activations = (
            2 * layer + shape.layers * width * shape.hidden if recompute else shape.layers * layer
        )
        self.engine = weights + 3 * GIB // 2 + 512 * shape.vocabulary * 16  # CUDA, its graphs, and logits
        self.cache = 2 * shape.layers * shape.kv_width * width  # for each token
        self.least_budget = max(learner.token_budget or MIN_TOKEN_BUDGET, longest)

    def spare(self, hardware: Hardware, engines: int) -> int:
        """What is left for activations and caches. Raises, with the sums, if that is too little."""
        learner = self.learner + self.least_budget * self.activations
        engine = self.engine + MIN_CACHE_TOKENS * self.cache
        sums = f"the learner needs about {learner / GIB:.1f} GiB"
        if engines:
            sums += f" and {engines} engine{'s' * (engines > 1)} {engines * engine / GIB:.1f} GiB"
        if learner + engines * engine > hardware.gpu_bytes:
            raise _TooLarge(
                f"the model does not fit: {sums}, and the GPU has {hardware.gpu_bytes / GIB:.1f} GiB free; "
                "try --lora-rank, --offload-optimizer, a smaller model or more GPUs"
            )
        return hardware.gpu_bytes - self.learner - engines * self.engine

    def token_budget(self, spare: float) -> int:
        fitting = int(0.9 * spare / self.activations) // 256 * 256
        return min(max(fitting, MIN_TOKEN_BUDGET), MAX_TOKEN_BUDGET)


def _share_one_gpu(
    engine: str, generator: Generator, learner: Learner, memory: _Memory, hardware: Hardware
) -> Placement:
    """Python limits an engine long before the GPU does, so several run side by side where they fit."""
    engines = generator.replicas
    if engines is None:
        budget = learner.token_budget or memory.token_budget((hardware.gpu_bytes - memory.learner) / 3)
        left = hardware.gpu_bytes - memory.learner - max(budget, memory.least_budget) * memory.activations
        fitting = left // (memory.engine + ROOMY_CACHE_TOKENS * memory.cache)
        engines = max(1, min(fitting, int(hardware.cores / CORES_PER_ENGINE), MAX_ENGINES_PER_GPU))
    spare = memory.spare(hardware, engines)
    least_cache = engines * MIN_CACHE_TOKENS * memory.cache
    budget = learner.token_budget or memory.token_budget(min(spare / 2, spare - least_cache))
    share = (10_000 // (engines + 1)) / 10_000  # Ray counts in ten-thousandths
    return Placement(
        engine=engine,
        generators=engines,
        token_budget=budget,
        generator_gpus=share,
        learner_gpus=share,
        recompute=memory.recompute,
        cache_bytes=int(0.9 * (spare - max(budget, memory.least_budget) * memory.activations) / engines),
    )


def _engine(generator: Generator, default: str) -> str:
    if not isinstance(generator.engine, str):
        return "custom"
    engine = default if generator.engine == "auto" else generator.engine
    if engine == "vllm":
        require_vllm()
    parallel = "tensor_parallel_size" in generator.options
    require(engine == "vllm" or not parallel, "only vLLM runs tensor-parallel; pass --engine vllm")
    return engine


def require_vllm() -> None:
    require(find_spec("vllm"), "vLLM is not installed; install asyncrl[vllm], or pass --engine transformers")
