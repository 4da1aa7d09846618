"""Divides several GPUs between learner ranks and engines. docs/planning.md gives the rules."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from msgspec import Struct

from asyncrl.actors import Generator, Learner
from asyncrl.config.automatic import given
from asyncrl.models.hub import ModelShape
from asyncrl.pipelines.cluster.engine_memory import EngineMemory
from asyncrl.pipelines.cluster.hardware import Hardware, TooFewGpus
from asyncrl.pipelines.cluster.memory_estimate import (
    AMPLE_CACHE_TOKENS,
    GIB,
    MAX_TOKEN_BUDGET,
    MIN_TOKEN_BUDGET,
    TooLarge,
)
from asyncrl.pipelines.cluster.rank_memory import RankMemory
from asyncrl.pipelines.cluster.workload import BatchShape

TENSOR_PARALLEL = "tensor_parallel_size"  # the engine's option
LEARNER_SHARE = 1 / 4  # of the GPUs, where memory asks for no more
# Each micro-batch gathers the whole model twice, so a small one waits for the network.
AMPLE_BUDGET_IN_NODE, AMPLE_BUDGET_ACROSS_NODES = 2048, 8192
AMPLE_SEQUENCES = 8  # of the longest, in an engine's cache
MOST_GPUS = 4096  # that are considered, when looking for how many would fit
SHRINK_WEIGHTS = {"quantization", "cpu_offload_gb"}  # engine options that the estimate does not follow
SET_CACHE = {"gpu_memory_utilization", "kv_cache_memory_bytes"}


class Ranks(Struct, frozen=True):
    count: int
    shards: int
    token_budget: int
    recompute: bool
    ample: bool  # the budget is large enough to hide FSDP's communication


class Split(Struct, frozen=True):
    ranks: Ranks
    generators: int
    tensor_parallel: int
    cache_bytes: int | None
    receives_on_gpu: bool


def given_parallel(generator: Generator) -> int | None:
    count: int | None = generator.options.get(TENSOR_PARALLEL)
    return count and given(count)


def with_parallel(options: Mapping[str, Any], flag: int) -> dict[str, Any]:
    """Adds --tensor-parallel to an engine's options. A 1 yields to them: older config files hold both."""
    added = {TENSOR_PARALLEL: flag} if given(flag) else {}
    return {**options, **added} if flag > 1 else {**added, **options}


def divides_heads(shape: ModelShape, parallel: int) -> bool:
    """vLLM splits the query heads, and either splits the key heads or repeats each equally often."""
    return shape.heads % parallel == 0 and max(shape.kv_heads, parallel) % min(shape.kv_heads, parallel) == 0


def gpu_counts_above(hardware: Hardware) -> list[int]:
    """Returns the larger clusters to try: a part of one node, or whole nodes."""
    node = hardware.gpus_per_node
    return [n for n in range(hardware.gpus + 1, MOST_GPUS + 1) if n < node or n % node == 0]


class Splitter:
    """`engine` is the engine's resolved name. A sequence of `longest` tokens fits, if any split allows it."""

    def __init__(
        self,
        generator: Generator,
        engine: str,
        learner: Learner,
        stage_gpus: int,
        shape: ModelShape,
        batch: BatchShape,
        longest: int,
        adapters: int,
    ) -> None:
        self._generator, self._engine, self._learner = generator, engine, learner
        self._stage_gpus, self._shrinks = stage_gpus, not SHRINK_WEIGHTS.isdisjoint(generator.options)
        self._shape, self._batch, self._longest, self._adapters = shape, batch, longest, adapters
        self._given_ranks, self._given_parallel = given(learner.ranks), given_parallel(generator)
        self._fit = cache(self._fit_ranks)

    def choose(self, hardware: Hardware) -> Split:
        """Raises TooFewGpus if more GPUs would fit, and another ConfigError if none would."""
        ranks, parallel = self._given_ranks or self._learner.shards or 1, self._given_parallel or 1
        engines = self._generator.replicas or 1
        needs = {"learner ranks": ranks, f"{engines} engines x {parallel}": engines * parallel}
        needs["stages and models"] = self._stage_gpus
        if sum(needs.values()) > hardware.gpus:
            raise TooFewGpus(needs, hardware.gpus)
        if (missing := ranks + self._stage_gpus - hardware.lasting_gpus) > 0:
            fault = f"{_count(missing, 'more GPU')} must be on nodes that are not labelled spot"
            raise TooFewGpus({"all": hardware.gpus + missing}, hardware.gpus, f"for the learner, {fault}")
        if split := self._find(hardware):
            return split
        if hardware.engines_beside(ranks + self._stage_gpus, parallel) < engines:
            nodes = f"the largest of {len(hardware.nodes)} nodes has {hardware.nodes[0]}"
            fault = f"there is no room for {engines} engines of {parallel} GPUs, each on one node: {nodes}"
            raise TooFewGpus({"all": hardware.gpus + parallel}, hardware.gpus, fault)
        estimate, advice = self._shortfall(hardware)
        if needed := self._gpus_needed(hardware):
            fault = f"the model does not fit on {hardware.gpus} GPUs, and would on {needed}"
            raise TooFewGpus({"all": needed}, hardware.gpus, f"{fault}: {estimate}; or try {advice}")
        raise TooLarge(estimate, f"try {advice}")

    def choose_for_learner_alone(self, hardware: Hardware) -> Ranks:
        """Takes every GPU, up to one for each row of a batch, or the next number of them that fits."""
        gpus, node, step = hardware.lasting_gpus, hardware.nodes[0], self._learner.shards or 1
        if (least := self._given_ranks or step) > gpus:
            raise TooFewGpus({"learner ranks": least}, gpus)
        wanted = max(step, min(gpus, self._batch.groups) // step * step)
        counts = [least] if self._given_ranks else range(wanted, gpus + 1, step)
        for longest, count in itertools.product((self._longest, 0), counts):
            even = count <= node * hardware.nodes.count(node)
            if ranks := self._fit(count, node, even, hardware.gpu_bytes, longest):
                return ranks
        raise TooLarge(self._learner_estimate(counts[-1], hardware))

    def _gpus_needed(self, hardware: Hardware) -> int | None:
        """Returns the fewest GPUs that fit, in whole nodes beyond the first, or None."""
        sizes = gpu_counts_above(hardware)
        first = bisect_left(sizes, True, key=lambda gpus: self._find(hardware.grown_to(gpus)) is not None)
        return sizes[first] if first < len(sizes) else None

    def _find(self, hardware: Hardware) -> Split | None:
        """Few sequences reach the limit on their length, so a run that could not hold one still starts."""
        for longest in (self._longest, 0):
            for parallel in self._parallel_sizes(hardware, longest):
                if ranks := self._choose_ranks(hardware, parallel, longest):
                    return self._with_engines(hardware, ranks, parallel)
        return None

    def _possible_sizes(self, hardware: Hardware) -> list[int]:
        """Powers of two, since vLLM must divide the padded vocabulary and the MLP too."""
        if self._given_parallel or self._engine != "vllm" or self._shrinks:
            return [self._given_parallel or 1]
        return [size for size in _powers_of_two(hardware.nodes[0]) if divides_heads(self._shape, size)]

    def _parallel_sizes(self, hardware: Hardware, longest: int) -> list[int]:
        """Returns the sizes to try: the smallest with cache enough, and then the smaller ones that fit."""
        if self._shrinks:
            return self._possible_sizes(hardware)
        sizes: list[int] = []
        for size in self._possible_sizes(hardware):
            memory = self._engine_memory(hardware, size)
            if memory.cache_tokens() >= max(longest, MIN_TOKEN_BUDGET):
                sizes.insert(0, size)
                # Once the weights take under half of each GPU, more GPUs add little cache for each.
                if memory.cache_tokens() >= self._ample_cache or memory.needs(0) <= hardware.gpu_bytes / 2:
                    break
        return sizes

    def _choose_ranks(self, hardware: Hardware, parallel: int, longest: int) -> Ranks | None:
        gpus, node = hardware.gpus - self._stage_gpus, hardware.nodes[0]
        engines, step = self._generator.replicas or 1, self._learner.shards or 1

        def most_beside(engines: int) -> int:
            def lacks_room(count: int) -> bool:
                return hardware.engines_beside(count + self._stage_gpus, parallel) < engines

            return bisect_left(range(1, gpus), True, key=lacks_room)

        most = most_beside(engines)
        whole_nodes = node * hardware.nodes.count(node)

        def fitting(counts: list[int] | range) -> Iterator[Ranks]:
            allowed = (count for count in counts if count <= most and count % step == 0)
            fits = (self._fit(n, node, n <= whole_nodes, hardware.gpu_bytes, longest) for n in allowed)
            return filter(None, fits)

        if self._given_ranks:
            return next(fitting([self._given_ranks]), None)
        if self._generator.replicas:  # a rank without a group of its own would only add memory
            wanted = min(most_beside(self._generator.max_replicas or engines) or 1, self._batch.groups)
            return next(fitting([*range(wanted, most + 1), *range(wanted - 1, 0, -1)]), None)

        regular = sorted(
            {*_powers_of_two(node), *range(node, gpus, node)} if step == 1 else range(step, gpus, step)
        )
        target = min(LEARNER_SHARE * gpus, self._batch.groups)
        possible = [count for count in regular if count <= most]
        start = min(possible, key=lambda count: (abs(count - target), -count), default=step)
        usual = list(fitting([count for count in regular if start <= count <= max(start, gpus // 2)]))
        others = [count for count in regular if count > start] + list(range(1, gpus))
        # The fewest that need no checkpointing, or else the fewest with the largest budget.
        usual.sort(key=lambda each: -each.token_budget if each.recompute else -math.inf)
        tried = itertools.chain(usual, fitting(others))
        ample = next((each for each in tried if each.ample), None)
        if not (chosen := ample or next(itertools.chain(usual, fitting(others)), None)):
            return None
        # GPUs of the learner's node that are too few for another engine become ranks.
        idle = (node - chosen.count - self._stage_gpus) % parallel
        return next(fitting([chosen.count + idle]), chosen) if chosen.count + idle <= node else chosen

    def _fit_ranks(self, count: int, node: int, even: bool, free: int, longest: int) -> Ranks | None:
        """Takes the fewest whole nodes for a copy of the model that do as well as any more would."""
        # Replicas of one GPU would send as many bytes as shards do, and save no memory.
        in_nodes = [size for size in range(node, count, node) if even and node > 1 and count % size == 0]
        sizes = [self._learner.shards] if self._learner.shards else [*in_nodes, count]
        fits = (self._fit_shards(count, shards, node, free, longest) for shards in sizes)
        return max(filter(None, fits), key=lambda each: (each.ample, not each.recompute), default=None)

    def _fit_shards(self, count: int, shards: int, node: int, free: int, longest: int) -> Ranks | None:
        asked, fits = self._learner.token_budget, []
        ample = AMPLE_BUDGET_ACROSS_NODES if shards > node else AMPLE_BUDGET_IN_NODE if count > 1 else 0
        for recompute in self._recompute_choices(longest):
            most = self._rank_memory(count, shards, recompute).most_tokens(free)
            if most >= max(asked or MIN_TOKEN_BUDGET, longest):
                budget = asked or min(most // 256 * 256, MAX_TOKEN_BUDGET)
                fits.append(Ranks(count, shards, budget, recompute, bool(asked) or budget >= ample))
        return max(fits, key=lambda each: (each.ample, each.ample or each.token_budget), default=None)

    def _recompute_choices(self, longest: int) -> list[bool]:
        if (asked := self._learner.activation_checkpointing) is not None:
            return [asked]
        return [False, True] if longest == self._longest else [True]

    def _with_engines(self, hardware: Hardware, ranks: Ranks, parallel: int) -> Split:
        memory, options = self._engine_memory(hardware, parallel), set(self._generator.options)
        receives = self._engine == "vllm" and not self._learner.lora
        receives &= options.isdisjoint(SET_CACHE | SHRINK_WEIGHTS)
        receives &= memory.cache_tokens(receiving=True) >= self._ample_cache
        room = hardware.engines_beside(ranks.count + self._stage_gpus, parallel)
        engines = self._generator.replicas or min(room, self._generator.max_replicas or room)
        # Smaller weights leave more room than is estimated, so vLLM is left to find it.
        is_unknown = self._shrinks and memory.cache_tokens() < self._ample_cache
        cache_bytes = None if is_unknown else memory.cache_bytes(receiving=receives)
        return Split(ranks, engines, parallel, cache_bytes, receives)

    def _shortfall(self, hardware: Hardware) -> tuple[str, str]:
        """Returns the estimate and advice for an engine or, if one fits, for the learner on the GPUs left."""
        learner, gpus = self._learner, hardware.gpus - self._stage_gpus
        engines, step = self._generator.replicas or 1, learner.shards or 1
        room = (gpus - (self._given_ranks or step)) // engines
        sizes = [size for size in self._parallel_sizes(hardware, 0) if size <= room]
        if not sizes:
            size = max(size for size in self._possible_sizes(hardware) if size <= room)
            needs = self._engine_memory(hardware, size).needs(MIN_TOKEN_BUDGET)
            advice = _either({"a larger --tensor-parallel": self._given_parallel})
            return f"an engine of {_count(size, 'GPU')} {_needs(needs, hardware)}", advice

        # With padding, the most ranks do not always need the least.
        most = min(gpus - engines * sizes[-1], hardware.lasting_gpus - self._stage_gpus)
        count = self._given_ranks or min(range(step, most + 1, step), key=self._least_per_rank)
        changes = {
            "more --learners": self._given_ranks,
            "more --shards": learner.shards,
            "a lower --token-budget": learner.token_budget,
            "--lora-rank": not learner.lora,
            "--offload-optimizer": not learner.offload_optimizer,
        }
        return self._learner_estimate(count, hardware), _either(changes)

    def _learner_estimate(self, count: int, hardware: Hardware) -> str:
        return f"with {_count(count, 'rank')}, the learner {_needs(self._least_per_rank(count), hardware)}"

    def _least_per_rank(self, count: int) -> int:
        """Returns the fewest bytes that the settings allow on each of `count` ranks."""
        memory = self._rank_memory(count, self._learner.shards or count, self._recompute_choices(0)[-1])
        return sum(memory.items(self._learner.token_budget or MIN_TOKEN_BUDGET).values())

    @property
    def _ample_cache(self) -> int:
        return max(AMPLE_CACHE_TOKENS, AMPLE_SEQUENCES * self._longest)

    def _engine_memory(self, hardware: Hardware, parallel: int) -> EngineMemory:
        return EngineMemory(self._shape, self._learner, self._adapters, parallel, hardware.gpu_bytes)

    def _rank_memory(self, count: int, shards: int, recompute: bool) -> RankMemory:
        return RankMemory(self._shape, self._learner, self._adapters, count, shards, recompute)


def _powers_of_two(most: int) -> list[int]:
    return [1 << exponent for exponent in range(most.bit_length())]


def _needs(size: int, hardware: Hardware) -> str:
    free = f"each GPU has {hardware.gpu_bytes / GIB:.1f} GiB free"
    return f"needs about {size / GIB:.1f} GiB on each, and {free}"


def _either(changes: Mapping[str, object]) -> str:
    """Lists the changes that apply, and one that always does."""
    applying = ", ".join(change for change, applies in changes.items() if applies)
    return f"{applying} or larger GPUs" if applying else "larger GPUs"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
