"""Places a checked graph on Ray, and runs it to its end."""

import asyncio
import signal
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from asyncrl.actors import Buffer, Generator, Learner, Map, Model
from asyncrl.config.graph import Graph
from asyncrl.config.job import Job
from asyncrl.models.hub import ModelShape
from asyncrl.monitoring.progress import Progress
from asyncrl.pipelines.cluster import nodes, ray_cluster
from asyncrl.pipelines.cluster.actor_logs import actor_logs
from asyncrl.pipelines.cluster.breakdown import Breakdown
from asyncrl.pipelines.cluster.engine_choice import require_installed
from asyncrl.pipelines.cluster.memory_estimate import frozen_parameters
from asyncrl.pipelines.cluster.placement import Placement, Share, TooFewGpus
from asyncrl.pipelines.cluster.shares import place_graph
from asyncrl.pipelines.cluster.workload import BatchShape
from asyncrl.pipelines.ending import where_the_models_are
from asyncrl.pipelines.runtime.plan import LeftOut, Plan, can_add_engines
from asyncrl.pipelines.runtime.supervisor import Supervisor
from asyncrl.pipelines.starting_model import describe_model
from asyncrl.storage.disk import DiskNeeds
from asyncrl.storage.run_folder import RunFolder
from asyncrl.utils import signals
from asyncrl.utils.event_loop import run_to_end
from asyncrl.utils.tasks import first_completed

OUT_OF_TIME = 124  # the exit code, as for timeout(1)


def launch(
    graph: Graph,
    job: Job,
    shape: ModelShape | None,
    left_out: LeftOut,
    folder: RunFolder,
    record: dict[str, Any],
    address: str | None,
    progress: Progress,
    began: float,
    shapes: Mapping[Model, ModelShape],
) -> None:
    progress.phase("starting Ray")
    too_early = signals.handled(lambda _: None, signals.SAVE)  # there is nothing to save yet
    with too_early, progress.watching(), ray_cluster.connect(address) as can_grow, actor_logs(folder):
        progress.phase("finding room for the models")
        placement = _wait_for_placement(graph, shape, job.node_timeout if can_grow else 0, progress, shapes)
        learner = graph.the(Learner)
        progress.say(f"starting {describe_model(learner)}: {placement.summary(placement.ranks(learner))}")
        record["settings"]["placement"] = msgspec.to_builtins(placement)
        if placement.takes_turns:
            record["settings"]["nodes"][graph.names[graph.the(Buffer)]]["run_ahead"] = 0
        learner_gpus = placement.ranks(learner) * int(placement.learner_gpus)
        shares = {node: placement.shares.get(name, Share()) for node, name in graph.names.items()}
        for model in graph.all(Model):
            require_installed(placement.model_settings(model, shares[model]).spec.engine)
            progress.say(f"serving {model.model}: {shares[model].summary(model.replicas)}")
        with ray_cluster.host(learner_gpus, job.stall_timeout, shares, progress.warn) as host:
            plan = Plan(graph, job, placement, folder, left_out, _disk_needs(learner, shape))
            exit_code = run_to_end(_until_stopped(Supervisor(plan, host, record, progress), progress, began))
    if exit_code:
        progress.say(f"stopped; to go on, run the same command with --out {folder.path}")
        raise KeyboardInterrupt if exit_code == 128 + signal.SIGINT else SystemExit(exit_code)
    if reason := folder.record().get("stopped_early"):
        progress.say(f"stopped early, since {reason}")
    progress.say(f"done; {where_the_models_are(folder)}")


def _wait_for_placement(
    graph: Graph,
    shape: ModelShape | None,
    seconds: float,
    progress: Progress,
    shapes: Mapping[Model, ModelShape] = {},
) -> Placement:
    """Polls, since Ray has no event for a node that joins."""
    generator, learner = graph.the(Generator), graph.the(Learner)
    batch = BatchShape.of(generator, graph.the(Buffer))
    deadline, said = time.monotonic() + seconds, ""
    while True:
        hardware = ray_cluster.survey()
        try:
            if seconds and generator.engine == "vllm" and not hardware.gpus:
                raise TooFewGpus({"vLLM and the learner": 1}, 0)
            placement, left = place_graph(graph, shape, shapes, hardware)
            require_installed(placement.engine)
            if (generator.max_replicas or 0) > placement.generators and not can_add_engines(placement):
                progress.warn("--max-generators has no effect, since the engines share the learner's GPU")
            spare = hardware.gpus - placement.set_aside - placement.gpus(learner)
            if idle := _left_idle(spare, placement, generator):
                advice = f"see {'--batch-size' if graph.is_supervised else '--generators'} and --learners"
                progress.warn(f"{idle} of Ray's {hardware.gpus} GPUs will be idle; {advice}")
            if shape and not graph.is_supervised:
                breakdown = Breakdown(placement, generator, learner, shape, left, batch)
                if risk := breakdown.risk():
                    progress.warn(risk)
            return placement
        except TooFewGpus as error:
            if time.monotonic() >= deadline:
                raise
            if said != (said := str(error)):
                progress.warn(f"waiting up to {seconds:g} s for more nodes: {error}")
        nodes.wait_for_gpus(*_least_bundles(graph), hardware.gpus, deadline)


def _least_bundles(graph: Graph) -> tuple[list[int], list[int]]:
    """The GPUs of each rank, stage and model, and of each engine, that the settings need for a start."""
    generator = graph.the(Generator)
    others: list[Map | Model] = [*graph.all(Map), *graph.all(Model)]
    whole = [gpus for each in others if (gpus := int(each.gpus or 0)) for _ in range(each.replicas)]
    engines = [generator.options.get("tensor_parallel_size", 1)] * (generator.replicas or 1)
    return [1] * (graph.the(Learner).ranks or 1) + whole, [] if graph.is_supervised else engines


def _left_idle(spare: int, placement: Placement, generator: Generator) -> int:
    """Of the GPUs that the start does not need, those that no further engine will take."""
    if not generator.max_replicas or not placement.generator_gpus or not can_add_engines(placement):
        return spare
    each = int(placement.generator_gpus)
    return spare - each * min(generator.max_replicas - placement.generators, spare // each)


def _disk_needs(learner: Learner, shape: ModelShape | None) -> DiskNeeds:
    """A checkpoint holds each trained weight and its two moments, in fp32."""
    if not shape or learner.trainer:
        return DiskNeeds()
    trained = shape.adapter_parameters or shape.parameters - frozen_parameters(shape, learner)
    exported = trained if learner.lora and not learner.lora.merge else shape.parameters
    width = 4 if learner.export_dtype == "float32" else 2
    most = learner.keep_exports and learner.keep_exports + 1  # a new one is written before an old one goes
    best = (learner.keep_checkpoints + 2) * learner.keep_best  # for each checkpoint, now, and in evaluation
    return DiskNeeds(12 * trained, width * exported, most, best)


async def _until_stopped(supervisor: Supervisor, progress: Progress, began: float) -> int:
    """Returns the exit code, which says what stopped the run."""
    loop, codes = asyncio.get_running_loop(), []

    def stop(code: int, text: str) -> None:
        codes.append(code)
        supervisor.stop.set()
        progress.warn(text)

    async def stop_at_time_limit() -> None:
        while time.monotonic() - began < supervisor.stop_times.stop_at:  # noqa: ASYNC110
            await asyncio.sleep(1)
        stop(OUT_OF_TIME, "saving and stopping, to keep within the time limit")
        await asyncio.Future()

    def stop_at_signal(number: int) -> None:
        stop(128 + number, "saving and stopping; press Ctrl-C again to quit at once")

    with (
        signals.on_stop_signal(stop_at_signal),
        signals.handled(lambda _: loop.call_soon_threadsafe(supervisor.requests.save.set), signals.SAVE),
    ):
        await first_completed(supervisor.run(), stop_at_time_limit())
    return codes[0] if codes else 0
