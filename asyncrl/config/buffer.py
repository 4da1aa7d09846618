from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import structs

from asyncrl.config.curriculum import OwnSampler, build_sampler
from asyncrl.config.evaluation import Evaluation
from asyncrl.config.node import EdgeType, Node, Port
from asyncrl.curricula import SignalCurriculum
from asyncrl.data import Source
from asyncrl.errors import require
from asyncrl.types import OnStale, Sampling
from asyncrl.utils.schema import COUNT, COUNT_OR_ZERO, Setting


class Buffer(Node, frozen=True, eq=False):
    """Leases `rows` to the generators, and batches their groups within the staleness bound.

    `rows` is a list of dicts, an iterator of them, a Source, or a list of Sources to mix.
    """

    takes: ClassVar[EdgeType] = "groups"
    gives: ClassVar[EdgeType] = "batches"

    rows: Any
    groups_per_step: Annotated[int, Setting("training", "prompts in a batch", COUNT)] = 64
    group_size: Annotated[int, Setting("training", "samples of each prompt", COUNT)] = 8
    sampling: Sampling = Sampling()
    max_staleness: Annotated[int, Setting("staleness", "the most lag; 0 is synchronous", COUNT_OR_ZERO)] = 4
    on_stale: Annotated[OnStale, Setting("staleness", "wait for a slow group, or drop it")] = "wait"
    run_ahead: Annotated[
        int | None, Setting("staleness", "batches sampled ahead (default: half the bound)", COUNT_OR_ZERO)
    ] = None
    retries: Annotated[int, Setting("faults", "further attempts at a row that fails", COUNT_OR_ZERO)] = 2
    patience: Annotated[
        int | None, Setting("faults", "untrained groups in a row allowed (default: 10 batches)", COUNT)
    ] = None
    evaluations: Sequence[Evaluation] = ()
    shuffle: Annotated[bool, Setting("data", "take the rows in a new order each epoch")] = True
    filter_flat: Annotated[bool, Setting("algorithm", "replace groups whose rewards are all equal")] = False
    max_error_rate: Annotated[float, Setting("faults", "the share of rewards that may fail")] = 0.5
    max_prompt_tokens: Annotated[int | None, Setting("data", "default: what fits the context", COUNT)] = None
    on_too_long: Annotated[Literal["skip", "error"], Setting("data", "what a longer prompt causes")] = "skip"
    transcripts: Annotated[
        Literal["sample", "all", "none"], Setting("output", "the conversations to keep, for asyncrl show")
    ] = "sample"
    curriculum: Annotated[
        str | OwnSampler, Setting("data", "signal skips most rows that were flat; or FILE.py:CLASS, or none")
    ] = "none"

    def __post_init__(self) -> None:
        rows = [self.rows] if isinstance(self.rows, Source) else self.rows
        mixed = isinstance(rows, list | tuple) and rows and all(isinstance(each, Source) for each in rows)
        structs.force_setattr(self, "rows", tuple(rows) if mixed else (Source(rows),))
        super().__post_init__()
        rate = self.max_error_rate
        require(0 <= rate <= 1, f"max_error_rate must be from 0 to 1, not {rate}")
        require((self.run_ahead or 0) <= self.max_staleness, "run_ahead cannot be more than max_staleness")
        require(self.sampling.temperature > 0, "temperature 0 cannot train: a group's samples would be equal")
        whole = self.sampling.top_p == 1 and self.sampling.top_k is None
        require(whole, "top_p and top_k are for evaluation only: they would bias every importance ratio")
        compares = isinstance(build_sampler(self.curriculum), SignalCurriculum)
        require(self.group_size > 1 or not compares, "the curriculum signal needs a group_size of 2 or more")
        names = [each.name for each in self.sources] + [each.name for each in self.evaluations]
        distinct = len(set(names)) == len(names)
        require(distinct, f"sources and evaluations need names of their own, not {names}")

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(self.rows)

    @property
    def leases(self) -> Port:
        return Port(self, "leases", inward=False)
