"""A checked graph, put on Ray and driven to its end."""

import asyncio
import time
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import uvloop

from asyncrl.actors import Broadcaster, Buffer, Generator, Learner, Map, remote
from asyncrl.errors import require
from asyncrl.pipelines import cluster
from asyncrl.pipelines.cast import Job, Role, assemble
from asyncrl.pipelines.driver import Driver
from asyncrl.pipelines.graph import Graph
from asyncrl.pipelines.hub import ModelShape
from asyncrl.pipelines.placement import Placement, place
from asyncrl.pipelines.progress import Progress
from asyncrl.runfolder import RunFolder, describe


def launch(
    graph: Graph,
    job: Job,
    shape: ModelShape | None,
    folder: RunFolder,
    settings: dict[str, Any],
    address: str | None,
    progress: Progress,
) -> None:
    began = time.monotonic()
    with cluster.connect(address), ExitStack() as cleanup:
        learner = graph.the(Learner)
        stage_gpus = sum(stage.gpus * stage.replicas for stage in graph.all(Map))
        placement = place(graph.the(Generator), learner, stage_gpus, shape, cluster.survey())
        _check_transport(graph.the(Broadcaster), placement)
        progress.say(f"starting {learner.model}: {_summary(placement, learner.ranks)}")

        def spawn(role: Role) -> Any:
            # The buffer writes the logs, so it runs where the user will look for them.
            proxy = remote.spawn(
                role.kind, role.arguments, gpus=role.gpus, here=isinstance(role.node, Buffer)
            )
            cleanup.callback(remote.kill, proxy)
            return proxy

        def on_ready() -> None:
            # Only now, so that a run which fails to start leaves the folder free for the next try.
            folder.create(settings | {"placement": describe(placement)})
            progress.say(f"ready after {time.monotonic() - began:.0f} s; writing to {folder.path}")

        _run(Driver(assemble(graph, job, placement, folder, spawn)).drive(on_ready, progress.show))
    progress.say(f"done; the model is in {folder.model}")


def _check_transport(broadcaster: Broadcaster, placement: Placement) -> None:
    shared = 0 < placement.learner_gpus < 1
    require(broadcaster.transport != "ipc" or shared, "the transport 'ipc' needs all models on one GPU")
    require(
        broadcaster.transport != "collective" or not shared, "the transport 'collective' needs separate GPUs"
    )


def _summary(placement: Placement, ranks: int) -> str:
    where = (
        "the CPU"
        if not placement.learner_gpus
        else "one GPU"
        if placement.learner_gpus < 1
        else "their own GPUs"
    )
    engines = f"{placement.generators} {placement.engine} engine{'s' * (placement.generators > 1)}"
    return f"{engines} and {ranks} learner rank{'s' * (ranks > 1)} on {where}"


def _run(main: Coroutine[Any, Any, None]) -> None:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a notebook has a loop of its own in this thread
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(uvloop.run, main).result()
    return uvloop.run(main)
