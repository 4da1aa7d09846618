"""Computes each step's metrics."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from asyncrl.types import Outcome, is_valid
from asyncrl.wire import GroupResult, TrajectorySummary

_OUTCOMES = ("trained", "filtered", "stale", "failed")


class Means:
    """Running means over trajectories: the reward, its parts, the length, and the numbers in `info`."""

    def __init__(self) -> None:
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()

    def add_trajectory(self, trajectory: TrajectorySummary) -> None:
        self._add("reward_mean", trajectory.reward)
        self._add("length_mean", trajectory.length)
        self._add("truncated_mean", trajectory.sequences[-1].finish == "length")
        for name, part in trajectory.parts.items():
            self._add(f"reward/{name}", part)
        for name, value in trajectory.info.items():
            self._add(f"info/{name}", value)

    def result(self) -> dict[str, float | None]:
        means = {name: total / self._counts[name] for name, total in self._sums.items()}
        return {"reward_mean": None, **means}

    def _add(self, name: str, value: object) -> None:
        if isinstance(value, (float, int)) and math.isfinite(value):
            self._sums[name] += value
            self._counts[name] += 1


def by_source(sources: Sequence[str], groups: Sequence[Sequence[TrajectorySummary]]) -> dict[str, Any]:
    """Returns the batch's means for each data source."""
    means: defaultdict[str, Means] = defaultdict(Means)
    for source, group in zip(sources, groups, strict=True):
        for trajectory in group:
            means[source].add_trajectory(trajectory)
    return {
        f"source/{source}/{name}": value
        for source, each in means.items()
        for name, value in {"groups": sources.count(source), **each.result()}.items()
    }


def _is_varied(group: Sequence[TrajectorySummary]) -> bool:
    return len({t.reward for t in group if is_valid(t.reward)}) > 1


def _standard_error(groups: Sequence[Sequence[TrajectorySummary]]) -> float | None:
    """Of the mean reward. Samples of one row are alike, so each group counts once."""
    rewards = ([t.reward or 0 for t in group if is_valid(t.reward)] for group in groups)
    means = [sum(each) / len(each) for each in rewards if each]
    if (count := len(means)) < 2:
        return None
    centre = sum(means) / count
    return math.hypot(*(each - centre for each in means)) / math.sqrt(count * (count - 1))


class Counts(Struct):
    """Totals for the whole run, saved in its checkpoints."""

    outcomes: dict[str, int] = {}
    episodes_lost: int = 0
    trained_tokens: int = 0
    trained_episodes: int = 0
    stale_tokens: int = 0
    stale_episodes: int = 0
    reward_errors: int = 0
    rewards_invalid: int = 0
    unproven_sources: dict[str, tuple[int, str]] = {}  # see SourceFailures
    sampled_tokens: int = 0
    sampled_groups: int = 0
    varied_groups: int = 0  # of those
    skipped: dict[str, int] = {}  # rows, by source

    @property
    def rows_skipped(self) -> int:
        return sum(self.skipped.values())

    @property
    def rows_settled(self) -> int:
        return sum(self.outcomes.get(name, 0) for name in _OUTCOMES) + self.rows_skipped

    def length_by_data(self, steps: int, rows: int | None, batch: int) -> float | None:
        """The length of a run over `rows`, if each step took as many as the `steps` so far did on average.

        So a schedule follows the data when rows are filtered or skipped, or a resume changes the batch size.
        """
        if rows is None or not (settled := self.rows_settled):
            return None
        left = batch * max(1, math.ceil((rows - settled) / batch))
        return steps * (settled + left) / settled

    @property
    def drop_shortening(self) -> float:
        """The fraction by which dropping stale groups has lowered the mean length of trained episodes."""
        if not self.stale_episodes:
            return 0.0
        offered = (self.trained_tokens + self.stale_tokens) / (self.trained_episodes + self.stale_episodes)
        return 1 - self.trained_tokens / self.trained_episodes / offered


class StepTimes:
    """A step's time: what the learner waited for, which parts were busy, and where groups spent theirs."""

    def __init__(self) -> None:
        self._waits: defaultdict[str, float] = defaultdict(float)
        self._busy: defaultdict[str, float] = defaultdict(float)
        self._groups: defaultdict[str, float] = defaultdict(float)
        self._cause: str | None = None
        self._since = 0.0

    def wait(self, cause: str | None, now: float) -> None:
        """Records that the learner now waits for `cause`, or with None, that it is training."""
        if self._cause:
            self._waits[self._cause] += now - self._since
        self._cause, self._since = cause, now

    def worked(self, busy: Mapping[str, float], generators: int) -> None:
        """Adds busy seconds, averaged over the generators. A stage's are already averaged over replicas."""
        for part, seconds in busy.items():
            self._busy[part] += seconds if part.startswith("stage/") else seconds / max(generators, 1)

    def group_returned(self, spent: Mapping[str, float], seconds: float) -> None:
        """Records a group that returned `seconds` after its lease. Time not in `spent` counts as queueing."""
        for place, part in spent.items():
            self._groups[place] += part
        self._groups["queues"] += max(0, seconds - sum(spent.values()))

    def step(self) -> dict[str, dict[str, float]]:
        line = {}
        for name, seconds in (("wait", self._waits), ("busy", self._busy), ("group", self._groups)):
            line[f"{name}_seconds"] = {part: round(value, 4) for part, value in seconds.items() if value}
            seconds.clear()
        return line


class StepMetrics:
    """Counts what the buffer sees, and returns a line of metrics at the end of each step."""

    def __init__(self, counts: Counts, elapsed: float) -> None:
        self.counts = counts
        self._overlapped = 0
        self._paused = 0.0
        self._loads: list[tuple[int, int, float]] = []
        self._last_end = elapsed
        self._flat = 0, 0.0  # see `take_flat`

    def arrived(self, result: GroupResult, usable: Sequence[TrajectorySummary], *, training: bool) -> None:
        self.counts.varied_groups += _is_varied(usable)
        self._overlapped += result.sampled * training
        self.counts.episodes_lost += max(0, result.lease.group_size - len(usable))
        self.counts.reward_errors += result.reward_errors
        self.counts.rewards_invalid += result.rewards_invalid

    def sampled(self, result: GroupResult) -> None:
        """Counts a training lease's result, whatever becomes of it."""
        self.counts.sampled_tokens += result.sampled
        self.counts.sampled_groups += 1

    def loaded(self, generator: int, version: int, paused: float, now: float) -> None:
        self._paused = max(self._paused, paused)
        self._loads.append((generator, version, now))

    def dropped(self, result: GroupResult) -> None:
        """Counts a stale group. One that was cancelled counts with the tokens that it had sampled."""
        self.counts.stale_tokens += result.sampled
        self.counts.stale_episodes += result.lease.group_size

    def filtered_as_flat(self, reward: float) -> None:
        self._flat = self._flat[0] + 1, self._flat[1] + reward

    def take_flat(self) -> tuple[int, float]:
        """The number of groups filtered as flat since the last call, and the sum of their mean rewards."""
        flat, self._flat = self._flat, (0, 0.0)
        return flat

    def with_flat(self, mean: float, groups: int) -> float:
        """The mean reward of these groups and those that `take_flat` takes."""
        count, total = self.take_flat()
        return (mean * groups + total) / (groups + count)

    def settled(self, outcome: Outcome) -> None:
        self.counts.outcomes[outcome] = self.counts.outcomes.get(outcome, 0) + 1

    def skipped(self, source: str) -> None:
        self.counts.skipped[source] = self.counts.skipped.get(source, 0) + 1

    def step(
        self, step: int, groups: Sequence[Sequence[TrajectorySummary]], started: float, ended: float
    ) -> dict[str, Any]:
        trajectories = [trajectory for group in groups for trajectory in group]
        means = Means()
        for trajectory in trajectories:
            means.add_trajectory(trajectory)
        spans = [trajectory.versions for trajectory in trajectories]
        lags = [step - 1 - min((version for version, _ in each), default=step - 1) for each in spans]
        tokens = sum(count for each in spans for _, count in each)
        counts = self.counts
        counts.trained_tokens += tokens
        counts.trained_episodes += len(trajectories)
        varied = sum(map(_is_varied, groups))

        line = {
            "step": step,
            "seconds": ended - self._last_end,
            "elapsed": ended,
            "train_seconds": ended - started,
            "pause_seconds": self._paused,
            "weights_loaded": self._loads,
            **means.result(),
            "reward_min": min((t.reward or 0 for t in trajectories if is_valid(t.reward)), default=None),
            "reward_stderr": _standard_error(groups),
            "lag_mean": sum(lags) / len(lags),
            "lag_max": max(lags),
            "lag_counts": [lags.count(lag) for lag in range(max(lags) + 1)],
            "mixed_versions": sum(len(each) > 1 for each in spans),
            "completion_tokens": tokens,
            "overlapped_tokens": self._overlapped,
            "groups": len(groups),
            "groups_varied": varied,
            **{f"groups_{name}": counts.outcomes.get(name, 0) for name in _OUTCOMES},
            "rows_skipped": counts.rows_skipped,
            "sampled_tokens": counts.sampled_tokens,
            "sampled_groups": counts.sampled_groups,
            "sampled_groups_varied": counts.varied_groups,
            "episodes_lost": counts.episodes_lost,
            "reward_errors": counts.reward_errors,
            "rewards_invalid": counts.rewards_invalid,
            "drop_shortening": counts.drop_shortening,
        }
        self._last_end, self._overlapped, self._paused, self._loads = ended, 0, 0.0, []
        return line
