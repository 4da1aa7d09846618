from typing import Annotated, Literal

from msgspec import structs

from asyncrl.utils.schema import COUNT, COUNT_OR_ZERO, POSITIVE, POSITIVE_OR_ZERO, Setting, Settings

OnCollapse = Literal["warn", "stop", "rollback"]
BestMode = Literal["max", "min"]


class Job(Settings, frozen=True):
    """The settings of a run that belong to no node."""

    steps: Annotated[int | None, Setting("training", "end after this many steps", COUNT)] = None
    epochs: Annotated[int | None, Setting("training", "or epochs (default: 1 if no --steps)", COUNT)] = None
    seed: Annotated[int, Setting("sampling", "of the samples and the order of rows", COUNT_OR_ZERO)] = 0
    max_restarts: Annotated[int, Setting("faults", "actors replaced in a restart window", COUNT_OR_ZERO)] = 5
    stall_timeout: Annotated[float, Setting("faults", "seconds without progress allowed", POSITIVE)] = 3600
    node_timeout: Annotated[float, Setting("faults", "seconds to wait for GPU nodes", POSITIVE_OR_ZERO)] = 900
    restart_window: Annotated[float, Setting("faults", "seconds for which a restart counts", POSITIVE)] = 3600
    freeze_timeout: Annotated[float, Setting("faults", "seconds of silence that mean frozen", POSITIVE)] = 90
    stop_timeout: Annotated[float, Setting("faults", "seconds to end the step and save", POSITIVE)] = 900
    time_limit: Annotated[float | None, Setting("faults", "seconds; saves and exits in time", POSITIVE)] = (
        None
    )
    on_collapse: Annotated[OnCollapse, Setting("faults", "what to do if training collapses")] = "warn"
    early_stopping: Annotated[
        int | None, Setting("evaluation", "end after this many in a row that are not the best", COUNT)
    ] = None
    best_metric: Annotated[
        str | None, Setting("evaluation", "[EVALUATION:]METRIC that says what is best (default: reward_mean)")
    ] = None
    best_mode: Annotated[
        BestMode | None, Setting("evaluation", "which way it is better (default: min for lengths, else max)")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        structs.force_setattr(self, "epochs", self.epochs or (None if self.steps else 1))
