"""The interface to whatever runs actors: Ray, or this process in tests."""

from typing import Any, Protocol

from msgspec import Struct

from asyncrl.actors import Generator, Map, Model
from asyncrl.actors.base import Actor
from asyncrl.config.node import Node


class ActorSpec(Struct, frozen=True):
    """How to create an actor."""

    node: Node
    kind: type[Actor]
    arguments: tuple[Any, ...]
    gpus: float = 0
    generator: int | None = None  # its id; one that replaces it gets another
    shared_gpu: int | None = None  # see `Share.shared_gpus`

    @property
    def replaceable(self) -> bool:
        """Whether the run can replace it without going back to a checkpoint."""
        return isinstance(self.node, Generator | Map | Model)


class Host(Protocol):
    def spawn(self, spec: ActorSpec) -> Any: ...
    def kill(self, actor: Any) -> None: ...

    async def is_stopped(self, actor: Any) -> bool:
        """Whether a signal has stopped its process."""
        return False

    async def lost_node(self, actor: Any) -> str | None:
        """For an actor that has failed: the name of its node, if that has left the cluster."""
        return None

    async def kill_processes(self, actor: Any) -> None:
        """Kills its process and those that it started, without its help."""
        self.kill(actor)
