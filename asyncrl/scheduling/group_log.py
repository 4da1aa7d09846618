"""Reports each settled row once: to groups.jsonl, the metrics, the transcripts and the curriculum."""

from collections.abc import Callable, Sequence
from typing import Any

from asyncrl.scheduling.curriculum import Curriculum, Result
from asyncrl.scheduling.ledger import Ledger, Settled, Ticket
from asyncrl.scheduling.metrics import StepMetrics
from asyncrl.scheduling.state import LeaseState, group_line
from asyncrl.scheduling.transcripts import TranscriptSampler
from asyncrl.types import is_valid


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
        """Of one source, or of all."""
        for name in [source] if source else list(self._failing):
            if failing := self._failing.pop(name, None):
                self.write(failing)

    def write(self, groups: Sequence[tuple[Settled, LeaseState | None]]) -> None:
        version = self._ledger.version
        for settled, leased in groups:
            ticket, outcome = settled
            self._add_line(group_line(settled, leased, version))
            if outcome == "skipped":
                self._metrics.skipped(ticket.row.source)
                continue
            self._metrics.settled(outcome)
            if self._curriculum.name and leased and outcome != "unused":  # a resume leases those again
                rewards = tuple(t.reward or 0.0 for t in leased.trajectories if is_valid(t.reward))
                tokens = leased.result.sampled if leased.result else 0
                self._curriculum.observe(Result(ticket.row, outcome, rewards, tokens), version)
        self._transcripts.settled(groups, version)
