"""Estimates the GPU memory that a learner and an engine need, in bytes."""

from asyncrl.actors import Learner
from asyncrl.config.learner import needs_reference
from asyncrl.errors import ConfigError
from asyncrl.models.hub import ModelShape

GIB = 1 << 30
MIN_TOKEN_BUDGET, MAX_TOKEN_BUDGET = 1024, 16384
MIN_CACHE_TOKENS = 32_768
USUAL_SEQUENCE = 512  # the tokens that share one recurrent state
IDLE = 3 * GIB // 2  # CUDA itself and its graphs, which an offloaded process keeps


class TooLarge(ConfigError):
    def __init__(self, estimate: str) -> None:
        self.estimate = estimate
        advice = "try --lora-rank, --offload-optimizer, a smaller model or more GPUs"
        super().__init__(f"the model does not fit: {estimate}; {advice}")


class Memory:
    """`longest` is a sequence that must fit, and `adapters` how many each side holds."""

    def __init__(
        self, shape: ModelShape, learner: Learner, turns: bool, adapters: int, longest: int, recompute: bool
    ) -> None:
        self.checkpointing = recompute
        width = 4 if learner.dtype == "float32" else 2
        weights = shape.parameters * width
        adapted = adapters * shape.adapter_parameters
        trained = 4 * (adapted if learner.lora else shape.parameters - shape.frozen)  # in fp32
        # Masters, gradients, and Adam's two moments unless they are offloaded.
        state = trained * (2 if learner.offload_optimizer else 4)
        gathered = 0 if recompute or learner.ranks > 1 else weights  # in the compute dtype
        if learner.lora:
            held = state + weights // learner.ranks
        else:
            reference = trained * needs_reference(learner)
            snapshots = 2 * weights * (learner.ranks == 1 and not turns)
            held = (state + reference + 4 * shape.frozen) // learner.ranks + snapshots
        self.learner = held + gathered + 3 * GIB  # CUDA itself, and a chunk of logits
        self.activations = width * shape.activations(
            recompute=recompute, lora=bool(learner.lora)
        )  # per token
        self.engine = weights + width * adapted + IDLE + 512 * shape.vocabulary * 16  # the last: logits
        self.cache = (
            2 * shape.layers * shape.kv_width * width + 4 * shape.recurrent_state // USUAL_SEQUENCE
        )  # per token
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
