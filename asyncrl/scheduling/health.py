"""Detects a run that makes no progress: what to warn about, and when to stop it."""

from collections import deque
from typing import Any

from asyncrl.wire import GroupResult, TrajectorySummary

FLAT_GROUPS_WARNING = 32  # warn if the first this many trained groups each have equal rewards
GAP_WARNING = 0.2  # mean logprob gap; ten times what bf16 rounding explains


class Health:
    def __init__(self, patience: int, max_error_rate: float, window: int) -> None:
        """The reward error rate is measured over the last `window` rows."""
        self.warnings: list[str] = []
        self.stuck: str | None = None  # why the run cannot go on
        self._patience, self._max_error_rate = patience, max_error_rate
        self._error_rates: deque[float] = deque(maxlen=window)
        self._first_error = ""
        self._untrained = 0  # consecutive groups
        self._warned: set[str] = set()
        self._varied = False
        self._seen = 0  # groups trained since this start or resume

    def warn(self, kind: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            self.warnings.append(text)

    def arrived(self, result: GroupResult, *, retried: bool, hopeless: bool) -> None:
        """Records a group's result. `hopeless` means that the data ran out with nothing trained."""
        row = f"{result.lease.source} row {result.lease.index}"
        if result.reason and result.verdict != "filtered":
            self.warn("error", f"{row} met an error (later ones are only counted): {result.reason}")
        if not retried:  # count each row once, however often it is retried
            self._count_errors(result)

        self._untrained = 0 if result.verdict == "finished" else self._untrained + 1
        if self._untrained == self._patience or hopeless:
            why = f"{self._untrained} groups in a row were not trained"
            why = "the data ran out before one group was trained" if hopeless else why
            shown = result.summaries()[:1] if result.verdict == "filtered" else []
            last = f"{result.verdict}: {result.reason}" + "".join(f". {_show(each)}" for each in shown)
            self.stuck = self.stuck or f"{why}. The last, {row}, was {last}"

    def stepped(self, line: dict[str, Any], sample: TrajectorySummary, *, compares_rewards: bool) -> None:
        if line["lag_max"] == 0 and (gap := line["logprob_gap_mean"]) > GAP_WARNING:
            self.warn("gap", f"on the same weights, the engine's and learner's logprobs differ by {gap:.2f}")
        self._varied |= line["groups_varied"] > 0 or not compares_rewards
        self._seen += line["groups"]
        if not self._varied and self._seen >= FLAT_GROUPS_WARNING:
            so_far = f"in all {self._seen} groups so far the rewards were equal"
            self.warn("flat", f"{so_far}, so nothing is being learned. {_show(sample)}")

    def _count_errors(self, result: GroupResult) -> None:
        errors, rates = result.reward_errors + result.rewards_invalid, self._error_rates
        rates.append(errors / result.lease.group_size)
        if not errors:
            return
        self._first_error = self._first_error or result.reason
        if len(rates) == rates.maxlen and (rate := sum(rates) / len(rates)) > self._max_error_rate:
            self.stuck = self.stuck or (
                f"the reward failed in {rate:.0%} of the episodes of the last {len(rates)} rows "
                f"(max_error_rate is {self._max_error_rate:g}). The first failure: {self._first_error}"
            )


def _show(sample: TrajectorySummary) -> str:
    return f"This sample scored {sample.reward}: {sample.text[:200]!r}"
