"""Estimates the memory on each GPU of an engine that has GPUs of its own, in bytes."""

from asyncrl.actors import Learner
from asyncrl.models.hub import ModelShape
from asyncrl.pipelines.cluster.memory_estimate import (
    CACHE_SHARE,
    GIB,
    Items,
    cache_per_token,
    compute_width,
    engine_items,
    frozen_parameters,
)

RECEIVER_CONTEXT = GIB // 2  # CUDA's, in the process that receives weights
BUCKET = 256 << 20


class EngineMemory:
    def __init__(self, shape: ModelShape, learner: Learner, adapters: int, parallel: int, free: int) -> None:
        self.fixed: Items = engine_items(shape, learner, adapters, parallel)
        self.per_token = cache_per_token(shape, learner, parallel)
        width = compute_width(learner)
        # Workers broadcast their buckets to each other, and each is freed only once the next has come.
        buckets = 2 * max(BUCKET, width * shape.largest_tensor) if parallel > 1 else 0
        sent = shape.parameters - frozen_parameters(shape, learner)
        self.next_version = width * sent // parallel + RECEIVER_CONTEXT + buckets
        self._left = free - sum(self.fixed.values())

    def cache_bytes(self, *, receiving: bool = False) -> int:
        """Left to itself, vLLM's cache would leave no room for incoming weights or for NCCL."""
        return max(0, int(CACHE_SHARE * self._left) - self.next_version * receiving)

    def cache_tokens(self, *, receiving: bool = False) -> int:
        return self.cache_bytes(receiving=receiving) // self.per_token

    def needs(self, tokens: int) -> int:
        """Returns the bytes that leave room for a cache of this many tokens."""
        return sum(self.fixed.values()) + int(tokens * self.per_token / CACHE_SHARE)
