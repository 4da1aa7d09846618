"""Evaluations: each samples its rows from exactly one version, and is tracked outside the ledger."""

import math
import statistics
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Literal

from msgspec import Struct, structs

from asyncrl.config.evaluation import Evaluation, HeldOut, pass_at, resolve_sampling
from asyncrl.scheduling.metrics import Means
from asyncrl.scheduling.ranking import Ranking
from asyncrl.types import ACCURACY_KEY, Lease, Sampling, is_valid
from asyncrl.utils.seeds import derive_seed
from asyncrl.wire import TrajectorySummary


class EvalRun:
    """One evaluation of one version."""

    def __init__(
        self, evaluation: Evaluation, version: int, retries: int, left_out: Collection[int] = ()
    ) -> None:
        self.evaluation = evaluation
        self.version = version
        self._waiting = deque(number for number in range(len(evaluation.rows)) if number not in left_out)
        self._attempts_left = dict.fromkeys(self._waiting, 1 + retries)
        self._means = Means()
        self._rewards: list[list[float]] = []  # of each row that was scored
        self._passed: list[int] = []  # and how many of its samples were correct
        self._lost = 0
        self._retries = retries

    @property
    def done(self) -> bool:
        return len(self._rewards) + self._lost == len(self._attempts_left)

    def next_row(self) -> int | None:
        return self._waiting.popleft() if self._waiting else None

    def lease(self, lease_id: int, row: int, seed: int, training: Sampling = Sampling()) -> Lease:
        evaluation = self.evaluation
        return Lease(
            id=lease_id,
            source=evaluation.name,
            epoch=0,
            index=row,
            row=evaluation.rows[row],
            group_size=evaluation.group_size,
            sampling=resolve_sampling(evaluation, training),
            seed=derive_seed(seed, evaluation.name, row),
            evaluation=evaluation.name,
            version=self.version,
        )

    def first_rows(self, count: int) -> list[int]:
        return list(islice(self._attempts_left, count))

    def attempts(self, row: int) -> int:
        return 1 + self._retries - self._attempts_left[row]

    def put_back(self, row: int) -> None:
        self._waiting.append(row)

    def add(
        self, row: int, trajectories: Sequence[TrajectorySummary]
    ) -> Literal["evaluated", "retried", "failed"]:
        """Records a row's result. With no valid reward, the row is retried or counted as failed."""
        scored = [trajectory for trajectory in trajectories if is_valid(trajectory.reward)]
        self._attempts_left[row] -= 1
        if scored:
            self._rewards.append([trajectory.reward or 0.0 for trajectory in scored])
            self._passed.append(sum(map(self._is_correct, scored)))
            for trajectory in scored:
                self._means.add_trajectory(trajectory)
            return "evaluated"
        if self._attempts_left[row]:
            self._waiting.append(row)
            return "retried"
        self._lost += 1
        return "failed"

    def result(self) -> dict[str, Any]:
        """Returns the evals.jsonl line. The standard error is over rows: a row's samples are correlated."""
        line = {"name": self.evaluation.name, "version": self.version, "rows": len(self._rewards)}
        lost = sum(self.evaluation.group_size - len(rewards) for rewards in self._rewards)
        line["rows_failed"] = self._lost
        if lost > 0:
            line["samples_failed"] = lost
        line |= self._means.result()
        if (rows := len(self._rewards)) > 1:
            line["reward_stderr"] = statistics.stdev(map(statistics.fmean, self._rewards)) / math.sqrt(rows)
        if rows:
            line["accuracy"] = self._pass_at(1)
            line |= {f"pass@{k}": self._pass_at(k) for k in pass_at(self.evaluation)}
        return line

    def _is_correct(self, trajectory: TrajectorySummary) -> bool:
        """Goes by a verl-style reward's `acc`, if there is one and the user has set no threshold."""
        acc, least = trajectory.info.get(trajectory.info.get(ACCURACY_KEY, "")), self.evaluation.pass_reward
        return acc >= 1 if isinstance(acc, int | float) and least == 1 else (trajectory.reward or 0) >= least

    def _pass_at(self, k: int) -> float:
        """The unbiased pass@k estimate (k samples without replacement), averaged over rows."""

        def chance(samples: int, passed: int) -> float:
            drawn = min(k, samples)
            return 1 - math.comb(samples - passed, drawn) / math.comb(samples, drawn)

        return statistics.fmean(map(chance, map(len, self._rewards), self._passed))


class HeldOutRun(EvalRun):
    """Reports the mean loss per token, over all rows. Each row's loss arrives in its `info`."""

    _loss_sum, _tokens = 0.0, 0

    def add(
        self, row: int, trajectories: Sequence[TrajectorySummary]
    ) -> Literal["evaluated", "retried", "failed"]:
        scored = [structs.replace(each, reward=each.info.get("loss")) for each in trajectories]
        for each in (each for each in scored if is_valid(each.reward)):
            self._loss_sum += each.info["loss"] * each.length
            self._tokens += each.length
        return super().add(row, scored)

    def result(self) -> dict[str, Any]:
        line = super().result()
        loss = self._loss_sum / self._tokens if self._tokens else None
        kept = {name: line[name] for name in ("name", "version", "rows", "rows_failed")}
        return kept | {"reward_mean": None, "loss": loss, "tokens": self._tokens}


def missed(name: str, version: int) -> dict[str, Any]:
    """The evals.jsonl line of an evaluation that could not end."""
    return {"name": name, "version": version, "rows": 0, "reward_mean": None, "missed": True}


class EvalPins(Struct, frozen=True):
    """The generators that must hold `version` and no newer, for which its snapshot is kept."""

    serial: int = 0  # higher is newer
    version: int | None = None
    generators: frozenset[int] = frozenset()
    is_ranked: bool = False  # the result may make this version the best

    def version_for(self, generator: int, newest: int) -> int:
        """The version that this generator should hold."""
        return (self.version or 0) if generator in self.generators else newest


class Evaluator:
    """Tracks which evaluations are running, and on which generators. One version is evaluated at a time."""

    def __init__(
        self,
        evaluations: Sequence[Evaluation],
        retries: int,
        left_out: Mapping[str, Collection[int]],
        finished: Iterable[tuple[str, int]],
        ranking: Ranking | None = None,
    ) -> None:
        self.ranking = ranking or Ranking()
        self.runs: list[EvalRun] = []
        self.pins = EvalPins()
        self._evaluations, self._retries, self._left_out = evaluations, retries, left_out
        self._begun = set(finished)  # (name, version) pairs
        self._takes_all = False
        self.expects_generator = True  # to take over an evaluation that has lost its own

    def is_due(self, version: int) -> bool:
        return any(each.every and version % each.every == 0 for each in self._evaluations)

    def begin(
        self, version: int, generators: Collection[int], *, last: bool = False, first: bool = False
    ) -> None:
        """Starts the evaluations that are due: on every generator before and after training, else on one."""
        if self.runs:
            return
        for each in self._evaluations:
            due = last or version == self.ranking.first_version or (each.every and version % each.every == 0)
            if due and (each.name, version) not in self._begun:
                self._begun.add((each.name, version))
                kind = HeldOutRun if isinstance(each, HeldOut) else EvalRun
                self.runs.append(kind(each, version, self._retries, self._left_out.get(each.name, ())))
        if self.runs:
            self._takes_all = first or last
            self._pin(version, generators if self._takes_all else sorted(generators)[-1:])

    def end(self, eval_run: EvalRun) -> None:
        self.runs.remove(eval_run)
        self.ranking.add(eval_run.result())
        if not self.runs:
            self._pin(None, ())

    def join(self, generator: int) -> None:
        """Adds a new generator to the evaluation, if that uses all of them or has lost its only one."""
        self.expects_generator = True
        if self.runs and (self._takes_all or not self.pins.generators):
            self._pin(self.pins.version, {*self.pins.generators, generator})

    def retire(self, generator: int, others: Collection[int], newest: int) -> None:
        """An engine never goes back a version, so another takes over only if there is no newer one yet."""
        self.expects_generator = True
        if generator in self.pins.generators:
            left = self.pins.generators - {generator}
            self._pin(self.pins.version, left or (sorted(others)[-1:] if self.pins.version == newest else ()))

    def abandon(self) -> list[EvalRun]:
        """Ends and returns the evaluations that only a new generator could finish, if none is expected."""
        if self.expects_generator or self.pins.generators or not self.runs:
            return []
        abandoned, self.runs = self.runs, []
        for each in abandoned:
            self.ranking.add(missed(each.evaluation.name, each.version))
        self._pin(None, ())
        return abandoned

    def _pin(self, version: int | None, generators: Iterable[int]) -> None:
        is_ranked = any(self.ranking.ranks(each.evaluation.name) for each in self.runs)
        self.pins = EvalPins(self.pins.serial + 1, version, frozenset(generators), is_ranked)
