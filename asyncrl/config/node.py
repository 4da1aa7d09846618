"""The base class of a pipeline's nodes, and the ends of its edges."""

from typing import ClassVar, Literal

from msgspec import Struct

from asyncrl.errors import require, require_positive
from asyncrl.utils.schema import Settings

EdgeType = Literal["leases", "groups", "batches", "weights"]


class Node(Settings, frozen=True, eq=False):
    """A node of a pipeline. It holds settings, and runs as one or more actors."""

    takes: ClassVar[EdgeType]  # a node that has no edges sets neither
    gives: ClassVar[EdgeType]

    @property
    def label(self) -> str:
        return type(self).__name__.lower()


class Port(Struct, frozen=True):
    """One end of an edge."""

    node: Node
    edge_type: EdgeType
    inward: bool


def require_gpus(gpus: float | None) -> None:
    require_positive(or_zero=True, gpus=gpus)
    valid = not gpus or gpus % 1 == 0 or 0.01 <= gpus < 1
    require(valid, f"gpus must be a whole number, or a fraction from 0.01 to 1, not {gpus!r}")
