"""`asyncrl plan`: the placement that a run would choose on some hardware, from the model's config alone."""

import json
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from msgspec import structs, to_builtins

from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.config.automatic import AUTOMATIC, given
from asyncrl.config.lora import Lora
from asyncrl.errors import ConfigError, require
from asyncrl.models.adapters import on_its_base
from asyncrl.models.hub import ModelShape, read_shape
from asyncrl.pipelines.cluster.breakdown import Breakdown, ProcessMemory
from asyncrl.pipelines.cluster.hardware import Hardware, TooFewGpus
from asyncrl.pipelines.cluster.memory_estimate import GIB, TooLarge
from asyncrl.pipelines.cluster.placement import Placement, place
from asyncrl.pipelines.cluster.split import gpu_counts_above
from asyncrl.pipelines.cluster.workload import BatchShape
from asyncrl.pipelines.flag_parser import Parser
from asyncrl.pipelines.flags import Flags, read_values
from asyncrl.utils.schema import COUNT, COUNT_OR_ZERO, POSITIVE, Setting, check, declared
from asyncrl.weights.transport import resolve_transport

_LARGEST_GPU = 512  # GiB, of those that are suggested
_HARDWARE = ("gpus", "gpu_memory", "gpus_per_node", "cores")
_CHOSEN = {
    "learners": AUTOMATIC,
    "tensor_parallel": AUTOMATIC,
    "generators": None,
    "shards": None,
    "token_budget": None,
    "activation_checkpointing": False,
    "take_turns": "auto",
}


class PlanFlags(Flags, frozen=True, kw_only=True):  # type: ignore[call-arg]
    gpus: Annotated[int | None, Setting("hardware", "in the whole cluster", COUNT_OR_ZERO)] = None
    gpu_memory: Annotated[float | None, Setting("hardware", "GiB that are free on each", POSITIVE)] = None
    gpus_per_node: Annotated[int, Setting("hardware", "an engine stays on one node", COUNT)] = 8
    cores: Annotated[int, Setting("hardware", "of a node; they limit the engines on one GPU", COUNT)] = 16

    def hardware(self) -> Hardware:
        for name in _HARDWARE:
            check(f"--{name.replace('_', '-')}", declared(PlanFlags)[name], getattr(self, name))
        require(self.gpus is not None, "--gpus is needed: how many GPUs the run will have")
        require(self.gpu_memory or not self.gpus, "--gpu-memory is needed: the GiB that are free on each GPU")
        return Hardware(self.cores, self.gpus or 0, int((self.gpu_memory or 0) * GIB), self.gpus_per_node)

    def nodes(self) -> tuple[Generator, Learner, BatchShape]:
        generator = Generator(self.model, **self.settings(Generator))
        batch = BatchShape.of(generator, Buffer([{}], **self.settings(Buffer)))
        return generator, on_its_base(Learner(self.model, **self.settings(Learner))), batch

    def shape(self) -> ModelShape:
        learner = self.nodes()[1]
        return read_shape(learner.model, learner.options, learner.lora, checks_weights=False)

    def place(self, shape: ModelShape) -> Placement:
        generator, learner, batch = self.nodes()
        return place(generator, learner, 0, shape, self.hardware(), batch.longest, batch=batch)


def main(argv: Sequence[str]) -> None:
    about = "Show how a run with train's flags would divide some GPUs. The last line printed is JSON."
    parser = Parser("asyncrl plan", "--model MODEL --gpus N --gpu-memory GIB [flags]", about)
    flags = PlanFlags(**read_values(parser, argv, declared(PlanFlags)))
    hardware, (generator, learner, batch) = flags.hardware(), flags.nodes()
    transport, shape = Broadcaster(**flags.settings(Broadcaster)).transport, flags.shape()
    print(f"{flags.model}: {shape.parameters / 1e9:.3g}B parameters, on {_describe(hardware)}")
    try:
        placement = flags.place(shape)
    except (TooLarge, TooFewGpus) as error:
        remedies = list(_remedies(flags, shape))
        print("It does not fit. Any one of these would:" if remedies else "It does not fit.")
        print("".join(f"  {remedy}\n" for remedy in remedies), end="")
        nothing = dict.fromkeys(("learners", "generators", "tensor_parallel"))
        print(json.dumps({"fits": False, **nothing, "error": str(error), "would_fit": remedies}), flush=True)
        raise
    resolve_transport(transport, learner.lora, placement.takes_turns, 0 < placement.learner_gpus < 1)

    breakdown = Breakdown(placement, generator, learner, shape, hardware, batch)
    ranks, memory = placement.ranks(learner), {"learner": breakdown.rank(), "engine": breakdown.engine()}
    idle, risk = hardware.gpus - placement.gpus(learner), breakdown.risk()
    print(placement.summary(ranks) + (f"; {idle} of the GPUs would be idle" if idle else ""))
    checkpointing = "with" if placement.activation_checkpointing else "without"
    budget = f"{placement.token_budget} tokens a micro-batch"
    print(f"\nEach learner rank: {budget}, {checkpointing} activation checkpointing")
    print(*_table(memory["learner"], "GPU"), sep="\n")
    cache = f": {breakdown.cache_tokens} tokens of KV cache" if "KV cache" in memory["engine"].gpu else ""
    print(f"\nEach engine{cache}")
    print(*_table(memory["engine"], "each GPU" if placement.tensor_parallel > 1 else "GPU"), sep="\n")
    print(f"\nwarning: {risk}\n" if risk else "")
    result: dict[str, Any] = {
        "fits": True,
        "learners": ranks,
        "generators": placement.generators,
        "tensor_parallel": placement.tensor_parallel,
        "shards": placement.shards or ranks,
        "token_budget": placement.token_budget,
        "activation_checkpointing": placement.activation_checkpointing,
        "take_turns": placement.takes_turns,
        "receives_on_gpu": placement.receives_on_gpu,
        "idle_gpus": idle,
        "warning": risk,
        "bytes": to_builtins(memory),
    }
    print(json.dumps(result))


def _describe(hardware: Hardware) -> str:
    if not hardware.gpus:
        return f"{hardware.cores} cores"
    size = f"{hardware.gpu_bytes / GIB:g} GiB"
    if hardware.gpus == 1:
        return f"one GPU of {size} and {hardware.cores} cores"
    return f"{hardware.gpus} GPUs of {size}, {hardware.nodes[0]} to a node"


def _table(memory: ProcessMemory, gpu: str) -> Iterator[str]:
    for where, items in ((gpu, memory.gpu), ("CPU memory", memory.cpu)):
        if items:
            yield f"  {where:<38}{sum(items.values()) / GIB:8.2f} GiB"
            yield from (f"    {name:<36}{size / GIB:8.2f}" for name, size in items.items())


def _remedies(flags: PlanFlags, shape: ModelShape) -> Iterator[str]:
    """Yields each change to the flags that was tried and fits."""

    def fits(**changes: Any) -> bool:
        changed = structs.replace(flags, **changes)
        try:
            changed.place(changed.shape() if "lora_rank" in changes else shape)
        except ConfigError:
            return False
        return True

    sizes = {
        "gpus": gpu_counts_above(flags.hardware()),
        "gpu_memory": range(math.floor(flags.gpu_memory or 0) + 1, _LARGEST_GPU),
    }
    for name, values in sizes.items():
        first = bisect_left(values, True, key=lambda value: fits(**{name: value}))
        if first < len(values):
            yield f"--{name.replace('_', '-')} {values[first]}"
    if not flags.offload_optimizer and fits(offload_optimizer=True):
        yield "--offload-optimizer"
    if not flags.nodes()[1].lora and fits(lora_rank=Lora().rank):
        yield f"--lora-rank {Lora().rank}"
    for name, default in _CHOSEN.items():
        if given(getattr(flags, name)) != given(default) and fits(**{name: default}):  # type: ignore[arg-type]
            yield f"leaving out --{name.replace('_', '-')}"
