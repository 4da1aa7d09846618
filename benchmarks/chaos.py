"""Kills processes of its own runs at random, and checks that no row is lost. The last line is JSON.

The runs use real Ray actors, with a scripted engine and learner. A killed driver is started again.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from asyncrl import Group, Sampling, SingleTurn
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner, Map
from asyncrl.pipelines import Pipeline
from asyncrl.storage.audit import check_run
from asyncrl.testing.fakes import ScriptedEngine, ScriptedTrainer

ROWS, KILLS_A_RUN = 240, 5
VICTIMS = (
    "GeneratorActor",
    "StageActor",
    "BufferActor",
    "LearnerActor",
    "BroadcasterActor",
    "driver",
    "engine-child",
)


class Engine(ScriptedEngine):
    """Like vLLM, it has a child process, and breaks if that dies."""

    async def run(self) -> None:
        child = await asyncio.create_subprocess_exec("bash", "-c", "exec -a engine-child sleep infinity")
        await child.wait()
        raise RuntimeError("the engine's child has died")


async def judge(group: Group) -> Group | None:
    await asyncio.sleep(0.02)
    rewards = [zlib.crc32(trajectory.text.encode()) / 2**32 for trajectory in group.trajectories]
    return None if group.row["prompt"].endswith("3") else group.scored(rewards)


def train(out: str, seed: int) -> None:
    rng, graph = random.Random(seed), Pipeline()
    engine = partial(Engine, seconds=lambda prompt: 1 if prompt.endswith("07") else 0.1, chunks=4)
    generator = graph.add(Generator("scripted", SingleTurn(), replicas=2, engine=engine))
    rows = [{"prompt": f"row {number:03}"} for number in range(ROWS)]
    pacing: Any = {"max_staleness": rng.choice([0, 1, 3]), "on_stale": rng.choice(["wait", "drop"])}
    buffer = graph.add(Buffer(rows, 4, 4, Sampling(max_new_tokens=16), retries=0, **pacing))
    trainer = partial(ScriptedTrainer, seconds=0.2)
    learner = graph.add(Learner("scripted", ranks=2, trainer=trainer, checkpoint_every=3))
    stages = graph.add(Map(judge)), buffer, learner, graph.add(Broadcaster())
    graph.chain(buffer.leases, generator, *stages, generator.weights)
    graph.run(seed=seed, out=out, max_restarts=100, stall_timeout=120)


def audit(out: Path) -> None:
    check_run(out)
    metrics, groups = ([*map(json.loads, (out / f"{log}.jsonl").open())] for log in ("metrics", "groups"))
    assert [line["step"] for line in metrics] == list(range(1, len(metrics) + 1))
    assert sorted(line["row"] for line in groups) == list(range(ROWS)), "a row is missing or repeated"
    assert {line["outcome"] for line in groups} <= {"trained", "filtered", "stale"}
    for line in (line for line in groups if line["outcome"] == "trained"):
        lags = [line["step"] - 1 - version for t in line["trajectories"] for version, _ in t["versions"]]
        assert min(lags) >= 0 and max(lags) <= metrics[line["step"] - 1]["max_staleness"]


def one_run(seed: int, kills: int, folder: Path) -> list[str]:
    """Returns the kinds of process that were killed."""
    rng, killed = random.Random(seed), []
    victims = rng.choices(VICTIMS, k=kills)  # chosen up front, or the driver (always alive) would dominate
    descendants: set[psutil.Process] = set()
    with (folder / "log").open("w") as log:
        command = [sys.executable, __file__, "--train", str(folder / "run"), "--seed", str(seed)]
        start = partial(psutil.Popen, command, stdout=log, stderr=subprocess.STDOUT)
        driver, due = start(), time.monotonic() + rng.uniform(4, 12)
        while driver.poll() is None:
            time.sleep(0.2)
            with suppress(psutil.NoSuchProcess):
                descendants |= set(children := driver.children(recursive=True))
                if len(killed) == kills or time.monotonic() < due:
                    continue
                kind = victims[len(killed)]
                found = (
                    [driver]
                    if kind == "driver"
                    else [p for p in children if kind in "".join(p.cmdline()[:1])]
                )
                if found:
                    rng.choice(found).kill()
                    killed.append(kind)
                    due = time.monotonic() + rng.uniform(0.5, 6)
                    if kind == "driver":
                        driver.wait()
                        driver = start()
    assert driver.returncode == 0, f"the run failed:\n{(folder / 'log').read_text()}"
    audit(folder / "run")
    left = [p for p in psutil.wait_procs(descendants, timeout=15)[1] if p.status() != psutil.STATUS_ZOMBIE]
    assert not left, f"processes were left: {left}"
    return killed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--train", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.train:
        train(flags.train, flags.seed)
        return
    killed: list[str] = []
    runs = 0
    while len(killed) < flags.kills:
        with tempfile.TemporaryDirectory() as folder:
            victims = one_run(flags.seed + runs, min(KILLS_A_RUN, flags.kills - len(killed)), Path(folder))
        print(f"seed {flags.seed + runs} survived the deaths of", *victims, flush=True)
        killed, runs = killed + victims, runs + 1
    print(json.dumps({"runs": runs, "kills": len(killed), **Counter(killed)}))


if __name__ == "__main__":
    main()
