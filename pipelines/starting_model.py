"""Points a graph's nodes at what their model's name stands for: an adapter, or a run's final model."""

import copy
from collections.abc import Mapping

from msgspec import structs

from asyncrl.actors import Generator, Learner
from asyncrl.config.graph import Graph
from asyncrl.config.lora import StoredLora
from asyncrl.config.node import Node, Port
from asyncrl.models.adapters import base_options, on_its_base
from asyncrl.models.folders import final_model


def resolve_model(graph: Graph) -> Graph:
    """The user's nodes stay as they are. The generator keeps an adapter's folder, for its tokenizer."""
    generator, learner = graph.the(Generator), graph.the(Learner)
    if (resolved := on_its_base(learner)) is learner:
        return graph
    options = base_options(resolved.lora.folder) if isinstance(resolved.lora, StoredLora) else {}
    sampler = structs.replace(
        generator, model=final_model(generator.model), options=options | generator.options
    )
    return _replacing(graph, {generator: sampler, learner: resolved})


def describe_model(learner: Learner) -> str:
    if not isinstance(lora := learner.lora, StoredLora):
        return learner.model
    return f"{learner.model} with the adapter in {lora.folder} (rank {lora.rank}, alpha {lora.alpha:g})"


def _replacing(graph: Graph, nodes: Mapping[Node, Node]) -> Graph:
    def moved(port: Port) -> Port:
        return structs.replace(port, node=nodes.get(port.node, port.node))

    new = copy.copy(graph)
    new.names = {nodes.get(node, node): name for node, name in graph.names.items()}
    new.edges = [structs.replace(e, source=moved(e.source), target=moved(e.target)) for e in graph.edges]
    return new
