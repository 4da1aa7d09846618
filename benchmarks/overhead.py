"""Measures the runtime's overhead: real Ray actors, a scripted engine and learner. The last line is JSON."""

import argparse
import json
import statistics
import tempfile
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from asyncrl import Policy, Sampling, SingleTurn
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.pipelines import Pipeline
from asyncrl.pipelines.cluster import ray_cluster
from asyncrl.testing import check_run
from asyncrl.testing.fakes import ScriptedEngine, ScriptedTrainer
from asyncrl.types import OnStale, Row

ROWS, STEPS, GROUPS_PER_STEP, GROUP_SIZE, TOKENS = 7_500, 30, 32, 8, 256
EPISODE_SECONDS = STEP_SECONDS = 0.1  # in the long-tail workloads


async def reward(completion: str, row: Row) -> float:
    return zlib.crc32(completion.encode()) / 2**32


async def long_tail(row: Row, policy: Policy) -> float:
    """One row in ten is hard: its episodes take twenty turns, and so twenty times as long."""
    for _ in range(20 if row["prompt"].endswith("0") else 1):
        reply = await policy.chat(row["prompt"], max_new_tokens=TOKENS // 8)
    return await reward(reply.text, row)


class Memory(threading.Thread):
    """Samples the actors' private memory (RSS minus shared), in MB."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.samples: list[float] = []
        self.finished = threading.Event()

    def run(self) -> None:
        while not self.finished.wait(0.25):
            with suppress(psutil.Error):
                actors = [p for p in psutil.Process().children(recursive=True) if "Actor" in p.name()]
                if len(actors) >= 4:
                    infos = [actor.memory_info() for actor in actors]
                    self.samples.append(sum(info.rss - getattr(info, "shared", 0) for info in infos) / 1e6)


class CpuTimes:
    """A logger. At the given steps, it reads the CPU seconds of the driver, the actors and Ray's servers."""

    def __init__(self, *steps: int) -> None:
        self._steps = steps
        self.readings: list[dict[tuple[int, str], float]] = []

    def log(self, kind: str, line: dict[str, Any]) -> None:
        if kind == "metrics" and line["step"] in self._steps:
            self.readings.append(reading := {})
            for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
                with suppress(psutil.Error):
                    reading[process.pid, process.name()[:15]] = sum(process.cpu_times()[:2])

    def seconds(self, name: str = "") -> float:
        """Between the first and the last reading, of the processes that had `name` in their names."""
        first, last = self.readings[0], self.readings[-1]
        return sum(used - first.get(each, 0) for each, used in last.items() if name[:15] in each[1])


def pipeline(rows: int, groups_per_step: int, tail: OnStale | None = None, generators: int = 1) -> Pipeline:
    graph = Pipeline()
    engine = partial(ScriptedEngine, seconds=lambda _: EPISODE_SECONDS) if tail else ScriptedEngine
    trainer = partial(ScriptedTrainer, seconds=STEP_SECONDS if tail else 0)
    prompts = [{"prompt": f"{number:0100}"} for number in range(rows)]
    sampling = Sampling(max_new_tokens=TOKENS)
    generator = graph.add(
        Generator("scripted", long_tail if tail else SingleTurn(reward), generators, engine)
    )
    buffer = graph.add(Buffer(prompts, groups_per_step, GROUP_SIZE, sampling, on_stale=tail or "wait"))
    learner = graph.add(Learner("scripted", trainer=trainer, token_budget=16384, checkpoint_every=0))
    graph.chain(buffer.leases, generator, buffer, learner, graph.add(Broadcaster()), generator.weights)
    return graph


def run_with(generators: int, groups_per_step: int) -> dict[str, float]:
    """The cost of a trajectory by the number of generators. Raises if the audit fails."""
    warm_up, measured = 4, max(20, 2560 // groups_per_step)
    cpu, length = CpuTimes(warm_up, warm_up + measured), measured + 2 * warm_up
    graph = pipeline(length * groups_per_step, groups_per_step, generators=generators)
    with ray_cluster.connect(), tempfile.TemporaryDirectory() as out:
        steps = graph.run(steps=length, out=out, quiet=True, loggers=[cpu], max_restarts=0).metrics
        check_run(out)
        sampled = {
            json.loads(line)["generator"] for line in Path(out, "groups.jsonl").read_text().splitlines()
        }
    steady = steps[warm_up : warm_up + measured]
    microseconds = 1e6 / (GROUP_SIZE * sum(step["groups"] for step in steady))
    return {
        "microseconds_per_trajectory": round(microseconds * sum(step["seconds"] for step in steady)),
        "cpu_microseconds_per_trajectory": round(microseconds * cpu.seconds()),
        **{
            f"of_{name}": round(microseconds * cpu.seconds(f"ray::{name.title()}"))
            for name in ("generator", "buffer", "broadcaster", "learner")
        },
        "generators_that_sampled": len(sampled),
    }


def run(scale: int, tail: OnStale | None) -> dict[str, float]:
    graph = pipeline(ROWS * scale, GROUPS_PER_STEP * scale, tail)
    memory = Memory()
    memory.start()
    with ray_cluster.connect(), tempfile.TemporaryDirectory() as out:
        steps = graph.run(steps=STEPS * scale, out=out, quiet=True).metrics
    memory.finished.set()

    steady, last = steps[3:-3], steps[-1]  # without the pipeline's filling and draining
    seconds = sum(step["seconds"] for step in steady)
    rate = GROUP_SIZE * sum(step["groups"] for step in steady) / seconds
    quarter = max(1, len(memory.samples) // 4)
    return {
        "trajectories_per_second": round(rate),
        "microseconds_per_trajectory": round(1e6 / rate),
        "mb_second_quarter": round(statistics.median(memory.samples[quarter : 2 * quarter])),
        "mb_last_quarter": round(statistics.median(memory.samples[-quarter:])),
        "learner_idle": round(1 - sum(step["train_seconds"] for step in steady) / seconds, 2),
        "lag_mean": round(statistics.fmean(step["lag_mean"] for step in steady), 2),
        "dropped": round(last["groups_stale"] / (last["groups_stale"] + last["groups_trained"]), 2),
        "drop_shortening": round(last["drop_shortening"], 2),
    }


WORKLOADS: dict[str, Callable[[], dict[str, float]]] = {
    "usual": partial(run, 1, None),
    "tenfold": partial(run, 10, None),
    "tail-wait": partial(run, 1, "wait"),
    "tail-drop": partial(run, 1, "drop"),
    **{f"{n}-generators-{size}": partial(run_with, n, size) for n, size in ((4, 32), (4, 512), (64, 512))},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    results = {}
    for name in parser.parse_args().workloads:
        results[name] = WORKLOADS[name]()
        print(f"{name:18}", *(f"{key} {value}" for key, value in results[name].items()), sep="  ", flush=True)
    print(json.dumps(results))
