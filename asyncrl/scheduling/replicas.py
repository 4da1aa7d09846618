"""Tracks the engines that a run may have, and decides when it stops waiting for those without a GPU."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

# pending: Ray has given it no process yet. leaving: it has failed, or is yet to be asked for.
State = Literal["pending", "loading", "working", "leaving"]


class Replicas:
    """Callers pass the current time, so tests need no clock."""

    def __init__(self, names: Iterable[str], wanted: int, start_seconds: float) -> None:
        """The run begins with `wanted` engines if it can. A process starts within `start_seconds`."""
        self._states: dict[str, State] = dict.fromkeys(names, "leaving")
        self._counts = Counter(self._states.values())
        self._wanted, self._start_seconds = wanted, start_seconds
        self._last_asked = 0.0
        self.changes = 0

    def set(self, name: str, state: State, now: float) -> None:
        self._counts[self._states[name]] -= 1
        self._counts[state] += 1
        self._states[name] = state
        self.changes += 1
        if state == "pending":
            self._last_asked = now

    @property
    def working(self) -> int:
        return self._counts["working"]

    @property
    def is_complete(self) -> bool:
        return self.working >= self._wanted

    def seconds_until_short(self, now: float) -> float | None:
        """If nothing changes for this long, no engine is on its way, since the cluster lacks the GPUs.

        None while one is on its way, or if none is missing.
        """
        if self._counts["loading"] or self._counts["leaving"] or not self._counts["pending"]:
            return None
        return max(0, self._last_asked + self._start_seconds - now)

    def __str__(self) -> str:
        return f"{self.working} of {len(self._states)} engine{'s' * (len(self._states) > 1)}"
