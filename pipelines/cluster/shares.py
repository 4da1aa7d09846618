"""Gives the stages and the `Model` nodes their GPUs, and then places the learner and engines on the rest."""

import math
from collections.abc import Mapping
from contextlib import suppress

from msgspec import structs

from asyncrl.actors import Buffer, Generator, Learner, Map, Model
from asyncrl.config.graph import Graph
from asyncrl.models.hub import ModelShape
from asyncrl.pipelines.cluster.hardware import Hardware, TooFewGpus
from asyncrl.pipelines.cluster.memory_estimate import (
    AMPLE_CACHE_TOKENS,
    GIB,
    MIN_CACHE_TOKENS,
    TooLarge,
    cache_per_token,
    engine_items,
)
from asyncrl.pipelines.cluster.placement import PREFILL_TOKENS, RAY_UNITS, Placement, Share, place
from asyncrl.pipelines.cluster.split import SET_CACHE, divides_heads
from asyncrl.pipelines.cluster.workload import BatchShape

LEAST_CACHE_TOKENS = 4096

Shapes = Mapping[Model, ModelShape]  # of the models whose engines are not fakes


def place_graph(
    graph: Graph, shape: ModelShape | None, shapes: Shapes, hardware: Hardware
) -> tuple[Placement, Hardware]:
    """Returns the placement, and the hardware that is left to the learner and its engines.

    A model whose `gpus` are not given takes whole GPUs, or if they are too few, a fraction with less cache.
    """
    if hardware.gpus and any(model.gpus is None for model in shapes):
        for cache_tokens in (None, AMPLE_CACHE_TOKENS):
            with suppress(TooFewGpus, TooLarge):
                return _place(graph, shape, shapes, hardware, cache_tokens)
    return _place(graph, shape, shapes, hardware, MIN_CACHE_TOKENS)


def _place(
    graph: Graph, shape: ModelShape | None, shapes: Shapes, hardware: Hardware, cache_tokens: int | None
) -> tuple[Placement, Hardware]:
    asked: dict[Map | Model, float] = {stage: stage.gpus for stage in graph.all(Map)}
    for model in graph.all(Model):
        is_chosen = model.gpus is None and hardware.gpus and model in shapes
        asked[model] = _choose(model, shapes[model], hardware, cache_tokens) if is_chosen else model.gpus or 0
    filled, indices = _pack(asked)
    taken = len(filled) + sum(int(gpus) * node.replicas for node, gpus in asked.items())
    # With no GPU left for the learner, it shares the one that is least full.
    beside = filled.pop() / RAY_UNITS if filled and taken == hardware.gpus else 0
    taken -= bool(beside)
    left = structs.replace(hardware, gpu_bytes=int(hardware.gpu_bytes * (1 - beside)))

    generator, learner = graph.the(Generator), graph.the(Learner)
    batch = BatchShape.of(generator, graph.the(Buffer))
    try:
        placement = place(generator, learner, taken, shape, left, batch.longest, batch=batch)
    except TooLarge as error:
        if not beside:
            raise
        held = f"{beside * hardware.gpu_bytes / GIB:.1f} GiB"
        advice = "try a lower gpus= for them, --lora-rank or more GPUs"
        raise TooLarge(f"{error.estimate}, once stages and models have their {held}", advice) from None

    shares: dict[str, Share] = {}
    for node, gpus in asked.items():
        cache = None
        if isinstance(node, Model) and node in shapes:
            cache = _cache(node, shapes[node], gpus, hardware)
        own = tuple(index if index < len(filled) else None for index in indices.get(node, ()))
        shares |= {graph.names[node]: Share(gpus, own, cache)} if gpus else {}
    changes = {
        name: math.floor(getattr(placement, name) * (1 - beside) * RAY_UNITS) / RAY_UNITS
        for name in ("generator_gpus", "learner_gpus")
        if beside
    }
    if placement.threads and (replicas := sum(model.replicas for model in shapes if not asked[model])):
        others = 1 if placement.takes_turns else placement.generators + placement.ranks(learner)
        changes["threads"] = max(1, hardware.cores // (others + replicas))
    return structs.replace(placement, shares=shares, set_aside=taken, **changes), left


def _pack(asked: Mapping[Map | Model, float]) -> tuple[list[int], dict[Map | Model, list[int]]]:
    """Puts the fractions on GPUs, largest first. Returns how full each GPU is, and each replica's GPU."""
    filled: list[int] = []
    indices: dict[Map | Model, list[int]] = {}
    for node in sorted((node for node in asked if 0 < asked[node] < 1), key=lambda node: -asked[node]):
        units = math.floor(round(asked[node] * RAY_UNITS, 6))
        for _ in range(node.replicas):
            index = next((n for n, held in enumerate(filled) if held + units <= RAY_UNITS), len(filled))
            filled += [0] * (index == len(filled))
            filled[index] += units
            indices.setdefault(node, []).append(index)
    order = sorted(range(len(filled)), key=lambda index: -filled[index])
    return sorted(filled, reverse=True), {node: [*map(order.index, each)] for node, each in indices.items()}


def _choose(model: Model, shape: ModelShape, hardware: Hardware, cache_tokens: int | None) -> float:
    """With `cache_tokens`, a fraction that holds them. Otherwise, the fewest whole GPUs that do well."""

    def share(parallel: int, tokens: int) -> float:
        fixed, per_token = _memory(model, shape, parallel)
        return (fixed + tokens * per_token) / hardware.gpu_bytes

    if cache_tokens and (fraction := math.ceil(100 * share(1, cache_tokens)) / 100) < 1:
        return fraction
    splits = model.engine != "transformers" and SET_CACHE.isdisjoint(model.options)
    sizes = [1 << n for n in range(hardware.nodes[0].bit_length() if splits else 1)]
    sizes = [size for size in sizes if divides_heads(shape, size) or size == 1]
    return next((size for size in sizes if share(size, MIN_CACHE_TOKENS) <= 1), sizes[-1])


def _cache(model: Model, shape: ModelShape, gpus: float, hardware: Hardware) -> int | None:
    """Returns the KV cache on each of a replica's GPUs. Raises TooLarge if there is too little room."""
    if not gpus or not SET_CACHE.isdisjoint(model.options):
        return None
    parallel = math.ceil(gpus)
    if parallel > 1 and shape.heads > 1 and not divides_heads(shape, parallel):
        heads = f"{shape.heads} attention heads and {shape.kv_heads} key heads"
        fault = f"the {heads} of {model.label} cannot be divided over {parallel} GPUs"
        raise TooLarge(fault, "change its gpus=")
    (fixed, per_token), room = _memory(model, shape, parallel), min(gpus, 1) * hardware.gpu_bytes
    if room < (needed := fixed + LEAST_CACHE_TOKENS * per_token):
        given = f"gpus={gpus:g} gives it {room / GIB:.1f}"
        estimate = f"{model.label} needs about {needed / GIB:.1f} GiB, and {given}"
        raise TooLarge(estimate, "raise that or, if it is quantized, set the option gpu_memory_utilization")
    return int(room - fixed)


def _memory(model: Model, shape: ModelShape, parallel: int) -> tuple[int, int]:
    """Returns the bytes on each of a replica's GPUs apart from the cache, and those of a cached token."""
    as_learner = Learner(model.model, dtype=model.dtype)
    items = engine_items(shape, as_learner, 0, parallel)
    # Scoring holds the logits of a whole prefill in fp32, three times over.
    items["logits"] = max(items["logits"], PREFILL_TOKENS * shape.vocabulary * 12)
    return sum(items.values()) + GIB, cache_per_token(shape, as_learner, parallel)
