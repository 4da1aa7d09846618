"""The workload that every arm of the throughput benchmark runs, and how its speed is measured."""

import itertools
import random
import statistics
import zlib
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from asyncrl import Sampling, load_rows
from asyncrl.envs import arithmetic, gsm8k
from asyncrl.types import Row

BLOCK = 3  # steps; asynchronous batches finish in waves of 1 + run_ahead


class Workload(Struct, frozen=True):
    model: str
    data: str
    groups_per_step: int
    max_new_tokens: int
    lr: float
    group_size: int = 8

    @property
    def sampling(self) -> Sampling:
        return Sampling(max_new_tokens=self.max_new_tokens)

    def rows(self, real_steps: int, varying_steps: int = 0) -> list[dict[str, Any]]:
        """The same prompts in the same order for every arm. The later ones get the reward that varies."""
        if self.data == "word-problems":
            rows = arithmetic.word_problems(1000)
        else:
            rows = list(gsm8k.load() if self.data == "gsm8k" else load_rows(self.data))
        random.Random(0).shuffle(rows)
        real, count = (self.groups_per_step * steps for steps in (real_steps, real_steps + varying_steps))
        return [
            {"question": row["question"], "answer": str(row["answer"]), "varies": number >= real}
            for number, row in enumerate(itertools.islice(itertools.cycle(rows), count))
        ]


def reward(completion: str, row: Row) -> float:
    """With `varies`, a little noise makes every group's advantages nonzero, so the learner skips none."""
    noise = zlib.crc32(completion.encode()) / 2**32 / 100 if row["varies"] else 0
    return gsm8k.score(completion, row["answer"]) + noise


def speed(steps: Sequence[dict[str, Any]], block: int = 1) -> dict[str, float]:
    """Trained completion tokens a second. The spread is the standard deviation over blocks of steps."""

    def rate(some: Sequence[dict[str, Any]]) -> float:
        return float(sum(step["completion_tokens"] for step in some) / sum(step["seconds"] for step in some))

    rates = [rate(steps[start : start + block]) for start in range(0, len(steps), block)]
    means = {
        name: statistics.fmean(step[name] for step in steps)
        for name in ("length_mean", "lag_mean", "logprob_gap_mean", "pause_seconds")
        if name in steps[0]
    }
    spread = statistics.stdev(rates) if len(rates) > 1 else 0.0
    return {"tokens_per_second": rate(steps), "spread": spread, "steps": len(steps), **means}


def curve(steps: Sequence[dict[str, Any]]) -> list[tuple[float, float]]:
    """Reward against seconds of training."""
    times = itertools.accumulate(step["seconds"] for step in steps)
    return [(round(time, 1), round(step["reward_mean"], 4)) for time, step in zip(times, steps, strict=True)]
