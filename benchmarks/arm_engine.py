"""One engine alone: on equal requests, and kept full with the workload's."""

import asyncio
import os
import random
import time
from collections.abc import Iterator
from typing import Any

import device_time
import torch
from workload import Workload

from asyncrl import Policy, Sampling
from asyncrl.actors import Generator
from asyncrl.engines import Engine, EngineSettings, Request, build_engine

GPU = torch.cuda.is_available()
SEQUENCES, NEW_TOKENS = (512, 384) if GPU else (64, 16)
PROFILED_SECONDS = 3


def run(work: Workload, seconds: float, settings: dict[str, Any]) -> dict[str, Any]:
    """`seconds` must be long enough for the sequences in flight to reach their usual lengths."""
    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # to start the profiler in the worker
    spec = Generator(
        work.model, **{"engine": "vllm" if GPU else "transformers"} | settings.get("generator", {})
    )
    cache = 24 << 30 if GPU else None
    engine = build_engine(EngineSettings(spec=spec, gpu=GPU, threads=None if GPU else 1, cache_bytes=cache))
    try:
        return asyncio.run(_measure(engine, work, seconds))
    finally:
        engine.close()


async def _measure(engine: Engine, work: Workload, seconds: float) -> dict[str, Any]:
    running = asyncio.create_task(engine.run())
    await _equal_requests(engine, SEQUENCES // 2, 16)
    sizes = (8, SEQUENCES // 4, SEQUENCES)
    equal = {f"{count}x{NEW_TOKENS}": await _equal_requests(engine, count, NEW_TOKENS) for count in sizes}
    figures = await _kept_full(engine, work, seconds)
    running.cancel()
    return figures | {"equal_requests": equal}


async def _equal_requests(engine: Engine, count: int, length: int) -> float:
    prompts = [tuple(random.choices(range(100, 40000), k=96)) for _ in range(count // 8)]
    requests = (Request(prompts[n // 8], Sampling(max_new_tokens=length), n) for n in range(count))
    began = time.monotonic()
    samples = await asyncio.gather(*map(engine.sample, requests))
    return sum(len(sample.tokens) for sample in samples) / (time.monotonic() - began)


async def _kept_full(engine: Engine, work: Workload, seconds: float) -> dict[str, Any]:
    policies: list[Policy] = []
    env = work.env()

    async def lane(episodes: Iterator[tuple[int, dict[str, Any]]]) -> None:
        for seed, row in episodes:
            policies.append(policy := Policy(engine, work.sampling, seed))
            await getattr(env, "rollout", env)(row, policy)

    async def in_worker(function: Any) -> Any:
        llm = getattr(engine, "_llm", None)
        return (await llm.collective_rpc(function))[0] if llm else function()

    def tokens() -> int:
        return sum(policy.tokens_sampled for policy in policies)

    episodes = enumerate(row for row in work.rows(100) for _ in range(work.group_size))
    lanes = [asyncio.create_task(lane(episodes)) for _ in range(SEQUENCES * 5 // 4)]
    await asyncio.sleep(seconds * 3 / 4)
    began, before = time.monotonic(), tokens()
    await asyncio.sleep(seconds / 4)
    rate = (tokens() - before) / (time.monotonic() - began)
    await in_worker(device_time.start)
    before = tokens()
    await asyncio.sleep(PROFILED_SECONDS if GPU else seconds)
    sampled, kernels = tokens() - before, await in_worker(device_time.stop)
    for each in lanes:
        if not each.cancel():
            each.result()
    return {"tokens_per_second": rate, **device_time.summary(kernels, sampled)}
