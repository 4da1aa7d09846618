"""Tells a collapse from noise, by each step's metrics alone. docs/faults.md states the rules."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from asyncrl.errors import RunError
from asyncrl.storage.checkpoints import Checkpoints

WINDOW = 8  # steps for which a change must last
HISTORY = 128  # steps that say what is usual
STANDARD_ERRORS = 4  # taken off a mean, since the best of many means is a lucky one
EVIDENCE = 20  # the log-likelihood ratio that means a collapse
BLOW_UP = 10  # times the usual value
LEAST_GAP, MOST_GAP = 0.1, 0.4  # a smaller logprob gap has never blown up, and a larger one always has
ROLLBACK_ADVICE = "With --on-collapse rollback, the run goes back to it and halves the learning rate"


class Collapsed(RunError):
    def __init__(self, what: str, healthy_version: int) -> None:
        super().__init__(what, healthy_version)
        self.what, self.healthy_version = what, healthy_version

    def explain(self, checkpoints: Checkpoints, advice: str) -> str:
        healthy = checkpoints.newest_up_to(self.healthy_version) or "the model that the run started from"
        return f"{self.what}. The last healthy checkpoint is {healthy}. {advice}"


class CollapseDetector:
    def __init__(self, healthy_version: int = 0) -> None:
        self.healthy_version = healthy_version  # the newest whose samples were seen to be good
        self.has_reported = False  # the current collapse
        self._reward = _RewardFall()
        self._gradient = _BlowUp("the gradient norm")
        self._gap = _BlowUp("the logprob gap between sampler and learner", LEAST_GAP, MOST_GAP)
        self._step = self._last_good_step = 0

    @property
    def healthy_version_at_end(self) -> int:
        """The last versions are never sampled from. They count as healthy if nothing suggests otherwise."""
        return self._step if self._step == self._last_good_step else self.healthy_version

    def add(self, line: Mapping[str, Any]) -> Collapsed | None:
        """Returns each collapse once."""
        self._step, reward = line["step"], line["reward_mean"]
        if reward is not None:
            self._reward.add(reward, line.get("reward_min", min(reward, 0)))
        if (
            line["groups_varied"] or reward is None
        ):  # or the gradient is about zero, which is not its usual size
            self._gradient.add(line["grad_norm"])
        self._gap.add(line["logprob_gap_mean"])

        signs = self._reward, self._gap, self._gradient
        if not any(sign.is_suspect for sign in signs):
            self._last_good_step, self.has_reported = self._step, False
            self.healthy_version = max(self.healthy_version, self._step - 1 - line["lag_max"])
        elif not self.has_reported and (cause := next(filter(None, (sign.alarm for sign in signs)), None)):
            self.has_reported = True
            when = f"training has collapsed since step {self._last_good_step + 1}"
            return Collapsed(f"{when}: by step {self._step}, {cause}", self.healthy_version)
        return None


class _RewardFall:
    """Page's CUSUM test, for a fall from the best level so far to what the worst samples get."""

    def __init__(self) -> None:
        self._means: deque[float] = deque(maxlen=HISTORY)
        self._lowest: deque[float] = deque(maxlen=WINDOW)
        self._level, self._floor = -math.inf, math.inf
        self._shown = self._noise = 0.0  # the mean that gave the level, and the deviation of its steps
        self._evidence = self._doubt = 0.0  # of a fall by half of the way to the floor, and by a quarter
        self.alarm: str | None = None

    @property
    def is_suspect(self) -> bool:
        return self._doubt > 0

    def add(self, mean: float, lowest: float) -> None:
        self._means.append(mean)
        self._lowest.append(lowest)
        means = list(self._means)
        if len(means) < WINDOW:
            return
        # Differences of neighbours measure the noise, and leave out the trend.
        noise = _rms([(b - a) / math.sqrt(2) for a, b in itertools.pairwise(means)])
        if (span := self._level - self._floor or abs(self._level)) > 0:
            self._weigh(means[-WINDOW:], span, max(noise, self._noise, span / 100))
        if not self.is_suspect:
            self._floor = min(self._floor, statistics.median(self._lowest))
        for size in (WINDOW, 4 * WINDOW, HISTORY):
            average = statistics.fmean(window := means[-size:])
            deviation = max(noise, _rms([each - average for each in window]))
            if (level := average - STANDARD_ERRORS * deviation / math.sqrt(len(window))) > self._level:
                self._level, self._shown, self._noise = level, average, deviation

    def _weigh(self, recent: Sequence[float], span: float, noise: float) -> None:
        half, quarter = self._level - span / 2, self._level - span / 4
        # Both sums have a ceiling, so that a recovery is seen in a few steps.
        self._evidence = min(max(0, self._evidence + (half - recent[-1]) * span / noise**2), 2 * EVIDENCE)
        self._doubt = min(max(0, self._doubt + (quarter - recent[-1]) / span), WINDOW / 4)
        stays_down = sum(each < half for each in recent) >= WINDOW - 1
        fall = f"the reward has fallen from {self._shown:.3g} to {statistics.median(recent):.3g}"
        self.alarm = fall if stays_down and self._evidence >= EVIDENCE else None


class _BlowUp:
    """A value that is far above its usual size in most of the last steps."""

    def __init__(self, name: str, least: float = 0, most: float = math.inf) -> None:
        self._name, self._least, self._most = name, least, most
        self._recent: deque[float] = deque(maxlen=WINDOW)
        self._earlier: deque[float] = deque(maxlen=HISTORY)
        self.is_suspect = False
        self.alarm: str | None = None

    def add(self, value: float | None) -> None:
        """A value that is not finite is logged as None."""
        if len(self._recent) == WINDOW and not self.alarm and 0 < self._recent[0] < math.inf:
            self._earlier.append(self._recent[0])
        self._recent.append(math.inf if value is None or math.isnan(value) else value)
        known = len(self._earlier) >= WINDOW
        usual = sorted(self._earlier)[len(self._earlier) * 9 // 10] if known else 0
        limit = min(self._most, max(self._least, BLOW_UP * usual)) if known else self._most
        over = sum(each > limit for each in self._recent)
        self.is_suspect = over > 1 or self._recent[-1] > min(limit, max(limit / 3, 2 * usual))
        before = f" from under {usual:.2g}" * known
        rise = f"{self._name} has risen{before} to {statistics.median(self._recent):.2g}"
        self.alarm = rise if over >= WINDOW - 2 else None


def _rms(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))
