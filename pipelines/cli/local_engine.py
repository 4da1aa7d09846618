"""One engine in this process, for the commands that sample with no Ray and no learner."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from asyncrl.engines import EngineSettings, build_engine
from asyncrl.pipelines.cluster.loopback import LOOPBACK_ONLY
from asyncrl.rollout.endpoint import Endpoints
from asyncrl.rollout.group import RolloutContext
from asyncrl.utils.event_loop import run_to_end
from asyncrl.utils.tasks import first_completed

T = TypeVar("T")

EPISODES_AT_ONCE = 512


def run_with_engine(
    settings: EngineSettings, envs: Iterable[Any], work: Callable[[RolloutContext], Awaitable[T]]
) -> T:
    """Loads the model, returns the result of `work`, and closes the environments and the engine."""
    for name, value in LOOPBACK_ONLY.items():
        os.environ.setdefault(name, value)

    async def run() -> T:
        engine = await asyncio.to_thread(build_engine, settings)
        context = RolloutContext.of(settings.spec, engine, Endpoints())
        try:
            await first_completed(engine.run(), working := asyncio.ensure_future(work(context)))
            return working.result()
        finally:
            for env in {id(env): env for env in envs}.values():  # tasks may share one
                if aclose := getattr(env, "aclose", None):
                    await aclose()
            await asyncio.to_thread(engine.close)

    return run_to_end(run())
