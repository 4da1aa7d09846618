from typing import Annotated

from msgspec import structs

from asyncrl.utils.schema import COUNT, COUNT_OR_ZERO, POSITIVE, POSITIVE_OR_ZERO, Setting, Settings


class Job(Settings, frozen=True):
    """The settings of a run that belong to no node."""

    steps: Annotated[int | None, Setting("training", "end after this many steps", COUNT)] = None
    epochs: Annotated[int | None, Setting("training", "or epochs (default: 1 if no --steps)", COUNT)] = None
    seed: Annotated[int, Setting("sampling", "of the samples and the order of rows", COUNT_OR_ZERO)] = 0
    max_restarts: Annotated[int, Setting("faults", "how many dead actors are replaced", COUNT_OR_ZERO)] = 5
    stall_timeout: Annotated[float, Setting("faults", "seconds without progress allowed", POSITIVE)] = 3600
    node_timeout: Annotated[float, Setting("faults", "seconds to wait for GPU nodes", POSITIVE_OR_ZERO)] = 900

    def __post_init__(self) -> None:
        super().__post_init__()
        structs.force_setattr(self, "epochs", self.epochs or (None if self.steps else 1))
