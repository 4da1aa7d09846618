"""The base class of a pipeline's nodes, and the ends of its edges."""

from typing import ClassVar, Literal

from msgspec import Struct

from asyncrl.utils.schema import Settings

EdgeType = Literal["leases", "groups", "batches", "weights"]


class Node(Settings, frozen=True, eq=False):
    """A node of a pipeline. It holds settings, and runs as one or more actors."""

    takes: ClassVar[EdgeType]
    gives: ClassVar[EdgeType]

    @property
    def label(self) -> str:
        return type(self).__name__.lower()


class Port(Struct, frozen=True):
    """One end of an edge."""

    node: Node
    edge_type: EdgeType
    inward: bool
