"""Estimates the memory of a learner and engines that share one GPU, in bytes. It was tuned on real GPUs."""

from asyncrl.actors import Learner
from asyncrl.config.learner import needs_reference
from asyncrl.errors import ConfigError
from asyncrl.models.hub import ModelShape

GIB = 1 << 30
MIN_TOKEN_BUDGET, MAX_TOKEN_BUDGET = 1024, 16384
MIN_CACHE_TOKENS = 32_768
AMPLE_CACHE_TOKENS = 98_304
CACHE_SHARE = 0.8  # of what an engine's weights leave; its activations need room too
USUAL_SEQUENCE = 512  # the tokens that share one recurrent state
IDLE = 3 * GIB // 2  # CUDA itself and its graphs, which an offloaded process keeps
_ADVICE = "try --lora-rank, --offload-optimizer, a smaller model or more GPUs"

Items = dict[str, int]  # bytes, by what holds them


class TooLarge(ConfigError):
    def __init__(self, estimate: str, advice: str = _ADVICE) -> None:
        self.estimate = estimate
        super().__init__(f"the model does not fit: {estimate}; {advice}")


def compute_width(learner: Learner) -> int:
    """Returns the bytes of a value in the dtype that the learner and the engines compute in."""
    return 4 if learner.dtype == "float32" else 2


def training_state(shape: ModelShape, learner: Learner, adapters: int, shards: int = 1) -> Items:
    """What a rank holds throughout a step. An adapter is not sharded."""
    held, trained = shape.shard(shards), trained_by_rank(shape, learner, adapters, shards)
    if learner.lora:
        items = {"frozen base": compute_width(learner) * held, "adapter": 4 * trained}
    else:
        items = {"master weights": 4 * held, "reference model": 4 * held * needs_reference(learner)}
    return items | {"gradients": 4 * trained, "Adam's moments": 8 * trained * (not learner.offload_optimizer)}


def trained_by_rank(shape: ModelShape, learner: Learner, adapters: int, shards: int) -> int:
    if learner.lora:
        return adapters * shape.adapter_parameters
    return shape.shard(shards) - frozen_parameters(shape, learner) // shards


def frozen_parameters(shape: ModelShape, learner: Learner) -> int:
    return 0 if learner.train_vision else shape.frozen


def engine_items(shape: ModelShape, learner: Learner, adapters: int, parallel: int = 1) -> Items:
    """What each GPU of an engine holds, apart from its KV cache and activations."""
    width = compute_width(learner)
    return {
        "weights": width * shape.parameters // parallel,
        "adapters": width * adapters * shape.adapter_parameters,
        "logits": shape.decode_batch * shape.vocabulary * 16,
        "CUDA and its graphs": IDLE,
    }


def cache_per_token(shape: ModelShape, learner: Learner, parallel: int = 1) -> int:
    """On each GPU of an engine. With more GPUs than key heads, each head is held several times."""
    keys = 2 * shape.layers * shape.kv_width * compute_width(learner) // min(parallel, shape.kv_heads)
    return max(1, keys + 4 * shape.recurrent_state // USUAL_SEQUENCE // parallel)


class Memory:
    """`longest` is a sequence that must fit, and `adapters` how many each side holds."""

    def __init__(
        self,
        shape: ModelShape,
        learner: Learner,
        turns: bool,
        adapters: int,
        longest: int,
        recompute: bool,
    ) -> None:
        self.checkpointing = recompute
        width = compute_width(learner)
        weights = shape.parameters * width
        self.learner_items = training_state(shape, learner, adapters) | {
            "snapshots for the engines": 0 if learner.lora or turns else 2 * weights,
            "unsharded weights": 0 if recompute else weights,
            "CUDA and a chunk of logits": 3 * GIB,
        }
        self.learner = sum(self.learner_items.values())
        kept = shape.activations(recompute=recompute, lora=bool(learner.lora))
        # Per token. The tower's backward pass follows the language model's, so the two do not add up.
        self.activations = width * max(kept, shape.tower_activations * learner.train_vision)
        self.engine = sum(engine_items(shape, learner, adapters).values())
        self.cache = cache_per_token(shape, learner)
        self.least_budget = max(learner.token_budget or MIN_TOKEN_BUDGET, longest)
        self._least_learner = self.learner + self.least_budget * self.activations
        self._least_engine = self.engine + MIN_CACHE_TOKENS * self.cache

    def spare(self, free: int, engines: int) -> int:
        """Returns what is left for activations and caches, when colocated. Raises TooLarge if too little."""
        if self._least_learner + engines * self._least_engine > free:
            raise TooLarge(self._estimate(free, engines))
        return free - self.learner - engines * self.engine

    def spare_in_turns(self, free: int) -> tuple[int, int]:
        """Returns what is left for activations in the learner's turn, and for the cache in the engine's."""
        if max(self._least_learner, self._least_engine) + IDLE > free:
            raise TooLarge(f"{self._estimate(free, 1)}, which is too little even by turns")
        return free - IDLE - self.learner, free - IDLE - self.engine

    def token_budget(self, spare: float) -> int:
        fitting = int(0.9 * spare / self.activations) // 256 * 256
        return min(max(fitting, MIN_TOKEN_BUDGET), MAX_TOKEN_BUDGET)

    def _estimate(self, free: int, engines: int) -> str:
        estimate = f"the learner needs about {self._least_learner / GIB:.1f} GiB"
        if engines:
            size = engines * self._least_engine / GIB
            estimate += f" and {engines} engine{'s' * (engines > 1)} {size:.1f} GiB"
        return f"{estimate}, and the GPU has {free / GIB:.1f} GiB free"
