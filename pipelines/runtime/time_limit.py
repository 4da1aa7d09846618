"""When to stop so that the run has saved by its time limit."""

from collections.abc import Mapping
from typing import Any

WRITE_SPEED = 100e6  # bytes a second, which a shared file system should manage
EXIT_SECONDS = 30


class TimeLimit:
    def __init__(self, seconds: float, checkpoint_bytes: int) -> None:
        self._seconds = seconds
        self._step, self._save = 0.0, checkpoint_bytes / WRITE_SPEED  # the longest of each

    def add(self, line: Mapping[str, Any]) -> None:
        self._step = max(self._step, line["train_seconds"])
        self._save = max(self._save, line["wait_seconds"].get("saving", 0))

    @property
    def stop_at(self) -> float:
        """Seconds from the start. At least half of the time is left for training."""
        return max(self._seconds / 2, self._seconds - 2 * (self._step + self._save) - EXIT_SECONDS)
