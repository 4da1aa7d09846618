from typing import Annotated, ClassVar, Literal

from asyncrl.config.node import EdgeType, Node
from asyncrl.utils.schema import Setting


class Broadcaster(Node, frozen=True, eq=False):
    """Sends the newest weights to each generator."""

    takes: ClassVar[EdgeType] = "weights"
    gives: ClassVar[EdgeType] = "weights"

    transport: Annotated[
        Literal["auto", "ipc", "collective", "object_store", "tcp"],
        Setting("running", "how weights reach engines; collective is another name for tcp"),
    ] = "auto"
