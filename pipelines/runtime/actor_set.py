"""Creates the actors for a graph, and connects them."""

import asyncio
import itertools
from typing import Any

from msgspec import structs

from asyncrl.actors import Broadcaster, Buffer, Generator, Learner, Map, Model
from asyncrl.actors.broadcaster import BroadcasterActor
from asyncrl.actors.buffer import BufferActor
from asyncrl.actors.generator import GeneratorActor
from asyncrl.actors.learner import LearnerActor
from asyncrl.actors.model import ModelActor
from asyncrl.actors.peers import Peers, Route
from asyncrl.actors.stage import StageActor
from asyncrl.actors.tokenizer import TokenizerActor
from asyncrl.config.learner import rewards_needed
from asyncrl.config.node import Node
from asyncrl.data import Source
from asyncrl.data.sources import iterators_of
from asyncrl.pipelines.cluster.host import ActorSpec
from asyncrl.pipelines.cluster.placement import Share
from asyncrl.pipelines.runtime.actor_pool import ActorPool
from asyncrl.pipelines.runtime.plan import Plan, resolve_rules, source_rows
from asyncrl.scheduling.scheduler import SchedulerConfig
from asyncrl.storage.checkpoints import Checkpoint


class ActorSet:
    """The actors of one attempt at a run, by name. All but the generators are spawned at once."""

    def __init__(self, plan: Plan, pool: ActorPool, checkpoint: Checkpoint | None = None) -> None:
        self._plan, self.pool, self._checkpoint = plan, pool, checkpoint
        self.iterators = iterators_of(plan.graph.the(Buffer).sources)
        self._generator_ids = itertools.count()
        self.specs = self._specs()
        self.generator_names = [name for name, spec in self.specs.items() if spec.generator is not None]
        self.first_generators = plan.placement.generators
        self.working: set[str] = set()  # the generators that have started, and have not failed
        self.actors: dict[str, Any] = {n: pool.spawn(s) for n, s in self.specs.items() if s.generator is None}
        self.buffer: BufferActor = self._replicas(plan.graph.the(Buffer))[0]
        self.leader: LearnerActor = self._replicas(plan.graph.the(Learner))[0]
        self.broadcaster: BroadcasterActor = self._replicas(plan.graph.the(Broadcaster))[0]
        self._rewiring = asyncio.Lock()  # so that no actor gets older peers after newer ones

    @property
    def generators(self) -> dict[int, GeneratorActor]:
        """Those that are working, by id."""
        return {self.number(name): self.actors[name] for name in self.generator_names if name in self.working}

    def number(self, name: str) -> int:
        number = self.specs[name].generator
        assert number is not None
        return number

    def node_name(self, name: str) -> str:
        return self._plan.graph.names[self.specs[name].node]

    def peers(self, name: str) -> Peers:
        """The graph's edges become the actor's routes."""
        graph, spec = self._plan.graph, self.specs[name]
        return Peers(
            buffer=self.buffer,
            broadcaster=self.broadcaster,
            learners=self._replicas(graph.the(Learner)),
            # Generators and stages call no generator, and Ray's cost for each handle would be quadratic.
            generators={} if spec.replaceable else self.generators,
            routes=[Route(edge.when, self._replicas(edge.target.node)) for edge in graph.routes(spec.node)],
            name=self.node_name(name),
            models={each._key: self._replicas(each) for each in graph.all(Model) if spec.replaceable},
        )

    def peers_of(self, actor: Any) -> Peers:
        return self.peers(next(name for name, each in self.actors.items() if each is actor))

    async def rewire(self, *actors: Any) -> None:
        """Gives them their current peers. One that misses this has died, and is handled for that."""
        async with self._rewiring:
            calls = (each.rewire(self.peers(name)) for name, each in self.actors.items() if each in actors)
            await asyncio.gather(*calls, return_exceptions=True)

    def spawn_generator(self, name: str) -> Any:
        """A replacement keeps the name, and gets a new id."""
        if name in self.actors:
            self.specs[name] = self._generator()
        self.actors[name] = self.pool.spawn(self.specs[name])
        return self.actors[name]

    def _replicas(self, node: Node) -> list[Any]:
        return [self.actors[name] for name, spec in self.specs.items() if spec.node is node]

    def _specs(self) -> dict[str, ActorSpec]:
        plan, graph = self._plan, self._plan.graph
        replicas = [
            *map(self._stage_or_model, graph.all(Map)),
            *map(self._stage_or_model, graph.all(Model)),
            [self._rank(rank) for rank in range(plan.placement.ranks(graph.the(Learner)))],
            [self._generator() for _ in range(plan.max_generators)],
            [
                ActorSpec(
                    graph.the(Buffer), BufferActor, (_scheduler_config(plan), plan.folder, self._checkpoint)
                )
            ],
            [ActorSpec(graph.the(Broadcaster), BroadcasterActor, (plan.transport,))],
        ]
        return {
            graph.names[spec.node] + (f"[{index}]" if len(specs) > 1 else ""): spec
            for specs in replicas
            for index, spec in enumerate(specs)
        }

    def _stage_or_model(self, node: Map | Model) -> list[ActorSpec]:
        graph, placement = self._plan.graph, self._plan.placement
        share = placement.shares.get(graph.names[node], Share())
        if isinstance(node, Model):
            policy = structs.replace(graph.the(Generator), env=None)
            spec = ActorSpec(node, ModelActor, (placement.model_settings(node, share), policy), share.gpus)
        else:
            spec = ActorSpec(node, StageActor, (node,), share.gpus)
        return [structs.replace(spec, shared_gpu=n) for n in share.shared_gpus or [None] * node.replicas]

    def _generator(self) -> ActorSpec:
        graph, placement = self._plan.graph, self._plan.placement
        generator, number = graph.the(Generator), next(self._generator_ids)
        settings = placement.engine_settings(generator, graph.the(Learner))
        arguments = (settings, number, {task.name: task.env for task in graph.tasks()})
        kind = TokenizerActor if graph.is_supervised else GeneratorActor
        return ActorSpec(generator, kind, arguments, placement.generator_gpus, number)

    def _rank(self, rank: int) -> ActorSpec:
        plan, graph = self._plan, self._plan.graph
        learner, uses_ipc = graph.the(Learner), plan.transport == "ipc"
        settings = plan.placement.trainer_settings(learner, rank, plan.job.seed)
        settings = structs.replace(settings, uses_ipc=uses_ipc, is_supervised=graph.is_supervised)
        if (generator := graph.the(Generator)).images:
            settings = structs.replace(settings, image_options=generator.image_options)
        arguments = (settings, plan.folder, self._checkpoint, plan.job.steps)
        return ActorSpec(learner, LearnerActor, arguments, plan.placement.learner_gpus)


def _scheduler_config(plan: Plan) -> SchedulerConfig:
    # Iterators and environments must not be sent to the buffer's process, so its spec has a dummy source.
    buffer = plan.graph.the(Buffer)
    evaluations = [structs.replace(each, env=None) for each in buffer.evaluations]
    return SchedulerConfig(
        spec=structs.replace(buffer, rows=Source([{}], buffer.sources[0].name), evaluations=evaluations),
        job=plan.job,
        sources=[source_rows(source, plan.left_out) for source in buffer.sources],
        rules=resolve_rules(buffer, plan.job.steps, takes_turns=plan.placement.takes_turns),
        left_out=plan.left_out,
        rewards_needed=rewards_needed(plan.graph.the(Learner)),
        is_supervised=plan.graph.is_supervised,
    )
