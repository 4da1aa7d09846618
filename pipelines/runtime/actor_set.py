"""From a graph and a placement to the actors that play it."""

import itertools
import math
import sys
from typing import Any

from msgspec import Struct, structs

from asyncrl.actors import Broadcaster, Buffer, Generator, Learner, Map
from asyncrl.actors.broadcaster import BroadcasterActor
from asyncrl.actors.buffer import BufferActor
from asyncrl.actors.generator import GeneratorActor
from asyncrl.actors.learner import LearnerActor
from asyncrl.actors.peers import Peers, Route
from asyncrl.actors.stage import StageActor
from asyncrl.config.graph import Graph
from asyncrl.config.job import Job
from asyncrl.config.learner import rewards_needed
from asyncrl.config.node import Node
from asyncrl.data import Source
from asyncrl.data.sources import RowIterator, iterators_of
from asyncrl.pipelines.cluster.host import ActorSpec, Host
from asyncrl.pipelines.cluster.placement import Placement
from asyncrl.scheduling.ledger import Rules
from asyncrl.scheduling.row_sampler import SourceRows, count_rows
from asyncrl.scheduling.scheduler import SchedulerConfig
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.run_folder import RunFolder

LeftOut = dict[str, frozenset[int]]  # rows, by the name of their source or evaluation


class Plan(Struct, frozen=True):
    graph: Graph
    job: Job
    placement: Placement
    folder: RunFolder
    left_out: LeftOut = {}

    @property
    def steps(self) -> int | None:
        return planned_steps(self.graph.the(Buffer), self.job, self.left_out)


class ActorSet:
    """The actors of one attempt at a run, by name."""

    def __init__(self, plan: Plan, host: Host, checkpoint: Checkpoint | None = None) -> None:
        self._plan, self._host, self._checkpoint = plan, host, checkpoint
        self.iterators = iterators_of(plan.graph.the(Buffer).sources)
        self._generator_ids = itertools.count()
        self._spawned: list[Any] = []
        self.specs = self._specs()
        self.actors: dict[str, Any] = {name: self._spawn(spec) for name, spec in self.specs.items()}
        self.buffer: BufferActor = self._replicas(plan.graph.the(Buffer))[0]
        self.leader: LearnerActor = self._replicas(plan.graph.the(Learner))[0]

    def peers(self, name: str) -> Peers:
        """The graph's edges become the actor's routes."""
        graph = self._plan.graph
        edges = graph.routes(self.specs[name].node)
        return Peers(
            buffer=self.buffer,
            broadcaster=self._replicas(graph.the(Broadcaster))[0],
            learners=self._replicas(graph.the(Learner)),
            generators={
                r.generator: self.actors[n] for n, r in self.specs.items() if r.generator is not None
            },
            routes=[Route(edge.when, self._replicas(edge.target.node)) for edge in edges],
            name=graph.names[self.specs[name].node],
        )

    def spawn_replacement(self, name: str) -> tuple[ActorSpec, Any]:
        """A new actor for this part. It takes the part once it is entered in `roles` and `actors`."""
        spec = self.specs[name] if self.specs[name].generator is None else self._generator()
        return spec, self._spawn(spec)

    def kill(self, actor: Any) -> None:
        self._spawned.remove(actor)
        self._host.kill(actor)

    def dismiss(self) -> None:
        while self._spawned:
            self.kill(self._spawned[-1])

    def _spawn(self, spec: ActorSpec) -> Any:
        self._spawned.append(actor := self._host.spawn(spec))
        return actor

    def _replicas(self, node: Node) -> list[Any]:
        return [self.actors[name] for name, spec in self.specs.items() if spec.node is node]

    def _specs(self) -> dict[str, ActorSpec]:
        graph, placement = self._plan.graph, self._plan.placement
        buffer, broadcaster = graph.the(Buffer), graph.the(Broadcaster)
        # vLLM reads an adapter from the host, and a GPU on which they take turns has no room for a copy.
        by_host = graph.the(Learner).lora or placement.takes_turns
        sending = Broadcaster("object_store") if by_host else broadcaster
        replicas = [
            *(
                [ActorSpec(stage, StageActor, (stage,), stage.gpus)] * stage.replicas
                for stage in graph.all(Map)
            ),
            [self._rank(rank) for rank in range(graph.the(Learner).ranks)],
            [self._generator() for _ in range(placement.generators)],
            [ActorSpec(buffer, BufferActor, (self._work(), self._plan.folder, self._checkpoint))],
            [ActorSpec(broadcaster, BroadcasterActor, (sending,))],
        ]
        return {
            graph.names[spec.node] + (f"[{index}]" if len(specs) > 1 else ""): spec
            for specs in replicas
            for index, spec in enumerate(specs)
        }

    def _work(self) -> SchedulerConfig:
        buffer, job = self._plan.graph.the(Buffer), self._plan.job
        return SchedulerConfig(
            sources=[_source_rows(source, self._plan.left_out) for source in buffer.sources],
            shuffle=buffer.shuffle,
            epochs=job.epochs,
            seed=job.seed,
            rules=resolve_rules(buffer, job.steps, takes_turns=self._plan.placement.takes_turns),
            group_size=buffer.group_size,
            sampling=buffer.sampling,
            evaluations=[structs.replace(each, env=None) for each in buffer.evaluations],
            left_out=self._plan.left_out,
            filter_flat=buffer.filter_flat,
            max_error_rate=buffer.max_error_rate,
            rewards_needed=rewards_needed(self._plan.graph.the(Learner)),
            patience=buffer.patience or max(100, 10 * buffer.groups_per_step),
            generators=self._plan.placement.generators,
        )

    def _generator(self) -> ActorSpec:
        generator, placement = self._plan.graph.the(Generator), self._plan.placement
        settings = placement.engine_settings(generator, self._plan.graph.the(Learner))
        node = (
            generator if callable(generator.engine) else structs.replace(generator, engine=placement.engine)
        )
        number = next(self._generator_ids)
        envs = {task.name: task.env for task in self._plan.graph.tasks()}
        return ActorSpec(
            generator, GeneratorActor, (number, node, settings, envs), placement.generator_gpus, number
        )

    def _rank(self, rank: int) -> ActorSpec:
        learner, placement = self._plan.graph.the(Learner), self._plan.placement
        settings = placement.trainer_settings(learner, rank, self._plan.job.seed)
        arguments = (learner, settings, self._plan.folder, self._checkpoint, self._plan.steps)
        return ActorSpec(learner, LearnerActor, arguments, placement.learner_gpus)


def _source_rows(source: Source, left_out: LeftOut) -> SourceRows:
    if isinstance(iterator := source.rows, RowIterator):
        return SourceRows(source.name, iterator.rows, source.weight, growing=True, ended=iterator.ended)
    return SourceRows(source.name, source.rows, source.weight, left_out.get(source.name, frozenset()))


def planned_steps(buffer: Buffer, job: Job, left_out: LeftOut) -> int | None:
    """If no group is lost. None if only an iterator's end would tell."""
    if job.epochs is None or iterators_of(buffer.sources):
        return job.steps
    sources = [_source_rows(source, left_out) for source in buffer.sources]
    return min(math.ceil(count_rows(sources, job.epochs) / buffer.groups_per_step), job.steps or sys.maxsize)


def resolve_rules(buffer: Buffer, steps: int | None, *, takes_turns: bool = False) -> Rules:
    # Running ahead by the whole bound would pin the usual lag at it, and leave a slow group no slack.
    run_ahead = (buffer.max_staleness + 1) // 2 if buffer.run_ahead is None else buffer.run_ahead
    run_ahead = 0 if takes_turns else run_ahead  # so no episode is under way while the engine sleeps
    return Rules(
        buffer.groups_per_step, buffer.max_staleness, run_ahead, buffer.on_stale, buffer.retries, steps
    )
