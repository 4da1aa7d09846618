"""Looks for leaks over 2,000 scripted steps with drops and checkpoints. The last line is JSON."""

import argparse
import json
import statistics
import tempfile
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import ray
from overhead import reward

from asyncrl import Sampling, SingleTurn
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.pipelines import Pipeline
from asyncrl.pipelines.cluster import ray_cluster
from asyncrl.testing.fakes import ScriptedEngine, ScriptedTrainer


def sample(out: Path) -> dict[str, float]:
    actors = [p for p in psutil.Process().children(recursive=True) if "Actor" in p.name()]
    infos = [process.memory_info() for process in (psutil.Process(), *actors)]
    store = [
        each().get("object_store_memory", 0) for each in (ray.cluster_resources, ray.available_resources)
    ]
    return {
        "memory_mb": sum(info.rss - getattr(info, "shared", 0) for info in infos) / 1e6,
        "object_store_mb": (store[0] - store[1]) / 1e6,
        "open_files": sum(actor.num_fds() for actor in actors),
        "checkpoints": len(list(out.glob("checkpoints/step-*"))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    graph = Pipeline()
    engine = partial(ScriptedEngine, seconds=lambda prompt: 60 if prompt.endswith("0") else 0.001)
    generator = graph.add(Generator("scripted", SingleTurn(reward), engine=engine))
    rows = [{"prompt": f"row {number}"} for number in range(1000)]
    pacing: Any = {"max_staleness": 2, "run_ahead": 2, "on_stale": "drop", "shuffle": False}
    buffer = graph.add(Buffer(rows, 4, 4, Sampling(max_new_tokens=4096), **pacing))
    learner = graph.add(Learner("scripted", ranks=2, trainer=ScriptedTrainer, token_budget=16384))
    graph.chain(buffer.leases, generator, buffer, learner, graph.add(Broadcaster()), generator.weights)

    samples: list[dict[str, float]] = []
    finished = threading.Event()
    with ray_cluster.connect(), tempfile.TemporaryDirectory() as out:

        def watch() -> None:
            while not finished.wait(1):
                with suppress(psutil.Error):
                    samples.append(sample(Path(out)))

        (watcher := threading.Thread(target=watch, daemon=True)).start()
        last = graph.run(steps=parser.parse_args().steps, out=out, quiet=True).metrics[-1]
        finished.set()
        watcher.join()

    quarter = len(samples) // 4
    windows = samples[quarter : 2 * quarter], samples[-quarter:]
    figures = {
        name: [round(statistics.median(s[name] for s in w), 1) for w in windows] for name in samples[0]
    }
    print(
        json.dumps({"steps": last["step"], "stale": last["groups_stale"], "second_and_last_quarter": figures})
    )


if __name__ == "__main__":
    main()
