"""Detects a run that makes no progress: what to warn about, and when to stop it."""

from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

from asyncrl.wire import GroupResult, TrajectorySummary

FLAT_GROUPS_WARNING = 32  # warn if the first this many trained groups each have equal rewards
FP32_GAP, BF16_GAP = 0.001, 0.05  # mean logprob gaps that rounding does not explain
STALE_CACHE_GAP = 0.2  # the same, where older weights may have computed the KV cache
DROPPED_SHARE_WARNING, MIN_DROPPED = 0.1, 16  # warn at this share of recent episodes, and this count


class SourceFailures:
    """Detects a source that only fails. In a mix, the other sources would keep the run going."""

    def __init__(self, sizes: Mapping[str, int], patience: int, unproven: dict[str, tuple[int, str]]) -> None:
        """`unproven`, which checkpoints keep, has each source that has had nothing but failures so far: how
        many rows of its first epoch, and the last error. `sizes` leaves out iterators."""
        self._sizes, self._patience, self._unproven = sizes, patience, unproven
        self._streaks: Counter[str] = Counter()  # failed groups in a row

    def arrived(self, result: GroupResult, *, settled: bool) -> str | None:
        """Returns why the run must end, if it must. `settled` means that the row will not be retried."""
        source = result.lease.source
        if result.verdict != "failed":
            self._streaks[source] = 0
            self._unproven.pop(source, None)
            return None
        self._streaks[source] += 1
        last = f"The last, row {result.lease.index}: {result.reason}"
        if source in self._unproven:
            rows = self._unproven[source][0] + (settled and result.lease.epoch == 0)
            self._unproven[source] = rows, last
            if rows == self._sizes.get(source):
                return f"every row of the source {source} failed. {last}"
        too_many = self._streaks[source] == self._patience
        return f"{self._patience} groups in a row of the source {source} failed. {last}" if too_many else None

    def at_end(self) -> str | None:
        """Returns why a run that has taken its last step has not done what was asked, if so."""
        for source, (rows, last) in self._unproven.items():
            if rows > 1:  # one may be chance
                return f"every row that was taken from the source {source} failed. {last}"
        return None


class Health:
    def __init__(
        self, patience: int, max_error_rate: float, window: int, *, is_supervised: bool = False
    ) -> None:
        """The reward error rate is measured over the last `window` rows."""
        self.warnings: list[str] = []
        self.stuck: str | None = None  # why the run cannot go on
        self._patience, self._max_error_rate = patience, max_error_rate
        self._is_supervised = is_supervised
        self._error_rates: deque[float] = deque(maxlen=window)
        self._dropped: deque[int] = deque(maxlen=window)  # episodes of each row
        self._first_error = ""
        self._untrained = 0  # consecutive groups
        self._warned: set[str] = set()
        self._varied = False
        self._seen = 0  # groups trained since this start or resume

    def warn(self, kind: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            self.warnings.append(text)

    def arrived(self, result: GroupResult, *, usable: int, retried: bool, hopeless: bool) -> None:
        """Records a group's result. `hopeless` means that the data ran out with nothing trained."""
        row = f"{result.lease.source} row {result.lease.index}"
        if result.reason and result.verdict != "filtered":
            self.warn("error", f"{row} met an error (later ones are only counted): {result.reason}")
        if not retried:  # count each row once, however often it is retried
            self._count_errors(result)
            self._count_dropped(result, usable)

        self._untrained = 0 if result.verdict == "finished" else self._untrained + 1
        if self._untrained == self._patience or hopeless:
            why = f"{self._untrained} groups in a row were not trained"
            why = "the data ran out before one group was trained" if hopeless else why
            shown = result.summaries()[:1] if result.verdict == "filtered" else []
            last = f"{result.verdict}: {result.reason}" + "".join(f". {_show(each)}" for each in shown)
            self.stuck = self.stuck or f"{why}. The last, {row}, was {last}"

    def skipped_all(self, curriculum: str | None, rows: int) -> None:
        why = f"the curriculum {curriculum} skipped the last {rows:,} rows"
        self.stuck = self.stuck or f"the data ran out before one group was trained: {why}"

    def check_gap(self, line: dict[str, Any], *, is_fp32: bool) -> None:
        gap = line.get("logprob_gap_by_lag", {}).get("0", 0)
        if gap > (STALE_CACHE_GAP if line["lag_max"] else FP32_GAP if is_fp32 else BF16_GAP):
            found = f"on the same weights, the engine's and learner's logprobs differ by {gap:#.2g}"
            advice = "try --no-fast-path or another --engine"
            if line["lag_max"]:
                advice = f"lower --lr, since the KV cache outlives an update, or {advice}"
            self.warn("gap", f"{found}, which is more than rounding explains; {advice}")

    def stepped(self, line: dict[str, Any], sample: TrajectorySummary, *, compares_rewards: bool) -> None:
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

    def _count_dropped(self, result: GroupResult, usable: int) -> None:
        """An episode that is dropped is never penalised, so the model may learn to cause such errors."""
        size, failed = result.lease.group_size, result.reason and result.verdict != "filtered"
        self._dropped.append(max(0, size - usable) if failed else 0)
        dropped, total = sum(self._dropped), size * len(self._dropped)
        if self._dropped[-1] and dropped >= max(MIN_DROPPED, DROPPED_SHARE_WARNING * total):
            of_rl = "episodes were dropped, so the model is not penalised for them"
            what = "rows failed, and are not trained on" if self._is_supervised else of_rl
            count = f"{dropped} of the last {total} {what}"
            self.warn("dropped", f"{count}. The last: {result.reason.strip().splitlines()[-1]}")


def _show(sample: TrajectorySummary) -> str:
    return f"This sample scored {sample.reward}: {sample.text[:200]!r}"
