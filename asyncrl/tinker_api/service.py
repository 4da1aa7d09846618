"""Creates, tracks and expires a server's sessions and models."""

import asyncio
import secrets
import shutil
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from asyncrl.config.lora import Lora
from asyncrl.errors import ConfigError, require
from asyncrl.tinker_api import schemas
from asyncrl.tinker_api.backend import Backend
from asyncrl.tinker_api.base_model import BaseModelInfo
from asyncrl.tinker_api.futures import Busy, Futures, Missing
from asyncrl.tinker_api.samplers import AdapterFolder, Samplers, Target
from asyncrl.tinker_api.store import CheckpointManifest, Store
from asyncrl.tinker_api.training_client import ServerContext, TrainingClient

MAX_SESSIONS = 1024
SWEEP_SECONDS = 30.0


class Service:
    def __init__(
        self, base: BaseModelInfo, backend: Backend, store: Store, max_models: int, session_timeout: float
    ) -> None:
        self.base, self.store, self.futures = base, store, Futures()
        self.samplers = Samplers(base, backend, self.futures)
        self._context = ServerContext(base, backend, store, self.futures, self.samplers)
        self._backend, self._max_models, self._session_timeout = backend, max_models, session_timeout
        self._last_seen: dict[str, float] = {}  # session -> time
        self._models: dict[str, TrainingClient] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}  # by model; each outlives its session briefly

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(min(SWEEP_SECONDS, self._session_timeout))
            self.expire(time.monotonic())
            with suppress(OSError):  # a disk error must not stop sessions from expiring
                await asyncio.to_thread(self.store.expire, time.time())

    async def close(self) -> None:
        """Ends every session, and waits for the training calls that were already accepted."""
        for session in list(self._last_seen):
            self.end_session(session)
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def faults(self) -> list[str]:
        return await self._backend.faults()

    def expire(self, now: float) -> None:
        self.futures.expire(now)
        for session, last_seen in list(self._last_seen.items()):
            if now - last_seen > self._session_timeout:
                self.end_session(session)

    def begin_session(self) -> str:
        if len(self._last_seen) >= MAX_SESSIONS:
            raise Busy(f"there are {MAX_SESSIONS} sessions")
        self._last_seen[session := secrets.token_hex(16)] = time.monotonic()
        return session

    def touch(self, session: str) -> None:
        if session not in self._last_seen:
            raise Missing(
                "the session has ended, was silent for too long, or is from before the server's start; "
                "make a new ServiceClient, and resume from a saved state"
            )
        self._last_seen[session] = time.monotonic()

    def end_session(self, session: str) -> None:
        self._last_seen.pop(session, None)
        self.samplers.end(session)
        for model in [each for each in self._models.values() if each.session == session]:
            self._models.pop(model.id).close()

    def model(self, model_id: str) -> TrainingClient:
        self.touch(model_id.partition(":")[0])
        if model_id not in self._models:
            raise Missing(f"there is no model {model_id}")
        return self._models[model_id]

    def create_model(self, body: schemas.CreateModel) -> str:
        def plan() -> tuple[Lora, Path | None]:
            return self.base.lora(body.lora_config), None

        seed = body.lora_config.seed if body.lora_config else None
        seed = secrets.randbits(63) if seed is None else seed % (1 << 63)
        return self._begin_model(body, plan, seed, moments=False)

    def load_model(self, body: schemas.LoadWeights) -> str:
        def plan() -> tuple[Lora, Path | None]:
            lora = self._usable(body.path).lora
            advice = "to resume training, pass a path of save_state"
            require("/weights/" in body.path, f"{body.path} is for sampling; {advice}")
            return lora, self.store.pin(body.path)

        return self._begin_model(body, plan, 0, moments=body.optimizer)

    def create_sampler(self, body: schemas.CreateSampler) -> str:
        self.touch(body.session_id)
        self.base.check_name(body.base_model)
        target = Target()
        if path := body.model_path:
            self._usable(path)
            target = Target(AdapterFolder(self.store.pin(path)), path)
        return self.samplers.add(body.session_id, body.sampling_session_seq_id, target)

    def _usable(self, path: str) -> CheckpointManifest:
        saved = self.store.read(path)
        fault = f"was trained on other weights ({saved.base_model}) than this server's {self.base.name}"
        require(saved.fingerprint == self.base.fingerprint, f"{path} {fault}")
        self.base.check_rank(saved.lora.rank)
        return saved

    def _begin_model(
        self, body: schemas.NewModel, plan: Callable[[], tuple[Lora, Path | None]], seed: int, moments: bool
    ) -> str:
        self.touch(body.session_id)
        model_id = f"{body.session_id}:train:{body.model_seq_id}"  # the SDK derives the same id
        if model_id in self.futures or model_id in self._tasks:
            return model_id
        self.futures.promise(model_id)
        try:
            self.base.check_name(body.base_model)
            self.base.check_optimizer(body.optimizer_config)
            full = f"the server holds {self._max_models} models already; close a client, or see --max-models"
            require(len(self._models) < self._max_models, full)
            lora, state = plan()
        except (ConfigError, Missing, OSError) as error:
            self.futures.settle(model_id, error)
            return model_id
        model = self._models[model_id] = TrainingClient(model_id, lora, body.user_metadata, self._context)
        add = partial(self._backend.add, model_id, lora, seed, state, moments=moments)
        self._tasks[model_id] = asyncio.create_task(self._run_model(model, add, state))
        return model_id

    async def _run_model(
        self, model: TrainingClient, add: Callable[[], Awaitable[None]], state: Path | None
    ) -> None:
        try:
            async with self._backend.training():
                await add()
        except Exception as error:
            self.futures.settle(model.id, error)
            self._models.pop(model.id, None)
            model.close()
        else:
            self.futures.settle(model.id, {"model_id": model.id})
        if state:
            shutil.rmtree(state, ignore_errors=True)
        await model.run()
        await self._backend.remove(model.id)
        del self._tasks[model.id]
