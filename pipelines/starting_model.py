"""Points a graph's nodes at what their model's name stands for: an adapter, or a run's final model."""

from typing import TypeVar

from msgspec import structs

from asyncrl.actors import Generator, Learner, Model
from asyncrl.config.graph import Graph
from asyncrl.config.lora import StoredLora
from asyncrl.config.node import Node
from asyncrl.models.adapters import base_options, on_its_base
from asyncrl.models.folders import final_model, is_adapter

Served = TypeVar("Served", Generator, Model)


def resolve_model(graph: Graph) -> Graph:
    """The user's nodes stay as they are. The generator keeps an adapter's folder, for its tokenizer."""
    generator, learner = graph.the(Generator), graph.the(Learner)
    new: dict[Node, Node] = {
        each: with_base_options(each) for each in graph.all(Model) if is_adapter(each.model)
    }
    if (resolved := on_its_base(learner)) is not learner:
        sampler = structs.replace(generator, model=final_model(generator.model))
        new |= {generator: with_base_options(sampler), learner: resolved}
    return graph.replacing(new)


def with_base_options(node: Served) -> Served:
    """An adapter must be served on the revision of its base that it was trained on."""
    options = base_options(final_model(node.model)) if is_adapter(node.model) else {}
    return structs.replace(node, options=options | node.options)


def describe_model(learner: Learner) -> str:
    if not isinstance(lora := learner.lora, StoredLora):
        return learner.model
    return f"{learner.model} with the adapter in {lora.folder} (rank {lora.rank}, alpha {lora.alpha:g})"
