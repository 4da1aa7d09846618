"""Nodes and edges, and the checks that refuse a wrong graph."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any, TypeVar

from msgspec import Struct, structs

from asyncrl.config.broadcaster import Broadcaster
from asyncrl.config.buffer import Buffer
from asyncrl.config.evaluation import resolve_sampling
from asyncrl.config.generator import Generator, Tokenizer
from asyncrl.config.learner import Learner
from asyncrl.config.node import Node, Port
from asyncrl.data.sources import RowIterator
from asyncrl.errors import ConfigError, require
from asyncrl.types import Group, Row, Sampling
from asyncrl.utils.user_code import is_async

N = TypeVar("N", bound=Node)
Condition = Callable[[Group], bool]


class Edge(Struct, frozen=True):
    source: Port
    target: Port
    when: Condition | None


class Task(Struct, frozen=True):
    """A source or an evaluation, with the defaults filled in."""

    name: str
    rows: Sequence[Row]  # of an iterator, those drawn so far
    env: Any
    sampling: Sampling


class Graph:
    def __init__(self) -> None:
        self.names: dict[Node, str] = {}
        self.edges: list[Edge] = []

    def add(self, node: Node) -> None:
        require(isinstance(node, Node), f"{node!r} is not a node; wrap a function in Map or Filter")
        require(node not in self.names, f"{node.label} is in the pipeline already")
        # Calls find such a node by its label.
        twin = not _has_edges(node) and any(not _has_edges(n) and n.label == node.label for n in self.names)
        require(not twin, f"the pipeline has a {type(node).__name__} named {node.label}; give one a name=")
        name, copy = node.label, 1
        while name in self.names.values():
            name = f"{node.label}-{(copy := copy + 1)}"
        self.names[node] = name

    def connect(self, source: Node | Port, target: Node | Port, when: Condition | None) -> None:
        start, end = self._port(source, inward=False), self._port(target, inward=True)
        arrow = f"{self.names[start.node]} -> {self.names[end.node]}"
        matching = start.edge_type == end.edge_type
        require(matching, f"{arrow}: one gives {start.edge_type}, the other takes {end.edge_type}")
        if start.edge_type == "weights":
            through = isinstance(start.node, Broadcaster) != isinstance(end.node, Broadcaster)
            require(through, f"{arrow}: weights go from the learner to the broadcaster to the generator")
        if when is None:
            twice = any(edge.source == start and edge.when is None for edge in self.edges)
            require(not twice, f"{arrow}: {start.edge_type} already leave by another edge; route with when=")
        else:
            require(start.edge_type == "groups", f"{arrow}: only groups can be routed with when=")
            plain = callable(when) and not is_async(when)
            require(plain, f"{arrow}: when= takes a plain function of a group")
        self.edges.append(Edge(start, end, when))

    def replacing(self, nodes: Mapping[Node, Node]) -> "Graph":
        def moved(port: Port) -> Port:
            return structs.replace(port, node=nodes.get(port.node, port.node))

        new = copy.copy(self)
        new.names = {nodes.get(node, node): name for node, name in self.names.items()}
        new.edges = [structs.replace(e, source=moved(e.source), target=moved(e.target)) for e in self.edges]
        return new

    def check(self) -> None:
        for kind in (Generator, Buffer, Learner, Broadcaster):
            count = len(self.all(kind))
            require(count == 1, f"a pipeline needs exactly one {kind.__name__}, and this has {count}")
        defaults = {edge.source for edge in self.edges if edge.when is None}
        targets = {edge.target for edge in self.edges}
        for node, name in self.names.items():
            if not _has_edges(node):
                continue
            inward, outward = Port(node, node.takes, True), Port(node, node.gives, False)
            require(inward in targets, f"loose end: nothing gives {name} its {node.takes}")
            unless = " when no condition holds" if self.routes(node) else ""
            require(outward in defaults, f"loose end: {name}'s {node.gives} go nowhere{unless}")
        try:
            successors = {node: [edge.target.node for edge in self.routes(node)] for node in self.names}
            TopologicalSorter(successors).prepare()
        except CycleError as error:
            cycle = " -> ".join(self.names[node] for node in reversed(error.args[1]))
            raise ConfigError(f"groups could go round for ever: {cycle}") from None

    def all(self, kind: type[N]) -> list[N]:
        return [node for node in self.names if isinstance(node, kind)]

    def the(self, kind: type[N]) -> N:
        return self.all(kind)[0]

    @property
    def is_supervised(self) -> bool:
        return bool(self.all(Tokenizer))

    def tasks(self) -> Iterator[Task]:
        default, buffer = self.the(Generator).env, self.the(Buffer)
        for source in buffer.sources:
            rows = source.rows.rows if isinstance(source.rows, RowIterator) else source.rows
            yield Task(source.name, rows, source.env or default, buffer.sampling)
        for each in buffer.evaluations:
            yield Task(each.name, each.rows, each.env or default, resolve_sampling(each, buffer.sampling))

    def routes(self, node: Node) -> list[Edge]:
        """The edges by which groups leave, in the order in which they are tried."""
        edges = [edge for edge in self.edges if edge.source == Port(node, "groups", False)]
        return sorted(edges, key=lambda edge: edge.when is None)

    def arrows(self) -> list[str]:
        return [
            f"{self.names[edge.source.node]} -> {self.names[edge.target.node]}: {edge.source.edge_type}"
            + (f" when {getattr(edge.when, '__name__', 'a condition holds')}" if edge.when else "")
            for edge in self.edges
        ]

    def _port(self, end: Node | Port, *, inward: bool) -> Port:
        node = end.node if isinstance(end, Port) else end
        require(isinstance(node, Node), f"{node!r} is not a node; wrap a function in Map or Filter")
        require(node in self.names, f"{node.label} is not in this pipeline; add it first")
        require(_has_edges(node), f"{node.label} has no edges; call it from an environment, reward or stage")
        port = end if isinstance(end, Port) else Port(node, node.takes if inward else node.gives, inward)
        what = f"{self.names[node]}.{port.edge_type} is {'an input' if port.inward else 'an output'}"
        require(port.inward == inward, f"{what}; the edge is the wrong way round")
        return port


def _has_edges(node: Node) -> bool:
    return hasattr(node, "takes")
