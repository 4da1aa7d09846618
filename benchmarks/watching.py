"""Measures the cost of monitoring in CPU time, which other load barely affects. The last line is JSON."""

import argparse
import json
import os
import pty
import random
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from asyncrl import Reply, Sampling, SingleTurn
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.engines import Sample
from asyncrl.models.chat import Chat, load_tokenizer
from asyncrl.monitoring import live
from asyncrl.pipelines import Pipeline, Wandb
from asyncrl.pipelines.runtime import queue_depths
from asyncrl.report import write_report
from asyncrl.rollout.conversation import Turn, text_versions
from asyncrl.rollout.timers import Timers
from asyncrl.scheduling.metrics import StepTimes
from asyncrl.storage.run_folder import RunFolder
from asyncrl.testing.fakes import ScriptedEngine, ScriptedTrainer
from asyncrl.types import Row

STEPS, WARM, GENERATORS, GROUP_SIZE, TOKENS = 24, 8, 4, 8, 256
TIMES = 20  # each monitor runs this many times as often as usual, to stand out from Ray's idle load
SENTENCE = "She sells 16 - 3 - 4 = 9 eggs a day, and so makes 9 * 2 = $18. "


async def reward(completion: str, row: Row) -> float:
    return float(ord(completion[0]))


class CpuTimeLogger:
    """A logger that reads the CPU time of the driver, the actors and W&B's service, at two steps."""

    def __init__(self) -> None:
        self.readings: list[tuple[float, float]] = []

    def log(self, kind: str, line: dict[str, Any]) -> None:
        if kind == "metrics" and line["step"] in (WARM, STEPS - 2):
            me = psutil.Process()
            ours = [p for p in me.children(recursive=True) if p.name().startswith(("ray::", "wandb"))]
            seconds = sum(sum(p.cpu_times()[:2]) for p in [me, *ours])
            self.readings.append((time.monotonic(), seconds - time.thread_time()))  # minus this thread's


class Repeating(Wandb):
    def log(self, kind: str, line: dict[str, Any]) -> None:
        for _ in range(TIMES):
            super().log(kind, line)


def train(arm: str, out: Path) -> None:
    """Runs one idle step a second, since the live view costs the same whatever the run does."""
    graph, cpu_time = Pipeline(), CpuTimeLogger()
    rows = [{"prompt": SENTENCE}] * 1000
    generator = graph.add(Generator("scripted", SingleTurn(reward), GENERATORS, ScriptedEngine))
    buffer = graph.add(Buffer(rows, GENERATORS, GROUP_SIZE, Sampling(max_new_tokens=TOKENS)))
    learner = graph.add(Learner("scripted", trainer=partial(ScriptedTrainer, seconds=1), checkpoint_every=0))
    graph.chain(buffer.leases, generator, buffer, learner, graph.add(Broadcaster()), generator.weights)
    loggers = [cpu_time, *([Repeating("watching", mode="offline")] if arm == "wandb" else [])]
    queue_depths.POLL_SECONDS /= TIMES
    live.FRAMES_A_SECOND *= TIMES
    graph.run(steps=STEPS, out=out, quiet=arm != "view", loggers=loggers)
    (began, before), (ended, after) = cpu_time.readings
    (out / "cpu").write_text(str((after - before) / (ended - began)))


def cores_used(arm: str) -> float:
    """Returns the cores used by a separate run of this arm, on a 160-column terminal."""
    ours, theirs = pty.openpty()
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, __file__, "--arm", arm, "--out", out]
        env = os.environ | {"TERM": "xterm", "COLUMNS": "160"}
        with subprocess.Popen(command, stdout=theirs, env=env) as run:
            os.close(theirs)
            with suppress(OSError):
                while os.read(ours, 65536):
                    pass
        os.close(ours)
        if run.returncode:
            sys.exit(f"the arm {arm} failed")
        return float(Path(out, "cpu").read_text())


def watchers(repeats: int) -> dict[str, Any]:
    arms = ("quiet", "view", "wandb")
    rounds = [{arm: round(1000 * cores_used(arm), 1) for arm in arms} for _ in range(repeats)]
    added = {
        arm: round(statistics.median(r[arm] - r["quiet"] for r in rounds) / TIMES, 1) for arm in arms[1:]
    }
    return {"cpu_ms_per_second": rounds, "added_at_the_usual_rate": added}


def accounting(model: str) -> dict[str, Any]:
    """Times the bookkeeping that every run does, with or without monitoring."""
    chat, generator, times = Chat(load_tokenizer(model, {})), Timers(), StepTimes()

    def group() -> None:
        for _ in range(GROUP_SIZE):
            timers = Timers(generator)
            with timers.engine:
                pass
            with timers.reward:
                pass
            text_versions(single, chat)
        times.worked(generator.take(), GENERATORS)
        times.group_returned(timers.take(), 1)
        times.wait("groups", 0)

    tokens = list(chat.encode(SENTENCE * TOKENS)[:TOKENS])
    reply = Reply(chat.decode(tokens), tokens, [], "stop", 0)
    single, mixed = (
        [Turn((), Sample(tokens, [], spans, "stop"), reply, None)]
        for spans in (((0, TOKENS),), ((0, TOKENS // 2), (1, TOKENS // 2)))
    )
    return {
        "microseconds_per_trajectory": round(_microseconds(group) / GROUP_SIZE, 1),
        "more_if_it_spans_versions": round(_microseconds(partial(text_versions, mixed, chat)), 1),
    }


def report() -> dict[str, Any]:
    """Times the report for a synthetic run of a million trajectories."""
    steps, groups, rng = 2000, 64, random.Random(0)
    with tempfile.TemporaryDirectory() as out:
        (folder := RunFolder(out)).begin({"identity": {}}, None)
        for step in range(1, steps + 1):
            said = {"text": SENTENCE * 10, "reward": 1, "versions": [[step - 1, TOKENS]]}
            group = {"source": "train", "epoch": 0, "outcome": "trained", "step": step, "generator": 0}
            group |= {"leased_at": step - 2, "finished_at": step - 1, "trajectories": [said] * GROUP_SIZE}
            folder.append("groups", [group | {"row": step * groups + n} for n in range(groups)])
            line = {"step": step, "elapsed": step, "seconds": 1, "train_seconds": 1, "max_staleness": 0}
            line |= {"reward_mean": rng.random(), "lag_mean": 0, "lag_max": 0}
            folder.append("metrics", [line | {"completion_tokens": groups * GROUP_SIZE * TOKENS}])
        began = time.process_time()
        page = write_report([out])
        return {
            "trajectories": steps * groups * GROUP_SIZE,
            "log_mb": round(Path(out, "groups.jsonl").stat().st_size / 1e6),
            "cpu_seconds": round(time.process_time() - began, 1),
            "page_kb": round(page.stat().st_size / 1e3),
        }


def _microseconds(call: Callable[[], Any]) -> float:
    return 1e6 * statistics.median(timeit.repeat(call, timer=time.process_time, number=1000, repeat=9)) / 1000


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=("watchers", "accounting", "report"))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    parser.add_argument("--arm", help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.arm:
        train(flags.arm, flags.out)
    else:
        parts = {
            "watchers": partial(watchers, flags.repeats),
            "accounting": partial(accounting, flags.model),
            "report": report,
        }
        print(json.dumps({name: parts[name]() for name in flags.only or parts}))
