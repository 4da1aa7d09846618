"""Runs 1,000 episodes with a slow tool on one generator, and times its control calls. The last line is JSON.

Ray, the clients and the tokenizer are real. The engine and the learner are scripted.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any
from unittest import mock

import ray

from asyncrl import Policy, Sampling, ToolUse
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner, remote
from asyncrl.actors.generator import GeneratorActor
from asyncrl.engines import EngineSettings, Request, Sample
from asyncrl.models.chat import Chat, load_tokenizer
from asyncrl.pipelines import Pipeline
from asyncrl.testing.fakes import ScriptedEngine, ScriptedTrainer
from asyncrl.types import Row

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE, CALLS = 8, 2
CALL = '<tool_call>{"name": "wait", "arguments": {}}</tool_call>'
TOOL = {"type": "function", "function": {"name": "wait", "parameters": {"type": "object"}}}


class CallingEngine(ScriptedEngine):
    """Calls the tool, and in the end answers. Turns end together on each whole second, as in a batch."""

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        tokenizer = load_tokenizer(TOKENIZER, {})
        self.chat, self.vocab_size = Chat(tokenizer), len(tokenizer)

    async def sample(self, request: Request) -> Sample:
        version, is_done = self.version, self.chat.decode(request.prompt).count("<tool_response>") == CALLS
        await asyncio.sleep(1 - time.time() % 1)
        tokens = [*self.chat.encode(f"{request.seed} {'' if is_done else CALL}<|im_end|>")]
        return Sample(tokens, [-1.0] * len(tokens), ((version, len(tokens)),), "stop")


def with_tool_use(seconds: float) -> Any:
    async def wait() -> str:
        await asyncio.sleep(seconds)
        return "done"

    return ToolUse([wait]).rollout


def with_openai_agents(seconds: float) -> Any:
    async def wait() -> str:
        await asyncio.sleep(seconds)
        return "done"

    async def rollout(row: Row, policy: Policy) -> None:
        import agents
        from openai import AsyncOpenAI

        agents.set_tracing_disabled(True)
        async with AsyncOpenAI(base_url=policy.base_url, api_key="unused") as client:
            model = agents.OpenAIResponsesModel("any", client)
            await agents.Runner.run(
                agents.Agent("a", tools=[agents.function_tool(wait)], model=model), row["prompt"]
            )

    return rollout


def with_threads(seconds: float) -> Any:
    def agent(row: Row, policy: Policy) -> None:
        from openai import OpenAI

        messages: list[Any] = [{"role": "user", "content": row["prompt"]}]
        with OpenAI(base_url=policy.base_url, api_key="unused") as client:
            ask = partial(client.chat.completions.create, model="any", messages=messages, tools=[TOOL])
            while (message := ask().choices[0].message).tool_calls:
                time.sleep(seconds)
                messages += [message, {"role": "tool", "content": "done"}]

    return partial(asyncio.to_thread, agent)


class Counted:
    """Each episode's reward is the most episodes that have run at once."""

    def __init__(self, play: Any) -> None:
        self._play, self._running, self._most = play, 0, 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        import agents  # noqa: F401 (an agent's imports belong to the generator's start)

        vars(self).update(state)

    async def rollout(self, row: Row, policy: Policy) -> float:
        self._running += 1
        self._most = max(self._most, self._running)
        await self._play(row, policy)
        self._running -= 1
        return self._most


def ping(generator: Any, seconds: list[float], done: threading.Event) -> None:
    with suppress(ray.exceptions.RayError):
        while "holds version" not in ray.get(generator.describe.remote()):
            time.sleep(0.05)
        while not done.wait(0.05):
            began = time.monotonic()
            ray.get(generator.running_leases.remote())
            seconds.append(time.monotonic() - began)


def run(play: Any, episodes: int) -> dict[str, float]:
    graph, rows = Pipeline(), [{"prompt": f"Task {n}."} for n in range(episodes // GROUP_SIZE)]
    generator = graph.add(Generator("scripted", Counted(play), 1, CallingEngine))
    buffer = graph.add(Buffer(rows, len(rows), GROUP_SIZE, Sampling(max_new_tokens=64), retries=0))
    learner = graph.add(Learner("scripted", trainer=ScriptedTrainer, token_budget=16384, checkpoint_every=0))
    graph.chain(buffer.leases, generator, buffer, learner, graph.add(Broadcaster()), generator.weights)
    seconds: list[float] = []
    done, spawn = threading.Event(), remote.spawn

    def spawn_and_ping(kind: type, *arguments: Any, **options: Any) -> Any:
        proxy = spawn(kind, *arguments, **options)
        if kind is GeneratorActor:
            threading.Thread(target=ping, args=(proxy._handle, seconds, done), daemon=True).start()
        return proxy

    class StopsPings:
        def log(self, kind: str, _line: dict[str, Any]) -> None:
            if kind == "metrics":
                done.set()

    with tempfile.TemporaryDirectory() as out, mock.patch.object(remote, "spawn", spawn_and_ping):
        [step] = graph.run(out=out, quiet=True, max_restarts=0, loggers=[StopsPings()]).metrics
    return {
        "episodes_at_once": step["reward_mean"],
        "episodes_lost": step["episodes_lost"],
        "step_seconds": round(step["seconds"], 1),
        "control_calls": len(seconds),
        "median_seconds": round(statistics.median(seconds), 3),
        "longest_seconds": round(max(seconds), 3),
    }


if __name__ == "__main__":
    kinds = {"tool-use": with_tool_use, "openai-agents": with_openai_agents, "threads": with_threads}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="+", choices=kinds, default=list(kinds))
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--tool-seconds", type=float, default=30)
    flags = parser.parse_args()
    print(json.dumps({name: run(kinds[name](flags.tool_seconds), flags.episodes) for name in flags.agents}))
