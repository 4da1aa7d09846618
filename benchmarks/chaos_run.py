"""The run that chaos.py disturbs: real Ray actors, with a real model or a scripted engine and learner."""

import argparse
import asyncio
import random
import zlib
from functools import partial
from typing import Any

from asyncrl import Group, Lora, Sampling, SingleTurn
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner, Map
from asyncrl.engines import EngineSettings, Request, Sample
from asyncrl.pipelines import Pipeline
from asyncrl.testing.fakes import ScriptedEngine, ScriptedTrainer

FREEZE_TIMEOUT = 6


class Engine(ScriptedEngine):
    """Like vLLM, it has a child process. It breaks if that dies, and makes no tokens if that is stopped."""

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings, lambda prompt: 1 if prompt.endswith("07") else 0.1, chunks=4)
        self._asking, self._started = asyncio.Lock(), asyncio.Event()

    async def run(self) -> None:
        pipes: Any = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
        self._child: Any = await asyncio.create_subprocess_exec(
            "bash", "--norc", "-c", "exec -a engine-child cat", **pipes
        )
        self._started.set()
        await self._child.wait()
        raise RuntimeError("the engine's child has died")

    async def sample(self, request: Request) -> Sample:
        await self._started.wait()
        await asyncio.shield(self._ask_child())
        return await super().sample(request)

    async def _ask_child(self) -> None:
        async with self._asking:
            try:
                self._child.stdin.write(b"\n")
                await self._child.stdout.readexactly(1)
            except (EOFError, OSError, RuntimeError):
                await asyncio.Future()  # `run` reports it


async def judge(group: Group) -> Group | None:
    await asyncio.sleep(0.02)
    rewards = [zlib.crc32(trajectory.text.encode()) / 2**32 for trajectory in group.trajectories]
    return None if group.row["prompt"].endswith("3") else group.scored(rewards)


def train(out: str, seed: int, count: int, model: str | None) -> None:
    rng, graph = random.Random(seed), Pipeline()
    sampling: Any = {"engine": "transformers"} if model else {"engine": Engine, "replicas": 2}
    training: Any = (
        {"lora": Lora(4)} if model else {"ranks": 2, "trainer": partial(ScriptedTrainer, seconds=0.2)}
    )
    pacing: Any = {"max_staleness": rng.choice([0, 1, 3]), "on_stale": rng.choice(["wait", "drop"])}
    rows = [{"prompt": f"row {number:03}"} for number in range(count)]
    generator = graph.add(Generator(model or "scripted", SingleTurn(), **sampling))
    sizes = (2, 2, Sampling(max_new_tokens=8)) if model else (4, 4, Sampling(max_new_tokens=16))
    buffer = graph.add(Buffer(rows, *sizes, retries=0, **pacing))
    learner = graph.add(Learner(model or "scripted", checkpoint_every=3, **training))
    stages = graph.add(Map(judge)), buffer, learner, graph.add(Broadcaster())
    graph.chain(buffer.leases, generator, *stages, generator.weights)
    graph.run(seed=seed, out=out, max_restarts=100, stall_timeout=240, freeze_timeout=FREEZE_TIMEOUT)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("seed", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("model", nargs="?")
    train(**vars(parser.parse_args()))
