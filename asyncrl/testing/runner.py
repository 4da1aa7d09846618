"""Runs a user's graph in one process, with scripted replies in place of a model."""

import asyncio
import gc
import random
import re
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec import Struct, json, structs

from asyncrl.actors import Generator, Model
from asyncrl.config.job import Job
from asyncrl.engines import EngineSettings, Request, Sample
from asyncrl.errors import require
from asyncrl.models.chat import Chat
from asyncrl.monitoring.progress import Progress
from asyncrl.pipelines import Pipeline, preflight, row_checks, supervised
from asyncrl.pipelines.cluster.host import ActorSpec, Host
from asyncrl.pipelines.cluster.placement import CPU_TOKEN_BUDGET, Placement
from asyncrl.pipelines.runtime.plan import Plan
from asyncrl.pipelines.runtime.supervisor import Supervisor
from asyncrl.storage.audit import check_run
from asyncrl.storage.run_folder import RunFolder
from asyncrl.testing.fakes import Bytes, ScriptedEngine, ScriptedTrainer
from asyncrl.testing.local_host import LocalActor
from asyncrl.training import TrainerSettings
from asyncrl.utils.event_loop import run_to_end

Replies = Sequence[str] | Callable[[list[dict[str, str]]], str]


class History(Struct, frozen=True):
    """The lines of a run's logs."""

    metrics: list[dict[str, Any]]
    groups: list[dict[str, Any]]
    evals: list[dict[str, Any]]
    transcripts: list[dict[str, Any]] = []


def run_scripted(
    pipeline: Pipeline,
    replies: Replies | None = None,
    *,
    steps: int | None = None,
    epochs: int | None = None,
    seed: int = 0,
    stall_timeout: float = 60,
) -> History:
    """Runs the environments, stages, buffer and advantage with no model, and then `check_run`.

    `replies` is a list of texts to choose from at random, or a function from the messages to a text. By
    default the replies are random digits. Each byte is one token.
    """
    job = Job(steps, epochs, seed, max_restarts=0, stall_timeout=stall_timeout)
    valid = replies is None or callable(replies) or (replies and not isinstance(replies, str))
    require(valid, "replies must be a list of texts, or a function of the messages")
    graph, progress = supervised.complete(pipeline._graph), Progress(steps, quiet=True)
    preflight.check_wiring(graph)
    row_checks.check_rows(graph, None, progress)
    preflight.try_envs(graph.tasks(), graph.all(Model))
    generators = graph.the(Generator).replicas or 1
    placement = Placement(engine="auto", generators=generators, token_budget=CPU_TOKEN_BUDGET)
    threshold = gc.get_threshold()
    with tempfile.TemporaryDirectory() as out, (folder := RunFolder(out)).locked():
        try:
            plan = Plan(graph, job, placement, folder)
            run_to_end(Supervisor(plan, _Host(replies), {"identity": {}}, progress).run())
        finally:  # undo the actors' gc tuning, which is meant for their own processes
            gc.unfreeze()
            gc.set_threshold(*threshold)
        check_run(out)
        transcripts = json.decode(json.encode(list(folder.transcripts)))
        return History(folder.read("metrics"), folder.read("groups"), folder.read("evals"), transcripts)


class _Host(Host):
    def __init__(self, replies: Replies | None) -> None:
        self._engine = ScriptedEngine if replies is None else partial(_ReplyingEngine, replies=replies)

    def spawn(self, spec: ActorSpec) -> LocalActor:
        return LocalActor(spec.kind(*map(self._without_model, spec.arguments)))

    def kill(self, actor: LocalActor) -> None:
        actor.die()

    def _without_model(self, argument: Any) -> Any:
        if isinstance(argument, EngineSettings):
            spec = structs.replace(argument.spec, engine=self._engine, images=False)
            return structs.replace(argument, spec=spec)
        if isinstance(argument, TrainerSettings):
            return structs.replace(argument, spec=structs.replace(argument.spec, trainer=ScriptedTrainer))
        return argument


class _Transcript(Bytes):
    """A tokenizer whose rendered text can be parsed back into messages."""

    chat_template = "transcript"

    def apply_chat_template(self, messages: list[dict[str, Any]], **_: Any) -> str:
        return "".join(f"\1{each['role']}\2{each['content']}\3" for each in messages) + "\1assistant\2"


class _ReplyingEngine(ScriptedEngine):
    def __init__(self, settings: EngineSettings, replies: Replies) -> None:
        super().__init__(settings)
        self.chat = Chat(_Transcript())
        self._replies = replies

    async def sample(self, request: Request) -> Sample:
        version, prompt = self.version, self.chat.decode(request.prompt, special=True)
        turns = re.findall("\1([^\2]*)\2(?!\\Z)([^\3]*)", prompt) or [("user", prompt)]
        if callable(self._replies):
            text = self._replies([{"role": role, "content": content} for role, content in turns])
        else:
            text = random.Random(request.seed).choice(self._replies)
        text = text[: min((text.index(s) + len(s) for s in request.sampling.stop if s in text), default=None)]
        whole = list(text.encode()) or [_Transcript.END]
        tokens = whole[: request.sampling.max_new_tokens]
        await asyncio.sleep(0)
        request.progress = len(tokens)
        finish: Any = "stop" if tokens == whole else "length"
        return Sample(tokens, [-1.0] * len(tokens), ((version, len(tokens)),), finish)
