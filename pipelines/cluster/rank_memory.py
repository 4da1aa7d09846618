"""Estimates the memory of a learner rank that has a GPU of its own, in bytes.

It follows what FSDP2 and an uncompiled Llama-like layer allocate. tests/pipelines/cluster/test_rank_memory.py
compares it with the tracked peak.
"""

import itertools
from collections.abc import Iterator

from msgspec import Struct

from asyncrl.actors import Learner
from asyncrl.config.learner import objective
from asyncrl.models.hub import ModelShape
from asyncrl.pipelines.cluster.memory_estimate import GIB, Items, compute_width, training_state

CONTEXT = 2 * GIB  # CUDA itself, and NCCL's buffers
FRAGMENTATION = 0.05  # of the tensors: what torch's allocator holds and cannot use
CHUNK_LOGITS = 1 << 27  # as in training/logprobs.py, which imports torch
_SMALL_TENSORS = 64 << 20


class _Phase(Struct):
    """A point in a step at which memory may peak."""

    fixed: Items
    per_token: Items = {}

    def items(self, tokens: int) -> Items:
        return self.fixed | {name: size * tokens for name, size in self.per_token.items()}


class RankMemory:
    def __init__(
        self,
        shape: ModelShape,
        learner: Learner,
        adapters: int,
        ranks: int,
        shards: int,
        recompute: bool,
    ) -> None:
        self._shape, self._learner, self._width = shape, learner, compute_width(learner)
        self._ranks, self._shards, self._recompute = ranks, shards, recompute
        self._keys = 2 * self._width * shape.kv_width
        self._state = training_state(shape, learner, adapters, shards)
        self._head = shape.vocabulary * shape.hidden
        self._root = shape.outside_layers or self._head  # FSDP keeps these gathered until the backward ends
        self._layer = shape.largest_layer or shape.parameters // shape.layers
        padding = shape.shard(shards) * shards - shape.parameters  # it is gathered and reduced too
        in_layers = max(self._layer, shape.parameters - self._root)
        self._padded_layer = self._layer + padding * self._layer // in_layers
        self._adapts_experts = bool(learner.lora and learner.lora.experts)
        # Loading, exporting and an offloaded update each hold less than the last of these phases.
        self._phases = [self._in_head(), *self._in_layers(), *self._in_tower(), *self._at_end()]

    def tensors(self, tokens: int) -> Items:
        """At the peak of a step whose micro-batches have this many tokens."""
        peak = max((phase.items(tokens) for phase in self._phases), key=lambda items: sum(items.values()))
        return self._state | peak | {"small tensors": _SMALL_TENSORS}

    def items(self, tokens: int) -> Items:
        tensors = self.tensors(tokens)
        return tensors | {
            "fragmentation": int(FRAGMENTATION * sum(tensors.values())),
            "CUDA and NCCL": CONTEXT,
        }

    def most_tokens(self, free: int) -> int:
        """Returns the largest micro-batch that fits in `free` bytes, or 0."""
        room = int((free - CONTEXT) / (1 + FRAGMENTATION)) - sum(self._state.values()) - _SMALL_TENSORS
        left = [(room - sum(phase.fixed.values()), sum(phase.per_token.values())) for phase in self._phases]
        if any(size < 0 for size, _ in left):
            return 0
        return min(size // per_token for size, per_token in left if per_token)

    def _in_head(self) -> _Phase:
        """The backward pass through the logits. Each chunk's gradient for the head is added to a sum."""
        gradient = 0 if self._learner.lora else self._width * self._head
        copies = 6 if "entropy" in objective(self._learner)[1].needs else 3  # in fp32
        logits = max(4 * copies * CHUNK_LOGITS + gradient, 3 * gradient + self._width * CHUNK_LOGITS)
        per_token = self._activations(0 if self._recompute else self._shape.layers)
        per_token["activations"] += (4 + 4 * self._width) * self._shape.hidden  # of the final norm
        return _Phase(self._gathered(1) | {"logits and the head's gradient": logits}, per_token)

    def _in_layers(self) -> Iterator[_Phase]:
        """The backward pass through a layer, while the next is gathered and the one before is reduced."""
        shape, trains = self._shape, not self._learner.lora
        buffer = 4 * self._padded_layer * trains
        reducing = {"reduce-scatter": buffer + buffer // self._shards}
        places = [  # the top layer, the one below it, and the bottom one
            ({}, self._activations(1 if self._recompute else shape.layers)),
            (reducing, self._activations(1 if self._recompute else shape.layers - 1)),
            (reducing | self._all_reduce(), self._activations(1, inputs=False)),
        ]
        upcast = 0 if trains or shape.active_experts else 4 * shape.inner
        temporaries = 2 * self._width * (shape.inner + shape.hidden) + upcast
        # The experts' outputs are freed before their gradients are made.
        apart, together = [(0, temporaries), (self._layer, 0)], [(self._layer, temporaries)]
        moments = apart if shape.active_experts else together
        for (fixed, per_token), (parameters, temporary) in itertools.product(places, moments):
            gradients = {"unsharded gradients": self._width * (self._head + parameters) * trains}
            yield _Phase(self._gathered(2) | gradients | fixed, per_token | {"temporaries": temporary})

    def _in_tower(self) -> list[_Phase]:
        """The backward pass through a vision tower, for an image that fills the micro-batch."""
        fixed = self._gathered(0) | {"unsharded gradients": self._width * self._root}
        per_token = {"activations of the vision tower": self._width * self._shape.tower_activations}
        return [_Phase(fixed, per_token)] if self._learner.train_vision else []

    def _at_end(self) -> list[_Phase]:
        """The embeddings' and the head's gradients are copied into one fp32 buffer, and then reduced."""
        if self._learner.lora:
            return [_Phase({"all-reduce": 4 * self._shape.adapter_parameters})]
        gradients, buffer = self._width * self._root, 4 * self._root
        kept = self._gathered(0) if self._keeps_layers else {}
        copying = {"unsharded gradients": gradients, "reduce-scatter": buffer} | kept
        reducing = {"reduce-scatter": buffer + buffer // self._shards}
        return [_Phase(each | self._all_reduce()) for each in (copying, reducing)]

    @property
    def _keeps_layers(self) -> bool:
        """A lone rank casts its weights once for a whole step."""
        return self._ranks == 1 and not self._recompute

    def _gathered(self, layers: int) -> Items:
        shape = self._shape
        parameters = shape.parameters if self._keeps_layers else self._root + layers * self._padded_layer
        # peft adds an adapter to a copy of the experts, which the backward pass needs, with a gradient.
        copies = (1 if self._recompute else shape.layers) * self._layer + shape.largest_tensor
        return {
            "unsharded weights and all-gather": self._width * parameters,
            "experts with their adapters": self._width * copies * self._adapts_experts,
        }

    def _all_reduce(self) -> Items:
        """With replicas, FSDP holds each layer's reduced gradient until the backward pass ends."""
        replicated = self._shards < self._ranks and not self._learner.lora
        return {"all-reduce": (self._state["gradients"] - 4 * self._root // self._shards) * replicated}

    def _activations(self, layers: int, *, inputs: bool = True) -> Items:
        """For a token: what `layers` layers keep and, with checkpointing, the input of every layer."""
        shape, width = self._shape, self._width
        normed = 2 * shape.hidden + shape.normed_width  # a norm keeps its input in fp32
        # Where rotary embeddings reorder the queries, as in Phi and GLM, attention's output is copied too.
        around_attention = 2 * shape.hidden + (shape.query_width or shape.hidden)
        around_experts = 2 * shape.hidden if shape.active_experts else 0
        if self._adapts_experts or not self._learner.lora:  # each expert's copy of its input
            around_experts += shape.active_experts * shape.hidden
        layer = 4 * normed + width * (4 * shape.inner + around_attention + around_experts)
        if self._learner.lora:  # each adapter keeps its input in fp32; a frozen weight needs no input
            layer += 4 * shape.adapted_width - (0 if shape.active_experts else width * shape.inner)
        else:
            layer += (4 if shape.scales_in_fp32 else width) * normed + 2 * width * shape.hidden
        if shape.recurrent_state:  # such layers have not been tracked, so the tuned figure stands
            kept = shape.activations(recompute=False, lora=bool(self._learner.lora))
            layer = max(layer, width * kept // shape.layers)
        checkpoints = width * shape.hidden * shape.layers if self._recompute and inputs else 0
        return {"activations": layers * layer + checkpoints, "keys and values": layers * self._keys}
