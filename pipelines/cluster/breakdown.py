"""The memory of each process in a placement, item by item."""

from msgspec import Struct

from asyncrl.actors import Generator, Learner
from asyncrl.models.hub import ModelShape
from asyncrl.pipelines.cluster.engine_memory import EngineMemory
from asyncrl.pipelines.cluster.hardware import Hardware
from asyncrl.pipelines.cluster.memory_estimate import (
    IDLE,
    Items,
    Memory,
    compute_width,
    trained_by_rank,
    training_state,
)
from asyncrl.pipelines.cluster.placement import Placement, within_context
from asyncrl.pipelines.cluster.rank_memory import RankMemory
from asyncrl.pipelines.cluster.split import SHRINK_WEIGHTS
from asyncrl.pipelines.cluster.workload import BatchShape


class ProcessMemory(Struct, frozen=True):
    gpu: Items  # on each of its GPUs
    cpu: Items


class Breakdown:
    def __init__(
        self,
        placement: Placement,
        generator: Generator,
        learner: Learner,
        shape: ModelShape,
        hardware: Hardware,
        batch: BatchShape,
    ) -> None:
        self._placement, self._learner, self._shape = placement, learner, shape
        self._free, self._longest = hardware.gpu_bytes, within_context(batch.longest, generator, shape)
        self._options = generator.options
        ranks = placement.ranks(learner)
        self._shards = placement.shards or ranks
        self._rank = RankMemory(shape, learner, 1, ranks, self._shards, placement.activation_checkpointing)
        self._engine = EngineMemory(shape, learner, 1, placement.tensor_parallel, hardware.gpu_bytes)

    @property
    def cache_tokens(self) -> int:
        return self._cache_bytes // self._engine.per_token

    @property
    def _cache_bytes(self) -> int:
        """The engine's own options override the placement."""
        if isinstance(size := self._options.get("kv_cache_memory_bytes"), int):
            return size
        if isinstance(share := self._options.get("gpu_memory_utilization"), int | float):
            return max(0, int(share * self._free) - sum(self._engine.fixed.values()))
        return self._placement.cache_bytes or 0

    def rank(self) -> ProcessMemory:
        placement, learner = self._placement, self._learner
        trained = trained_by_rank(self._shape, learner, 1, self._shards)
        colocated = 0 < placement.learner_gpus < 1
        by_ipc = colocated and not (learner.lora or placement.takes_turns)
        state = training_state(self._shape, learner, 1, self._shards)
        cpu = {
            "Adam's moments, offloaded": 8 * trained * learner.offload_optimizer,
            "snapshots for the engines": 0 if by_ipc else 2 * compute_width(learner) * trained,
            "a checkpoint, if there is room": 12 * trained * bool(learner.checkpoint_every),
        }
        tokens = max(placement.token_budget, min(self._longest, self._most_tokens()))
        if not placement.learner_gpus:
            return _without_zeros({}, self._rank.tensors(placement.token_budget) | cpu)
        if not colocated:
            return _without_zeros(self._rank.items(tokens), cpu)
        cpu["its state, in the engine's turn"] = sum(state.values()) * placement.takes_turns
        shared = self._shared()
        return _without_zeros(shared.learner_items | {"activations": tokens * shared.activations}, cpu)

    def engine(self) -> ProcessMemory:
        placement, shape, fixed = self._placement, self._shape, self._engine.fixed
        version = compute_width(self._learner) * trained_by_rank(shape, self._learner, 1, 1)
        if not placement.generator_gpus:
            weights = placement.tensor_parallel * fixed["weights"]
            return _without_zeros({}, {"weights": weights, "the next version": version})
        gpu = fixed | {"KV cache": self._cache_bytes}
        gpu["the next version"] = self._engine.next_version * placement.receives_on_gpu
        own_gpus = placement.generator_gpus >= 1
        if own_gpus:
            gpu["left for activations and NCCL"] = max(0, self._free - sum(gpu.values()))
        in_cpu = (own_gpus and not placement.receives_on_gpu) or self._learner.lora or placement.takes_turns
        cpu = {
            "the next version": version if in_cpu else 0,
            "its weights, in the learner's turn": fixed["weights"] * placement.takes_turns,
        }
        return _without_zeros(gpu, cpu)

    def risk(self) -> str | None:
        """Says so if the longest sequence that the settings allow may not fit."""
        if not self._placement.learner_gpus:
            return None
        limits = {"the learner's memory": self._most_tokens()}
        if SHRINK_WEIGHTS.isdisjoint(self._options):
            limits["an engine's KV cache"] = self.cache_tokens
        what = min(limits, key=limits.__getitem__)
        if limits[what] >= self._longest:
            return None
        advice = "lower --max-new-tokens or --max-prompt-tokens, or add GPUs"
        return f"a sequence may have {self._longest} tokens, and {what} holds about {limits[what]}; {advice}"

    def _most_tokens(self) -> int:
        placement = self._placement
        if placement.learner_gpus >= 1:
            return self._rank.most_tokens(self._free)
        shared = self._shared()
        if placement.takes_turns:
            return (self._free - IDLE - shared.learner) // shared.activations
        engines = placement.generators * (shared.engine + self._cache_bytes)
        return max(0, self._free - engines - shared.learner) // shared.activations

    def _shared(self) -> Memory:
        turns, recompute = self._placement.takes_turns, self._placement.activation_checkpointing
        return Memory(self._shape, self._learner, turns, 1, 0, recompute)


def _without_zeros(gpu: Items, cpu: Items) -> ProcessMemory:
    return ProcessMemory(*({name: size for name, size in items.items() if size} for items in (gpu, cpu)))
