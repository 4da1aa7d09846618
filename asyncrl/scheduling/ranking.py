"""Ranks versions by an evaluation: which is the best, which must be kept, and when to stop early."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from asyncrl.config.evaluation import Evaluation, HeldOut, pass_at
from asyncrl.config.job import Job
from asyncrl.errors import require
from asyncrl.wire import Score, Standings

# The figures that every evaluation has, and which way each is better. The first is the default.
METRICS = {"reward_mean": "max", "accuracy": "max", "length_mean": "min", "truncated_mean": "min"}
_OWN_METRICS = ("reward/", "info/")  # these are known only once there is a result


class Criterion(Struct, frozen=True):
    evaluation: str
    metric: str
    lower_is_better: bool = False


def criterion_of(job: Job, evaluations: Sequence[Evaluation]) -> Criterion | None:
    """The one place that says what "better" means, for the best model and for early stopping."""
    if not evaluations:
        return None
    by_name = {each.name: each for each in evaluations}
    name, _, metric = (job.best_metric or "").rpartition(":")
    name = name or evaluations[0].name
    require(name in by_name, f"best_metric names the evaluation {name!r}; there is {', '.join(by_name)}")
    if isinstance(by_name[name], HeldOut):
        require(metric in ("", "loss"), f"{name} has no {metric!r}; supervised training has only loss")
        return Criterion(name, "loss", job.best_mode != "max")
    metric = metric or next(iter(METRICS))
    known = [*METRICS, *(f"pass@{k}" for k in pass_at(by_name[name]))]
    choices = ", ".join([*known, *(f"{prefix}NAME" for prefix in _OWN_METRICS)])
    require(metric in known or metric.startswith(_OWN_METRICS), f"{name} has no {metric!r}; it has {choices}")
    return Criterion(name, metric, (job.best_mode or METRICS.get(metric)) == "min")


class Ranking:
    """Depends only on the lines of evals.jsonl, so it is right after a resume or a rollback too."""

    def __init__(
        self,
        criterion: Criterion | None = None,
        patience: int | None = None,
        first_version: int = 0,
        logged: Iterable[Mapping[str, Any]] = (),
    ) -> None:
        """A branch ranks from its `first_version` on: its parent may have scored other rows or rewards."""
        self.criterion, self.first_version, self._patience = criterion, first_version, patience
        self.scores: list[Score] = []
        self.latest = -1  # no result is still to come for this version, or for an earlier one
        self.fault: str | None = None
        for line in logged:
            self.add(line)

    def ranks(self, evaluation: str) -> bool:
        return bool(self.criterion and self.criterion.evaluation == evaluation)

    def add(self, line: Mapping[str, Any]) -> None:
        """An evaluation that was missed, or in which every row failed, counts neither way."""
        if not self.criterion or not self.ranks(line["name"]) or line["version"] < self.first_version:
            return
        name, metric, self.latest = line["name"], self.criterion.metric, line["version"]
        if isinstance(value := line.get(metric), int | float) and math.isfinite(value):
            self.scores.append(Score(self.latest, name, metric, self.criterion.lower_is_better, value))
        elif line["rows"]:
            found = ", ".join(each for each in line if each.startswith(_OWN_METRICS)) or "none of that kind"
            missing = f"{name} has no {metric} at version {self.latest}"
            self.fault = f"{missing}, so it is not ranked; it has {found}"

    @property
    def reason_to_stop(self) -> str | None:
        if not self._patience or not (best := best_of(self.scores)):
            return None
        if (since := sum(each.version > best.version for each in self.scores)) < self._patience:
            return None
        return f"{since} evaluation{'s' * (since > 1)} in a row did not improve on {best}"

    def standings(self, *, is_final: bool) -> Standings:
        return Standings(tuple(self.scores), self.latest, is_final)


def best_of(scores: Iterable[Score]) -> Score | None:
    """The earliest wins a tie."""
    return max(scores, key=lambda each: each.merit, default=None)


def worth_keeping(
    standings: Standings, held: Collection[int], checkpoints: Iterable[int]
) -> tuple[list[Score], set[int]]:
    """Of the versions `held`: the best at each checkpoint and now, oldest first; and those not yet scored.

    A resume or a rollback goes back to a checkpoint, and so to the version that was the best by then.
    """
    scores = [each for each in standings.scores if each.version in held]
    limits = sorted({*checkpoints, math.inf})
    bests = (best_of(each for each in scores if each.version <= limit) for limit in limits)
    return list(dict.fromkeys(filter(None, bests))), {each for each in held if each > standings.latest}
