"""Pipeline: composes a graph, checks it and runs it."""

import itertools
import json
import secrets
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct

from asyncrl.actors import Learner, Model
from asyncrl.config.graph import Condition, Graph
from asyncrl.config.job import BestMode, Job, OnCollapse
from asyncrl.config.node import Node, Port
from asyncrl.errors import ConfigError
from asyncrl.monitoring.loggers import Logger, check_loggers
from asyncrl.monitoring.progress import Progress
from asyncrl.pipelines import preflight, row_checks, supervised
from asyncrl.pipelines.branching import Branch, find_parent
from asyncrl.pipelines.ending import describe_end, has_ended
from asyncrl.pipelines.record import make_record, require_same_settings, run_identity
from asyncrl.pipelines.starting_model import resolve_model
from asyncrl.storage.run_folder import RunFolder

N = TypeVar("N", bound=Node)
_DEFAULT = Job()


class Result(Struct, frozen=True):
    """A finished run. A dry run's has no metrics, and its folder is not made."""

    out: Path
    metrics: list[dict[str, Any]]
    evals: list[dict[str, Any]]

    @property
    def model(self) -> Path:
        return RunFolder(self.out).model

    @property
    def best(self) -> Path:
        """With `keep_best`, the model that had the best evaluation."""
        return RunFolder(self.out).best.path


class Pipeline:
    """A graph of one Generator, Buffer, Learner and Broadcaster, with any stages before the buffer.

    A Buffer and a Learner alone train on the conversations in the rows.
    """

    def __init__(self) -> None:
        self._graph = Graph()
        self._config: str | None = None  # the text of config.toml, if the run comes from flags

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
        seed: int = _DEFAULT.seed,
        out: str | Path | None = None,
        address: str | None = None,
        max_restarts: int = _DEFAULT.max_restarts,
        stall_timeout: float = _DEFAULT.stall_timeout,
        node_timeout: float = _DEFAULT.node_timeout,
        dry_run: bool = False,
        quiet: bool = False,
        loggers: Sequence[Logger] = (),
        restart_window: float = _DEFAULT.restart_window,
        freeze_timeout: float = _DEFAULT.freeze_timeout,
        stop_timeout: float = _DEFAULT.stop_timeout,
        time_limit: float | None = None,
        on_collapse: OnCollapse = _DEFAULT.on_collapse,
        early_stopping: int | None = None,
        best_metric: str | None = None,
        best_mode: BestMode | None = None,
        branch_from: str | Path | None = None,
    ) -> Result:
        """Train until `steps` or `epochs`, whichever comes first; with neither, for one epoch.

        If `out` holds this same run, it resumes from its last checkpoint. Otherwise it starts from the
        model or, with `branch_from`, from that checkpoint of another run.
        Raises ConfigError if a setting is wrong, and RunError if the run breaks.
        """
        began = time.monotonic()
        limits = restart_window, freeze_timeout, stop_timeout, time_limit
        ranking = early_stopping, best_metric, best_mode
        job = Job(
            steps, epochs, seed, max_restarts, stall_timeout, node_timeout, *limits, on_collapse, *ranking
        )
        out = out or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        folder = RunFolder(out, self._config)
        progress = _progress(steps, quiet, loggers)
        progress.phase("checking the settings, rows and rewards")
        preflight.check_wiring(graph := supervised.complete(self._graph))
        graph = resolve_model(graph)
        preflight.check_job(graph, job)
        if graph.the(Learner).keep_best:
            folder.best.check_own()
        parent = find_parent(branch_from, folder)
        preflight.keep_expert_adapters(graph, parent.folder if parent else folder)
        shape = preflight.check_model(graph)
        graph = preflight.decide_on_images(graph, shape)
        shapes = preflight.check_frozen_models(graph)
        if dry_run and not address:
            preflight.check_vllm(graph)
        left_out = row_checks.check_rows(graph, shape, progress)
        record = make_record(graph, job, left_out)
        try:
            stored = folder.stored(record["identity"]) or {}
        except ConfigError as error:
            try:  # a run from the first release keeps the identity that it has
                left_out = row_checks.without_row_tools(graph, shape, left_out, progress)
                record["identity"] = run_identity(graph, job, left_out, as_first_release=True)
                stored = folder.stored(record["identity"]) or {}
            except ConfigError:
                raise error from None
        first_release = partial(run_identity, graph, job, left_out, as_first_release=True)
        branch = parent and Branch(parent, job, record["identity"], first_release)
        if finished := has_ended(stored, job):
            require_same_settings(folder, stored, record)
        if dry_run or not finished:
            preflight.try_envs(graph.tasks(), graph.all(Model))
            preflight.check_tool_calls(graph, progress)
        check_loggers(loggers)
        if dry_run:
            progress.say(json.dumps(record["settings"], indent=2))
            return Result(folder.path, [], [])

        if finished:
            progress.say(describe_end(folder, stored))
        else:
            from asyncrl.pipelines.launch import launch  # Ray is slow to import

            with folder.locked():
                if branch:
                    branch.start(graph, folder, progress)
                launch(graph, job, shape, left_out, folder, record, address, progress, began, shapes)
        return Result(folder.path, folder.read("metrics"), folder.read("evals"))


def _progress(steps: int | None, quiet: bool, loggers: Sequence[Logger]) -> Progress:
    if quiet or not (sys.stdout and sys.stdout.isatty()):
        return Progress(steps, quiet=quiet, loggers=loggers)
    from asyncrl.monitoring.live import on_terminal  # rich would slow --help down

    return on_terminal(steps, loggers)
