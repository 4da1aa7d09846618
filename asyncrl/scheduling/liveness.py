"""Tells frozen work from slow work, and decides when a run has had too many restarts."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

SLOWDOWN = 5  # work may be silent for this many times as long as it has ever been


class Silence:
    """How long one kind of work has been waiting without a result.

    Callers pass the seconds between their checks. So a job that is suspended as a whole is not silent.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self.has_worked = False
        self._longest = 0.0  # that ended with a result
        self._waiting = 0
        self._answered = False  # since the last check

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Wraps a call. One that is cancelled has given no result."""
        self._waiting += 1
        try:
            yield
        except Exception:
            self._answered = True
            raise
        else:
            self.worked()
        finally:
            self._waiting -= 1

    def worked(self) -> None:
        self.has_worked = self._answered = True

    def check(self, interval: float) -> None:
        if self._answered:
            self._longest, self.seconds, self._answered = max(self._longest, self.seconds), 0, False
        elif self._waiting:
            self.seconds += interval

    def exceeds(self, limit: float) -> bool:
        return self.seconds >= max(limit, SLOWDOWN * self._longest)


class _Failure(Struct, frozen=True):
    cause: str
    at: float
    step: int | None


class RestartBudget:
    """Allows `limit` failures in any `window` seconds."""

    def __init__(self, limit: int, window: float) -> None:
        self._limit, self._window = limit, window
        self._failures: list[_Failure] = []
        self._step: int | None = None  # the furthest; a server has none

    def reached(self, step: int) -> None:
        """A failure counts until the run gets further than it was, or a slow crash loop would never end."""
        self._step = max(self._step or 0, step)

    def rolled_back(self, step: int) -> None:
        self._step = step

    def count(self, cause: str, now: float) -> str | None:
        """Returns which restart this is, if one is allowed."""
        self._failures = [*self._recent(now), _Failure(cause, now, self._step)]
        count = len(self._failures)
        return f"restart {count} of at most {self._limit}" if count <= self._limit else None

    def why_spent(self, now: float) -> str | None:
        """Returns a message if the limit is exceeded. The first cause leads: the rest may follow from it."""
        recent = self._recent(now)
        if len(recent) <= self._limit:
            return None
        last = f"Given up after {self._limit} restarts (see --max-restarts and --restart-window)"
        return recent[0].cause + (f"\n\n{last}. The last cause: {recent[-1].cause}" if self._limit else "")

    def _recent(self, now: float) -> list[_Failure]:
        return [
            each
            for each in self._failures
            if now - each.at < self._window or (each.step is not None and each.step == self._step)
        ]
