"""An environment of the verifiers library, whose agent samples from each episode's endpoint."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any

from asyncrl.envs.verifiers_config import library, load_environment
from asyncrl.errors import ConfigError, one_line, require, require_count
from asyncrl.rollout.policy import Policy
from asyncrl.types import Row, Score
from asyncrl.utils.background import Background


class Verifiers:
    """Runs an installed `taskset`. `config` is the rest of verifiers' environment config, as a dict.

    By default the agent runs in a local subprocess, with the taskset's own harness or else `null`.
    """

    def __init__(self, taskset: str, config: Mapping[str, Any] | None = None) -> None:
        require(taskset and isinstance(taskset, str), f"Verifiers takes a taskset's id, not {taskset!r}")
        require(isinstance(config, Mapping | None), f"config must be a dict, not {config!r}")
        self._taskset, self._config = taskset, dict(config or {})
        load_environment(taskset, self._config)
        self._serving: asyncio.Task[Any] | None = None
        self._tasks, self._stack = Background(), AsyncExitStack()
        self._settings_ = {"taskset": taskset, "config": self._config}

    def rows(self, count: int | None = None) -> list[dict[str, Any]]:
        """The taskset's tasks, or the first `count` of them."""
        require_count(1, count=count)
        tasks = load_environment(self._taskset, self._config).taskset
        require(count or tasks.bounded, f"the taskset {self._taskset} has no end; give rows() a count")
        return [task.data.model_dump(mode="json") for task in (tasks.take(count) if count else tasks)]

    async def rollout(self, row: Row, policy: Policy) -> Score:
        env, vf = await self._served(), library()
        client = vf.EvalClientConfig(base_url=policy.base_url, api_key_var="ASYNCRL_NO_KEY")
        episode = await env.run_episode(_task(env, row), vf.ModelContext("policy", client))
        if not episode.ok:
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            raise RuntimeError("; ".join(f"{error.type}: {error.message}" for error in errors))
        if (runs := len(episode.traces)) != 1:
            raise RuntimeError(f"the agent ran {runs} times in an episode, which has one reward")
        [trace] = episode.traces
        policy.info |= {name: value for name, value in trace.metrics.items() if value is not None}
        return {name: part.value for name, part in trace.rewards.items() if part is not None} or None

    async def try_out(self, rows: Sequence[Row]) -> None:
        try:
            env = await self._served()
            for row in rows:
                _task(env, row)
        except Exception as error:
            raise ConfigError(f"verifiers cannot run {self._taskset}: {one_line(error)}") from error
        finally:
            await self.aclose()

    async def aclose(self) -> None:
        await self._tasks.close()
        self._serving = None
        await self._stack.aclose()

    async def _served(self) -> Any:
        """Starts what the episodes share, such as tool servers, on the first call or after a failure."""
        if self._serving is None or (self._serving.done() and self._serving.exception()):
            self._serving = self._tasks.start(self._serve())
        return await asyncio.shield(self._serving)

    async def _serve(self) -> Any:
        env = await asyncio.to_thread(load_environment, self._taskset, self._config)
        await self._stack.enter_async_context(env.serving())
        # The shared proxy would keep an HTTP client for each episode's URL until the run ends. Without it,
        # each episode starts a proxy of its own, and closes it.
        env._interception = None
        return env


def _task(env: Any, row: Row) -> Any:
    kind = env.taskset.task_type()
    return kind(kind.data_type().model_validate(dict(row)), env.config.taskset.task)
