"""The signs of a collapse. Each is `suspect` from its first bad step, and has an `alarm` once it is sure."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Sequence

WINDOW = 8  # steps for which a change must last
HISTORY = 128  # steps that say what is usual
STANDARD_ERRORS = 4  # taken off a mean, since the best of many means is a lucky one
FALL = 0.4  # of the way from the best level to what the worst samples get
EVIDENCE = 20  # the log-likelihood ratio that means a collapse
MIN_GROUPS = 32  # for a level from fewer steps than a window
DEEP_FALL = 0.75  # like FALL, for the t-test
T_SUSPECT, T_ALARM = 3.5, 5
BLOW_UP = 10  # times the usual value


class RewardFall:
    """Page's CUSUM test, for a fall from the best level so far.

    A short and noisy peak sets no such level. Welch's t-test finds a deep fall from one, later.
    """

    def __init__(self) -> None:
        self._means: deque[float] = deque(maxlen=HISTORY)
        self._lowest: deque[float] = deque(maxlen=WINDOW)
        self._errors: list[float] = []  # of the first steps, which are too few to show the noise
        self._groups = 0
        self._level, self._floor = -math.inf, math.inf
        self._level_mean = self._noise = 0.0  # the mean that set the level, and its steps' deviation
        self._evidence = self._suspicion = 0.0  # the CUSUM sums for a whole fall, and for half of one
        self._t = 0.0
        self.alarm: str | None = None

    @property
    def is_suspect(self) -> bool:
        return self._suspicion > 0 or self._t >= T_SUSPECT

    @property
    def is_rising(self) -> bool:
        means = list(self._means)[-4 * WINDOW :]
        before, now = means[:-WINDOW], means[-WINDOW:]
        if not before:
            return False
        error = _noise(means) * math.sqrt(1 / len(before) + 1 / WINDOW)
        return statistics.fmean(now) - statistics.fmean(before) > 2 * error

    def add(self, mean: float, lowest: float, error: float | None = None, groups: int = 0) -> None:
        """`error` is the mean's standard error, over this many groups."""
        self._means.append(mean)
        self._lowest.append(lowest)
        means = list(self._means)
        if error is not None and len(means) < WINDOW:
            self._errors.append(error)
            self._groups += groups
        if len(means) < WINDOW and self._groups < MIN_GROUPS:
            return
        noise = max(_noise(means), _rms(self._errors) if len(means) < WINDOW else 0)
        self.alarm = None
        if (span := self._level - self._floor or abs(self._level)) > 0:
            self._weigh(means[-WINDOW:], span, max(noise, self._noise, span / 100))
        self._compare_with_peak(means)
        if not self.is_suspect:
            self._floor = min(self._floor, statistics.median(self._lowest))
        for size in (WINDOW, 4 * WINDOW, HISTORY):
            average = statistics.fmean(window := means[-size:])
            deviation = max(noise, _rms([each - average for each in window]))
            if (level := average - STANDARD_ERRORS * deviation / math.sqrt(len(window))) > self._level:
                self._level, self._level_mean, self._noise = level, average, deviation

    def _weigh(self, recent: Sequence[float], span: float, noise: float) -> None:
        drop = FALL * span
        below = self._level - drop - recent[-1]
        # Both sums have a ceiling, so that a recovery is seen in a few steps.
        self._evidence = min(max(0, self._evidence + 2 * drop * below / noise**2), 2 * EVIDENCE)
        self._suspicion = min(max(0, self._suspicion + (below + drop / 2) / span), WINDOW / 4)
        stays_down = sum(each < self._level - drop for each in recent) >= WINDOW - 1
        if stays_down and self._evidence >= EVIDENCE:
            self.alarm = _fall(self._level_mean, statistics.median(recent))

    def _compare_with_peak(self, means: list[float]) -> None:
        self._t, size = 0, 2 * WINDOW
        end = max(range(size, len(means) + 1), key=lambda end: sum(means[end - size : end]), default=size)
        peak, since = means[end - size : end], means[end:][-2 * size :]
        if len(since) < WINDOW / 2:
            return
        high, low = statistics.fmean(peak), statistics.fmean(since)
        if high - low >= DEEP_FALL * (high - self._floor) > 0:
            error = math.hypot(*(statistics.stdev(each) / math.sqrt(len(each)) for each in (peak, since)))
            self._t = (high - low) / error if error else math.inf
        if self._t >= T_ALARM and len(since) >= size:
            self.alarm = self.alarm or _fall(high, low)


class BlowUp:
    """A value that is far above its usual size in most of the last steps."""

    def __init__(self, name: str, minimum: float = 0) -> None:
        """A value under `minimum` has never blown up."""
        self._name, self._minimum = name, minimum
        self._recent: deque[float] = deque(maxlen=WINDOW)
        self._earlier: deque[float] = deque(maxlen=HISTORY)
        self._alarmed = 0  # steps in a row
        self.is_suspect = False
        self.alarm: str | None = None

    def add(self, value: float | None, *, maximum: float = math.inf, is_harmless: bool = False) -> None:
        """A value over `maximum` is never usual, and a harmless one always is. None stands for not finite."""
        value = math.inf if value is None or math.isnan(value) else value
        # What has lasted long is the new usual, so that the next blow-up can be seen.
        is_new_alarm = 0 < self._alarmed < 4 * WINDOW
        if len(self._recent) == WINDOW and not is_new_alarm and 0 < self._recent[0] < math.inf:
            self._earlier.append(self._recent[0])
        self._recent.append(value)
        known = len(self._earlier) >= WINDOW
        usual = sorted(self._earlier)[len(self._earlier) * 9 // 10] if known else 0
        limit = min(maximum, max(self._minimum, BLOW_UP * usual)) if known else maximum
        over = sum(each > limit for each in self._recent)
        self.is_suspect = over > 1 or value > limit or (known and value > max(limit / 3, 2 * usual))
        before = f" from under {usual:.2g}" * known
        rise = f"{self._name} has risen{before} to {statistics.median(self._recent):.2g}"
        self.alarm = rise if over >= WINDOW - 2 else None
        if self.alarm and is_harmless:
            self._earlier.clear()
            self.alarm = None
        self._alarmed = self._alarmed + 1 if self.alarm else 0


def _fall(high: float, low: float) -> str:
    return f"the reward has fallen from {high:.3g} to {low:.3g}"


def _noise(means: Sequence[float]) -> float:
    """The standard deviation, from differences of neighbours so that a trend does not count."""
    return _rms([(b - a) / math.sqrt(2) for a, b in itertools.pairwise(means)])


def _rms(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values) or 1)
