"""Measures the runtime's overhead: real Ray actors, a scripted engine and learner. The last line is JSON."""

import argparse
import json
import statistics
import tempfile
import threading
import zlib
from contextlib import suppress
from functools import partial

import psutil

from asyncrl import Policy, Sampling, SingleTurn
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.pipelines import Pipeline
from asyncrl.pipelines.cluster import ray_cluster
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


def run(scale: int, tail: OnStale | None) -> dict[str, float]:
    graph = Pipeline()
    engine = partial(ScriptedEngine, seconds=lambda _: EPISODE_SECONDS) if tail else ScriptedEngine
    trainer = partial(ScriptedTrainer, seconds=STEP_SECONDS if tail else 0)
    rows = [{"prompt": f"{number:0100}"} for number in range(ROWS * scale)]
    sampling = Sampling(max_new_tokens=TOKENS)
    generator = graph.add(Generator("scripted", long_tail if tail else SingleTurn(reward), engine=engine))
    buffer = graph.add(Buffer(rows, GROUPS_PER_STEP * scale, GROUP_SIZE, sampling, on_stale=tail or "wait"))
    learner = graph.add(Learner("scripted", trainer=trainer, token_budget=16384, checkpoint_every=0))
    graph.chain(buffer.leases, generator, buffer, learner, graph.add(Broadcaster()), generator.weights)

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


WORKLOADS: dict[str, tuple[int, OnStale | None]] = {
    "usual": (1, None),
    "tenfold": (10, None),
    "tail-wait": (1, "wait"),
    "tail-drop": (1, "drop"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    results = {}
    for name in parser.parse_args().workloads:
        results[name] = run(*WORKLOADS[name])
        print(f"{name:10}", *(f"{key} {value}" for key, value in results[name].items()), sep="  ", flush=True)
    print(json.dumps(results))
