"""How long a stop takes, and so when it must begin for the run to keep within its time limit."""

import math
from collections.abc import Mapping
from typing import Any

from asyncrl.config.job import Job

WRITE_SPEED = 100e6  # bytes a second, which a shared file system should manage
EXIT_SECONDS = 30


class StopTimes:
    def __init__(self, job: Job, checkpoint_bytes: int) -> None:
        self._limit = job.time_limit or math.inf
        self._step, self._save = 0.0, checkpoint_bytes / WRITE_SPEED  # the longest of each

    def add(self, line: Mapping[str, Any]) -> None:
        self._step = max(self._step, line["train_seconds"])
        self._save = max(self._save, line["wait_seconds"].get("saving", 0), line.get("save_seconds") or 0)

    @property
    def needed(self) -> float:
        """The seconds to allow for a step to end and be saved."""
        return 2 * (self._step + self._save)

    @property
    def stop_at(self) -> float:
        """Seconds from the start. At least half of the time is left for training."""
        return max(self._limit / 2, self._limit - self.needed - EXIT_SECONDS)
