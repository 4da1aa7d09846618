"""The scheduler's record of each lease, and what checkpoints keep of its state."""

from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct, field, structs

from asyncrl.scheduling.curriculum import CurriculumState
from asyncrl.scheduling.evaluation import EvalRun
from asyncrl.scheduling.ledger import LedgerState
from asyncrl.scheduling.metrics import Counts
from asyncrl.types import Lease, Row
from asyncrl.wire import GroupResult, TrajectorySummary


class LeaseState(Struct):
    lease: Lease
    generator: int
    leased_at: float
    eval_run: EvalRun | None = None
    result: GroupResult | None = None
    trajectories: Sequence[TrajectorySummary] = ()
    finished_at: float | None = None
    attempt: int = 1


class SavedGroup(Struct, frozen=True):
    result: GroupResult = field(name="parcel")  # without its row, which may not serialize and is in the data
    generator: int
    leased_at: float
    finished_at: float | None

    @classmethod
    def of(cls, leased: LeaseState) -> "SavedGroup":
        assert leased.result
        result = structs.replace(leased.result, lease=structs.replace(leased.lease, row={}))
        return cls(result, leased.generator, leased.leased_at, leased.finished_at)

    def restore(self, rows: Mapping[str, Sequence[Row]], deadline: int) -> LeaseState:
        old = self.result.lease
        lease = structs.replace(old, row=rows[old.source][old.index], deadline=deadline)
        result = structs.replace(self.result, lease=lease)
        summaries = result.summaries()
        return LeaseState(lease, self.generator, self.leased_at, None, result, summaries, self.finished_at)


class SchedulerState(Struct, frozen=True):
    """A checkpoint's ledger.msgpack. Fields with defaults may be added; any other change is a new format."""

    ledger: LedgerState
    groups: dict[int, SavedGroup]  # the finished ones, by lease
    counts: Counts
    elapsed: float
    drawn: dict[str, int] = {}  # rows taken from each iterator source
    evaluating: list[tuple[str, int]] = []  # (name, version) pairs
    checksums: dict[str, int] = {}  # of the rows that `drawn` counts; a checkpoint may lack them
    curriculum: CurriculumState | None = None

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> "SchedulerState":
        return msgspec.msgpack.decode(data, type=cls)
