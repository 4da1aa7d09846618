"""Learning-rate schedules: functions from the fraction of the run that is done to a factor for the rate."""

import math
from collections.abc import Callable

Schedule = Callable[[float], float]

SCHEDULES: dict[str, Schedule] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def rate_at(step: int, steps: float | None, warmup_steps: int, schedule: str | Schedule) -> float:
    """Returns the factor for this step, counted from 1. It is 1 for the first step after the warm-up."""
    if step <= warmup_steps:
        return step / (warmup_steps + 1)
    done = min(1, (step - warmup_steps - 1) / max(1, steps - warmup_steps)) if steps else 0
    return (SCHEDULES[schedule] if isinstance(schedule, str) else schedule)(done)
