"""From a graph and a placement to the actors that play it."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct, structs

from asyncrl.actors import Broadcaster, Buffer, Generator, Learner, Map
from asyncrl.actors.base import Actor, Node, Peers, Route
from asyncrl.actors.broadcaster import BroadcasterActor
from asyncrl.actors.buffer import BufferActor
from asyncrl.actors.generator import GeneratorActor
from asyncrl.actors.learner import LearnerActor, objective
from asyncrl.actors.stage import StageActor
from asyncrl.desk import Work
from asyncrl.engines import EngineSettings
from asyncrl.ledger import Rules
from asyncrl.pipelines.graph import Graph
from asyncrl.pipelines.placement import Placement
from asyncrl.runfolder import RunFolder
from asyncrl.training import TrainerSettings


class Job(Struct, frozen=True):
    steps: int | None
    epochs: int | None
    seed: int


class Role(Struct, frozen=True):
    """An actor that is yet to be made."""

    node: Node
    kind: type[Actor]
    arguments: tuple[Any, ...]
    gpus: float = 0


class Cast(Struct, frozen=True):
    """The actors by name, each with the peers to start it with."""

    actors: dict[str, Actor]
    peers: dict[str, Peers]

    @property
    def buffer(self) -> BufferActor:
        return next(iter(self.peers.values())).buffer

    @property
    def leader(self) -> LearnerActor:
        return next(iter(self.peers.values())).learners[0]


def assemble(
    graph: Graph, job: Job, placement: Placement, folder: RunFolder, spawn: Callable[[Role], Any]
) -> Cast:
    """The graph's edges become each actor's routes."""
    replicas: dict[Node, list[Any]] = {node: [] for node in graph.names}
    for role in _roles(graph, job, placement, folder):
        replicas[role.node].append(spawn(role))
    shared = Peers(
        buffer=replicas[graph.the(Buffer)][0],
        broadcaster=replicas[graph.the(Broadcaster)][0],
        learners=replicas[graph.the(Learner)],
        generators=replicas[graph.the(Generator)],
    )
    cast = Cast({}, {})
    for node, actors in replicas.items():
        routes = [Route(edge.when, replicas[edge.target.node]) for edge in graph.routes(node)]
        for index, actor in enumerate(actors):
            name = graph.names[node] + (f"[{index}]" if len(actors) > 1 else "")
            cast.actors[name], cast.peers[name] = actor, structs.replace(shared, routes=routes)
    return cast


def rewards_needed(learner: Learner) -> int:
    advantage, loss = objective(learner)
    return 0 if "rewards" not in loss.needs else 2 if advantage.needs_group else 1


def resolve_rules(buffer: Buffer, steps: int | None) -> Rules:
    # Running ahead by the whole bound would pin the usual lag at it, and leave a slow group no slack.
    run_ahead = (buffer.max_staleness + 1) // 2 if buffer.run_ahead is None else buffer.run_ahead
    return Rules(
        buffer.groups_per_step, buffer.max_staleness, run_ahead, buffer.on_stale, buffer.retries, steps
    )


def _roles(graph: Graph, job: Job, placement: Placement, folder: RunFolder) -> list[Role]:
    generator, buffer, learner = graph.the(Generator), graph.the(Buffer), graph.the(Learner)
    work = Work(
        rows=buffer.rows,
        source=buffer.source,
        shuffle=buffer.shuffle,
        epochs=job.epochs,
        seed=job.seed,
        rules=resolve_rules(buffer, job.steps),
        group_size=buffer.group_size,
        sampling=buffer.sampling,
        evaluations=buffer.evaluations,
        rewards_needed=rewards_needed(learner),
        patience=buffer.patience or max(100, 10 * buffer.groups_per_step),
        generators=placement.generators,
    )
    engine = EngineSettings(
        model=generator.model,
        dtype=learner.dtype,
        gpu=placement.generator_gpus > 0,
        threads=placement.threads,
        cache_bytes=placement.cache_bytes,
        options=generator.options,
        template_options=generator.template_options,
    )
    trainer = TrainerSettings(
        model=learner.model,
        ranks=learner.ranks,
        dtype=learner.dtype,
        gpu=placement.learner_gpus > 0,
        threads=placement.threads,
        token_budget=placement.token_budget,
        compile=learner.compile,
        betas=learner.betas,
        weight_decay=learner.weight_decay,
        reference="reference_logprobs" in objective(learner)[1].needs,
        options=learner.options,
    )
    sampler = generator if callable(generator.engine) else structs.replace(generator, engine=placement.engine)
    ranks = [(learner, structs.replace(trainer, rank=n), str(folder.model)) for n in range(learner.ranks)]
    return [
        *(
            Role(stage, StageActor, (stage,), stage.gpus)
            for stage in graph.all(Map)
            for _ in range(stage.replicas)
        ),
        *(Role(learner, LearnerActor, arguments, placement.learner_gpus) for arguments in ranks),
        *(
            Role(generator, GeneratorActor, (index, sampler, engine), placement.generator_gpus)
            for index in range(placement.generators)
        ),
        Role(buffer, BufferActor, (work, folder)),
        Role(graph.the(Broadcaster), BroadcasterActor, (graph.the(Broadcaster),)),
    ]
