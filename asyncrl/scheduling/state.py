"""The scheduler's record of each lease, and how it is logged and saved in checkpoints."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct, field, structs

from asyncrl.data.columns import PROMPTS, find
from asyncrl.data.image_parts import without_images
from asyncrl.scheduling.curriculum import CurriculumState
from asyncrl.scheduling.evaluation import EvalRun
from asyncrl.scheduling.ledger import LedgerState, Settled
from asyncrl.scheduling.metrics import Counts
from asyncrl.storage.plain_data import valid_text
from asyncrl.types import Lease, Row
from asyncrl.wire import GroupResult, TrajectorySummary

SAMPLE_SIZE, SAMPLE_LENGTH = 8, 4000  # trajectories per logged sample, and characters per text


class LeaseState(Struct):
    lease: Lease
    generator: int
    leased_at: float
    eval_run: EvalRun | None = None
    result: GroupResult | None = None
    trajectories: Sequence[TrajectorySummary] = ()
    finished_at: float | None = None
    attempt: int = 1


def group_line(settled: Settled, leased: LeaseState | None, version: int) -> dict[str, Any]:
    """Returns a line of groups.jsonl. `leased` is None for a row that was skipped, or awaited a retry."""
    ticket, outcome = settled
    line: dict[str, Any] = {
        "source": ticket.row.source,
        "epoch": ticket.row.epoch,
        "row": ticket.row.number,
        "outcome": outcome,
        "step": version if outcome == "trained" else None,
        "attempts": ticket.attempt + 1,
        "trajectories": [],
    }
    if leased is None:
        return line
    return line | {
        "generator": leased.generator,
        "leased_at": leased.leased_at,
        "finished_at": leased.finished_at,
        "reason": valid_text(leased.result.reason) if leased.result else "",
        "trajectories": list(map(_trajectory_line, leased.trajectories)),
    }


def sample_line(group: Mapping[str, Any], row: Row) -> dict[str, Any]:
    """Returns an excerpt of a trained group's line, for the live view and the loggers."""
    _, prompt = find(row, PROMPTS) or ("", "")
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[-1], Mapping):
        prompt = without_images([prompt[-1]], "[image]")[0].get("content", "")
    trajectories = [
        {"text": _excerpt(t["text"]), "reward": t["reward"], "lag": group["step"] - 1 - min(t["versions"])[0]}
        for t in group["trajectories"]
        if t["versions"]
    ][:SAMPLE_SIZE]
    place = {name: group[name] for name in ("step", "source", "row")}
    return place | {"prompt": _excerpt(str(prompt)), "trajectories": trajectories}


def _excerpt(text: str) -> str:
    half = SAMPLE_LENGTH // 2
    return text if len(text) <= SAMPLE_LENGTH else f"{text[:half]} [...] {text[-half:]}"


def _trajectory_line(trajectory: TrajectorySummary) -> dict[str, Any]:
    line = {"text": trajectory.text, "reward": trajectory.reward, "versions": trajectory.versions}
    runs = trajectory.text_versions
    if runs and sum(count for _, count in runs) == len(trajectory.text):  # a stage may have edited the text
        line["text_versions"] = runs
    return line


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
    checksums: dict[str, int] = {}  # of the rows that `drawn` counts; the first release saved none
    curriculum: CurriculumState | None = None

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> "SchedulerState":
        return msgspec.msgpack.decode(data, type=cls)
