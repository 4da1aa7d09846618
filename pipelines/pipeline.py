"""The public face of a graph: compose it, check it, run it."""

import itertools
import json
import secrets
import time
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct

from asyncrl.actors import Buffer, Generator, Learner
from asyncrl.actors.base import Node, Port
from asyncrl.data import fingerprint
from asyncrl.describe import describe
from asyncrl.errors import ConfigError, require, require_count, require_positive
from asyncrl.pipelines.cast import Job, resolve_rules, rewards_needed
from asyncrl.pipelines.graph import Condition, Graph
from asyncrl.pipelines.hub import ModelShape, fingerprint_model, read_shape
from asyncrl.pipelines.placement import require_vllm
from asyncrl.pipelines.progress import Progress
from asyncrl.pipelines.supervisor import is_finished
from asyncrl.runfolder import RunFolder

N = TypeVar("N", bound=Node)


class Result(Struct, frozen=True):
    """A finished run. A dry run's has no metrics, and its folder is not made."""

    out: Path
    metrics: list[dict[str, Any]]
    evals: list[dict[str, Any]]

    @property
    def model(self) -> Path:
        return RunFolder(self.out).model


class Pipeline:
    """A graph of one Generator, Buffer, Learner and Broadcaster, with any stages before the buffer."""

    def __init__(self) -> None:
        self._graph = Graph()

    def add(self, node: N) -> N:
        self._graph.add(node)
        return node

    def connect(self, source: Node | Port, target: Node | Port, *, when: Condition | None = None) -> None:
        """Add an edge. A group takes the first edge whose `when` holds, or else the one that has none."""
        self._graph.connect(source, target, when)

    def chain(self, *ends: Node | Port) -> None:
        """Connect each to the next."""
        for source, target in itertools.pairwise(ends):
            self.connect(source, target)

    def run(
        self,
        *,
        steps: int | None = None,
        epochs: int | None = None,
        seed: int = 0,
        out: str | Path | None = None,
        address: str | None = None,
        max_restarts: int = 5,
        stall_timeout: float = 3600,
        node_timeout: float = 900,
        dry_run: bool = False,
        quiet: bool = False,
    ) -> Result:
        """Train until `steps` or `epochs`, whichever comes first; with neither, for one epoch.

        If `out` holds this same run, it goes on from its last checkpoint.
        Raises ConfigError if a setting is wrong, and RunError if the run breaks.
        """
        require_count(1, steps=steps, epochs=epochs)
        require_count(0, seed=seed, max_restarts=max_restarts)
        require_positive(stall_timeout=stall_timeout)
        require_positive(or_zero=True, node_timeout=node_timeout)
        job = Job(steps, epochs or (None if steps else 1), seed, max_restarts, stall_timeout, node_timeout)
        folder = RunFolder(out or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
        shape = _check(self._graph)
        record = {"identity": _identity(self._graph, job), "settings": _settings(self._graph, job)}
        stored = folder.stored(record["identity"])
        progress = Progress(steps, quiet=quiet)
        if dry_run:
            progress.say(json.dumps(record["settings"], indent=2))
            return Result(folder.path, [], [])

        if is_finished(stored, job):
            progress.say(f"this run has finished already; the model is in {folder.model}")
        else:
            from asyncrl.pipelines.launch import launch  # Ray is slow to import

            with folder.locked():
                launch(self._graph, job, shape, folder, record, address, progress)
        return Result(folder.path, folder.read("metrics"), folder.read("evals"))


def _check(graph: Graph) -> ModelShape | None:
    """Everything that can be known before Ray starts. Gives the model's shape, unless it is scripted."""
    graph.check()
    generator, buffer, learner = graph.the(Generator), graph.the(Buffer), graph.the(Learner)
    require(
        generator.model == learner.model,
        f"the generator samples {generator.model}, but the learner trains {learner.model}",
    )
    require(
        buffer.group_size >= rewards_needed(learner),
        "a group of one cannot train: the advantage compares samples, so group_size must be 2 or more",
    )
    if check_row := getattr(generator.env, "check", None):
        for source, rows in [(buffer.source, buffer.rows), *((e.name, e.rows) for e in buffer.evaluations)]:
            for number, row in enumerate(rows):
                try:
                    check_row(row)
                except ValueError as error:
                    raise ConfigError(f"{source}, row {number}: {error}") from None
    if generator.engine == "vllm":
        require_vllm()
    if callable(generator.engine) and learner.trainer:
        return None
    return read_shape(learner.model, learner.options)


def _settings(graph: Graph, job: Job) -> dict[str, Any]:
    nodes = {name: describe(node) for node, name in graph.names.items()}
    buffer = graph.the(Buffer)
    nodes[graph.names[buffer]]["run_ahead"] = resolve_rules(buffer, job.steps).run_ahead
    return {**describe(job), "nodes": nodes, "edges": graph.arrows()}


def _identity(graph: Graph, job: Job) -> dict[str, Any]:
    """What a resume may not change: the model, and what fixes the order of the rows."""
    buffer, learner = graph.the(Buffer), graph.the(Learner)
    return {
        "model": fingerprint_model(learner.model, learner.options),
        "data": f"{buffer.source}: {fingerprint(buffer.rows)}",
        "order": f"shuffled by seed {job.seed}" if buffer.shuffle else "not shuffled",
    }
