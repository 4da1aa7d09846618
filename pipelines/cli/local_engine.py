"""One engine in this process, for the commands that sample with no Ray and no learner."""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from asyncrl.engines import EngineSettings, build_engine
from asyncrl.errors import ConfigError
from asyncrl.pipelines.cluster.loopback import LOOPBACK_ONLY
from asyncrl.rollout.endpoint import Endpoints
from asyncrl.rollout.group import RolloutContext
from asyncrl.utils.event_loop import run_to_end
from asyncrl.utils.tasks import first_completed

T = TypeVar("T")

EPISODES_AT_ONCE = 512


def resolve_model(model: str) -> tuple[str, str | None]:
    """The base model, and the adapter if that is what `model` is. A run's folder stands for its model."""
    folder = Path(model, "model") if Path(model, "run.json").is_file() else Path(model)
    if not (config := folder / "adapter_config.json").is_file():
        return str(folder) if folder.is_dir() else model, None
    try:
        return str(json.loads(config.read_bytes())["base_model_name_or_path"]), str(folder.resolve())
    except (ValueError, LookupError, TypeError):
        raise ConfigError(f"{config} does not name the adapter's base model") from None


def run_with_engine(
    settings: EngineSettings, envs: Iterable[Any], work: Callable[[RolloutContext], Awaitable[T]]
) -> T:
    """Loads the model, returns the result of `work`, and closes the environments and the engine."""
    for name, value in LOOPBACK_ONLY.items():
        os.environ.setdefault(name, value)

    async def run() -> T:
        engine = await asyncio.to_thread(build_engine, settings)
        context = RolloutContext(engine, Endpoints(), settings.spec.limits, settings.spec.timeout)
        try:
            await first_completed(engine.run(), working := asyncio.ensure_future(work(context)))
            return working.result()
        finally:
            for env in {id(env): env for env in envs}.values():  # tasks may share one
                if aclose := getattr(env, "aclose", None):
                    await aclose()
            await asyncio.to_thread(engine.close)

    return run_to_end(run())
