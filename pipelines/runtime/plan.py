"""What a run is to do, once its graph has been checked and placed."""

import math
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any, get_args

from msgspec import Struct

from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.config.graph import Graph
from asyncrl.config.job import Job
from asyncrl.data import Source
from asyncrl.data.sources import RowIterator
from asyncrl.pipelines.cluster.placement import Placement
from asyncrl.scheduling.ledger import Rules
from asyncrl.scheduling.row_sampler import SourceRows, count_rows
from asyncrl.storage.disk import DiskNeeds
from asyncrl.storage.run_folder import RunFolder
from asyncrl.types import Outcome
from asyncrl.weights.transport import Transport, resolve_transport

LeftOut = dict[str, frozenset[int]]  # rows, by the name of their source or evaluation


class Plan(Struct, frozen=True):
    graph: Graph
    job: Job
    placement: Placement
    folder: RunFolder
    left_out: LeftOut = {}
    disk: DiskNeeds = DiskNeeds()

    @property
    def steps(self) -> int | None:
        """The planned length of the run, given the steps that are already in the log."""
        last = deque(self.folder.lines("metrics"), maxlen=1)
        if last and last[0]["step"] in self.folder.starts_on_other_data():  # its counts are of other rows
            last[0] = {"step": last[0]["step"]}
        return planned_steps(self.graph.the(Buffer), self.job, self.left_out, *last)

    @property
    def max_generators(self) -> int:
        asked = self.graph.the(Generator).max_replicas if can_add_engines(self.placement) else None
        return max(self.placement.generators, asked or 0)

    @property
    def transport(self) -> Transport:
        asked, lora = self.graph.the(Broadcaster).transport, self.graph.the(Learner).lora
        colocated = 0 < self.placement.learner_gpus < 1 and self.placement.engine != "custom"
        return resolve_transport(asked, lora, self.placement.takes_turns, colocated)


def can_add_engines(placement: Placement) -> bool:
    """Engines that share the learner's GPU have divided its memory, so no more can join them."""
    return not (placement.takes_turns or 0 < placement.generator_gpus < 1)


def planned_steps(buffer: Buffer, job: Job, left_out: LeftOut, last: Mapping[str, Any] = {}) -> int | None:
    """The run's length if no group is lost after the `last` step, or None if that depends on an iterator."""
    rows = count_rows([source_rows(source, left_out) for source in buffer.sources], job.epochs)
    if rows is None:
        return job.steps
    left = rows - sum(last.get(f"groups_{outcome}", 0) for outcome in get_args(Outcome))
    left -= last.get("rows_skipped", 0)
    steps: int = last.get("step", 0) + math.ceil(left / buffer.groups_per_step)
    return min(steps, job.steps or sys.maxsize)


def resolve_rules(buffer: Buffer, steps: int | None, *, takes_turns: bool = False) -> Rules:
    # Running ahead by the whole bound would pin the usual lag at it, and leave a slow group no slack.
    run_ahead = (buffer.max_staleness + 1) // 2 if buffer.run_ahead is None else buffer.run_ahead
    run_ahead = 0 if takes_turns else run_ahead  # so no episode runs while the engine sleeps
    bound = buffer.max_staleness
    return Rules(buffer.groups_per_step, bound, run_ahead, buffer.on_stale, buffer.retries, steps)


def source_rows(source: Source, left_out: LeftOut) -> SourceRows:
    if isinstance(iterator := source.rows, RowIterator):
        return SourceRows(source.name, iterator.rows, source.weight, growing=True, ended=iterator.ended)
    return SourceRows(source.name, source.rows, source.weight, left_out.get(source.name, frozenset()))
