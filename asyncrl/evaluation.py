"""Evaluations: named rows, rolled out on exactly one version and tallied outside the ledger."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from asyncrl.data import check_rows
from asyncrl.errors import require_count
from asyncrl.messages import Row, Sampling, is_valid
from asyncrl.metrics import Means
from asyncrl.wire import Summary


class Evaluation(Struct, frozen=True, eq=False):
    """Rows to score before and after training. By default, greedily and with training's token limit."""

    rows: Sequence[Row]
    name: str = "eval"
    sampling: Sampling | None = None
    group_size: int = 1

    def __post_init__(self) -> None:
        check_rows(self.rows, f"the evaluation {self.name!r}")
        require_count(1, group_size=self.group_size)


class Tally:
    """One evaluation of one version."""

    def __init__(self, evaluation: Evaluation, version: int, retries: int) -> None:
        self.evaluation = evaluation
        self.version = version
        self._waiting = deque(range(len(evaluation.rows)))
        self._attempts_left = [1 + retries] * len(evaluation.rows)
        self._means = Means()
        self._scored = self._lost = 0

    @property
    def done(self) -> bool:
        return self._scored + self._lost == len(self.evaluation.rows)

    def next_row(self) -> int | None:
        return self._waiting.popleft() if self._waiting else None

    def put_back(self, row: int) -> None:
        self._waiting.append(row)

    def add(self, row: int, trajectories: Sequence[Summary]) -> None:
        """Count a row's result. With no valid reward among the trajectories, it is tried again or lost."""
        scored = [trajectory for trajectory in trajectories if is_valid(trajectory.reward)]
        self._attempts_left[row] -= 1
        if scored:
            self._scored += 1
            for trajectory in scored:
                self._means.add_trajectory(trajectory)
        elif self._attempts_left[row]:
            self._waiting.append(row)
        else:
            self._lost += 1

    def result(self) -> dict[str, Any]:
        counts = {"rows": self._scored, "rows_failed": self._lost}
        return {"name": self.evaluation.name, "version": self.version} | counts | self._means.result()
