"""The workloads that every arm of the throughput benchmark runs, and how speed is measured."""

import asyncio
import itertools
import math
import random
import statistics
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct
from random_qwen import WORDS

from asyncrl import Policy, Sampling, SingleTurn, load_rows
from asyncrl.envs import arithmetic, gsm8k
from asyncrl.types import Row

BLOCK = 3  # steps; asynchronous batches finish in waves of 1 + run_ahead
TAIL_PROMPT = 128
QUESTION_TOKENS = 200  # the mean length of SmolLM2-360M's answers to GSM8K
TURNS, TASK_WORDS, TOOL_WORDS, KEPT_WORDS = 10, 400, 60, 7
TOOL_SECONDS = 0.5  # the median


class Workload(Struct, frozen=True):
    kind: Literal["questions", "tail", "agent"]
    model: str
    groups_per_step: int
    max_new_tokens: int
    lr: float
    longest_prompt: int
    data: str = ""
    warm_up: int = BLOCK  # the steps before an asynchronous run is in its steady state
    varies: bool = True  # the reward, so that no group is skipped
    group_size: int = 8

    @property
    def sampling(self) -> Sampling:
        return Sampling(max_new_tokens=self.max_new_tokens)

    def env(self) -> Any:
        return {"questions": SingleTurn(reward), "tail": TailEnv(self), "agent": agent}[self.kind]

    def rows(self, steps: int) -> list[dict[str, Any]]:
        """The same rows in the same order for every arm."""
        count = self.groups_per_step * steps
        if self.kind != "questions":
            return [{"seed": seed} for seed in range(count)]
        if self.data == "word-problems":
            rows = arithmetic.word_problems(1000)
        else:
            rows = list(gsm8k.load() if self.data == "gsm8k" else load_rows(self.data))
        random.Random(0).shuffle(rows)
        return [
            {"question": row["question"], "answer": str(row["answer"]), "varies": self.varies}
            for row in itertools.islice(itertools.cycle(rows), count)
        ]


def reward(completion: str, row: Row) -> float:
    return gsm8k.score(completion, row["answer"]) + (_noise(completion) / 100 if row["varies"] else 0)


def tail_request(seed: int, member: int, limit: int) -> tuple[list[int], int]:
    """Returns a prompt and its completion's length: log-normal with a median of 600, partly by group."""
    group, own = random.Random(seed), random.Random(f"{seed}/{member}")
    length = int(600 * math.exp(group.gauss(0, 0.6) + own.gauss(0, 0.5)))
    return group.choices(range(100, 40000), k=TAIL_PROMPT), min(limit, max(16, length))


def tail_reward(tokens: Sequence[int]) -> float:
    return tokens[-1] % 100 / 100


class TailEnv:
    def __init__(self, work: Workload) -> None:
        self._work, self._begun = work, Counter[int]()

    async def rollout(self, row: Row, policy: Policy) -> float:
        member = self._begun[row["seed"]] % self._work.group_size
        self._begun[row["seed"]] += 1
        prompt, length = tail_request(row["seed"], member, self._work.max_new_tokens)
        return tail_reward((await policy.sample(prompt, max_new_tokens=length)).tokens)


async def agent(row: Row, policy: Policy) -> float:
    """Most of a reply counts as reasoning, which the template drops. The rest chooses the tool's answer."""
    messages = [{"role": "user", "content": _words(random.Random(row["seed"]), TASK_WORDS)}]
    for turn in range(1, 1 + TURNS):
        said = (await policy.chat(messages)).text.split()
        if turn < TURNS:
            reasoning, call = " ".join(said[:-KEPT_WORDS]), " ".join(said[-KEPT_WORDS:])
            tool = random.Random(call)
            await asyncio.sleep(TOOL_SECONDS * tool.lognormvariate(0, 1))
            messages.append({"role": "assistant", "content": f"<think> {reasoning} </think> {call}"})
            messages.append({"role": "user", "content": _words(tool, TOOL_WORDS)})
    return _noise(" ".join(said))


def speed(steps: Sequence[dict[str, Any]], block: int = 1) -> dict[str, float]:
    """Trained completion tokens a second. The spread is the standard deviation over blocks of steps."""

    def rate(some: Sequence[dict[str, Any]]) -> float:
        return float(sum(step["completion_tokens"] for step in some) / sum(step["seconds"] for step in some))

    rates = [rate(steps[start : start + block]) for start in range(0, len(steps), block)]
    means = {
        name: statistics.fmean(step[name] for step in steps)
        for name in (
            "length_mean",
            "lag_mean",
            "logprob_gap_mean",
            "pause_seconds",
            "train_seconds",
            "seconds",
        )
        if name in steps[0]
    }
    spread = statistics.stdev(rates) if len(rates) > 1 else 0.0
    return {"tokens_per_second": rate(steps), "spread": spread, "steps": len(steps), **means}


def curve(steps: Sequence[dict[str, Any]]) -> list[tuple[float, float]]:
    """Reward against seconds of training."""
    times = itertools.accumulate(step["seconds"] for step in steps)
    return [(round(time, 1), round(step["reward_mean"], 4)) for time, step in zip(times, steps, strict=True)]


def _noise(text: str) -> float:
    return zlib.crc32(text.encode()) / 2**32


def _words(rng: random.Random, count: int) -> str:
    return " ".join(WORDS[number] for number in rng.choices(range(40000), k=count))
