"""Places a checked graph on Ray, and runs it to its end."""

import math
import signal
import time
from typing import Any

import msgspec

from asyncrl.actors import Buffer, Generator, Learner, Map
from asyncrl.config.graph import Graph
from asyncrl.config.job import Job
from asyncrl.models.hub import ModelShape
from asyncrl.monitoring.progress import Progress
from asyncrl.pipelines.cluster import ray_cluster
from asyncrl.pipelines.cluster.actor_logs import actor_logs
from asyncrl.pipelines.cluster.placement import Placement, TooFewGpus, place
from asyncrl.pipelines.runtime.actor_set import LeftOut, Plan
from asyncrl.pipelines.runtime.supervisor import Supervisor
from asyncrl.storage.run_folder import RunFolder
from asyncrl.utils.event_loop import run_to_end
from asyncrl.utils.signals import on_stop_signal

USUAL_PROMPT = 512  # tokens


def launch(
    graph: Graph,
    job: Job,
    shape: ModelShape | None,
    left_out: LeftOut,
    folder: RunFolder,
    record: dict[str, Any],
    address: str | None,
    progress: Progress,
) -> None:
    progress.phase("starting Ray")
    with progress.watching(), ray_cluster.connect(address) as can_grow, actor_logs(folder):
        progress.phase("finding room for the models")
        placement = _wait_for_placement(graph, shape, job.node_timeout if can_grow else 0, progress)
        learner = graph.the(Learner)
        progress.say(f"starting {learner.model}: {placement.summary(learner.ranks)}")
        record["settings"]["placement"] = msgspec.to_builtins(placement)
        if placement.takes_turns:
            record["settings"]["nodes"][graph.names[graph.the(Buffer)]]["run_ahead"] = 0
        with ray_cluster.host(learner.ranks * int(placement.learner_gpus), job.stall_timeout) as host:
            supervisor = Supervisor(Plan(graph, job, placement, folder, left_out), host, record, progress)
            stopped_by = run_to_end(_until_signalled(supervisor, progress))
    if stopped_by:
        progress.say(f"stopped; to go on, run the same command with --out {folder.path}")
        raise KeyboardInterrupt if stopped_by == signal.SIGINT else SystemExit(128 + stopped_by)
    progress.say(f"done; the model is in {folder.model}")


def _wait_for_placement(
    graph: Graph, shape: ModelShape | None, seconds: float, progress: Progress
) -> Placement:
    """Polls, since Ray has no event for a node that joins."""
    stage_gpus = sum(stage.gpus * stage.replicas for stage in graph.all(Map))
    generator, learner = graph.the(Generator), graph.the(Learner)
    buffer = graph.the(Buffer)
    completion = generator.limits.tokens or buffer.sampling.max_new_tokens
    longest = (buffer.max_prompt_tokens or USUAL_PROMPT) + completion
    deadline, said = time.monotonic() + seconds, ""
    while True:
        try:
            hardware = ray_cluster.survey()
            if seconds and generator.engine == "vllm" and not hardware.gpus:
                raise TooFewGpus({"vLLM and the learner": 1}, 0)
            placement = place(generator, learner, stage_gpus, shape, hardware, longest)
            used = placement.generators * placement.generator_gpus + learner.ranks * placement.learner_gpus
            if idle := hardware.gpus - stage_gpus - math.ceil(used):
                advice = "see --generators and --learners"
                progress.warn(f"{idle} of Ray's {hardware.gpus} GPUs will be idle; {advice}")
            return placement
        except TooFewGpus as error:
            if time.monotonic() >= deadline:
                raise
            if said != (said := str(error)):
                progress.warn(f"waiting up to {seconds:g} s for more nodes: {error}")
        time.sleep(1)


async def _until_signalled(supervisor: Supervisor, progress: Progress) -> int | None:
    """Returns the signal that stopped the run, if one did."""
    received: list[int] = []

    def stop(number: int) -> None:
        received.append(number)
        progress.warn("saving and stopping; press Ctrl-C again to quit at once")
        supervisor.stop.set()

    with on_stop_signal(stop):
        await supervisor.run()
    return received[0] if received else None
