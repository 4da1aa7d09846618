"""Reports each settled row once: to groups.jsonl, the metrics, the transcripts and the curriculum."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from asyncrl.data.columns import PROMPTS, find
from asyncrl.data.image_parts import without_images
from asyncrl.scheduling.curriculum import Curriculum, Result
from asyncrl.scheduling.ledger import Ledger, Settled, Ticket
from asyncrl.scheduling.metrics import StepMetrics
from asyncrl.scheduling.state import LeaseState
from asyncrl.scheduling.transcripts import TranscriptSampler
from asyncrl.storage.plain_data import valid_text
from asyncrl.types import Row, is_valid
from asyncrl.wire import TrajectorySummary

SAMPLE_SIZE, SAMPLE_LENGTH = 8, 4000  # trajectories per logged sample, and characters per text


class GroupLog:
    def __init__(
        self,
        add_line: Callable[[dict[str, Any]], None],
        ledger: Ledger,
        metrics: StepMetrics,
        transcripts: TranscriptSampler,
        curriculum: Curriculum,
    ) -> None:
        self._add_line, self._ledger, self._metrics = add_line, ledger, metrics
        self._transcripts, self._curriculum = transcripts, curriculum
        # Each source's last rows, if they failed. They are not logged yet: if the run gives up over them,
        # the fault is not theirs, and a resume tries them again.
        self._failing: dict[str, list[tuple[Settled, LeaseState]]] = {}

    @property
    def failing(self) -> list[Ticket]:
        return [settled.ticket for rows in self._failing.values() for settled, _ in rows]

    def hold_failing(self, settled: Sequence[Settled], leased: LeaseState) -> None:
        self._failing.setdefault(leased.lease.source, []).extend((each, leased) for each in settled)

    def write_failing(self, source: str | None = None) -> None:
        """Logs the failed rows that were held back: those of one source, or of all."""
        for name in [source] if source else list(self._failing):
            if failing := self._failing.pop(name, None):
                self.write(failing)

    def write(self, groups: Sequence[tuple[Settled, LeaseState | None]]) -> None:
        version = self._ledger.version
        for settled, leased in groups:
            ticket, outcome = settled
            self._add_line(_group_line(settled, leased, version))
            if outcome == "skipped":
                self._metrics.skipped(ticket.row.source)
                continue
            self._metrics.settled(outcome)
            if self._curriculum.name and leased and outcome != "unused":  # a resume leases those again
                rewards = tuple(t.reward or 0.0 for t in leased.trajectories if is_valid(t.reward))
                tokens = leased.result.sampled if leased.result else 0
                self._curriculum.observe(Result(ticket.row, outcome, rewards, tokens), version)
        self._transcripts.settled(groups, version)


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


def _group_line(settled: Settled, leased: LeaseState | None, version: int) -> dict[str, Any]:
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


def _excerpt(text: str) -> str:
    half = SAMPLE_LENGTH // 2
    return text if len(text) <= SAMPLE_LENGTH else f"{text[:half]} [...] {text[-half:]}"


def _trajectory_line(trajectory: TrajectorySummary) -> dict[str, Any]:
    line = {"text": trajectory.text, "reward": trajectory.reward, "versions": trajectory.versions}
    runs = trajectory.text_versions
    if runs and sum(count for _, count in runs) == len(trajectory.text):  # a stage may have edited the text
        line["text_versions"] = runs
    return line
