"""A server's sessions and models: how they begin, and how they end."""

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
from asyncrl.tinker_api.base_model import Base
from asyncrl.tinker_api.futures import Busy, Missing, Results
from asyncrl.tinker_api.samplers import Samplers, Snapshot, Target
from asyncrl.tinker_api.store import Saved, Store
from asyncrl.tinker_api.training_client import Model, Shared

MAX_SESSIONS = 1024
SWEEP_SECONDS = 30.0


class Service:
    def __init__(
        self, base: Base, backend: Backend, store: Store, max_models: int, session_timeout: float
    ) -> None:
        self.base, self.store, self.results = base, store, Results()
        self.samplers = Samplers(base, backend, self.results)
        self._shared = Shared(base, backend, store, self.results, self.samplers)
        self._backend, self._max_models, self._session_timeout = backend, max_models, session_timeout
        self._heard: dict[str, float] = {}  # when, by session
        self._models: dict[str, Model] = {}
        self._lives: dict[str, asyncio.Task[None]] = {}  # by model; it ends a little after its session

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(min(SWEEP_SECONDS, self._session_timeout))
            self.expire(time.monotonic())
            with suppress(OSError):  # sessions must go on expiring, whatever the disk does
                await asyncio.to_thread(self.store.expire, time.time())

    async def close(self) -> None:
        """Waits for the training calls that were accepted."""
        for session in list(self._heard):
            self.end_session(session)
        await asyncio.gather(*self._lives.values(), return_exceptions=True)

    def expire(self, now: float) -> None:
        self.results.expire(now)
        for session, heard in list(self._heard.items()):
            if now - heard > self._session_timeout:
                self.end_session(session)

    def begin_session(self) -> str:
        if len(self._heard) >= MAX_SESSIONS:
            raise Busy(f"there are {MAX_SESSIONS} sessions")
        self._heard[session := secrets.token_hex(16)] = time.monotonic()
        return session

    def hear(self, session: str) -> None:
        if session not in self._heard:
            raise Missing(
                "the session has ended, was silent for too long, or is from before the server's start; "
                "make a new ServiceClient, and go on from a saved state"
            )
        self._heard[session] = time.monotonic()

    def end_session(self, session: str) -> None:
        self._heard.pop(session, None)
        self.samplers.end(session)
        for model in [each for each in self._models.values() if each.session == session]:
            self._models.pop(model.id).close()

    def model(self, model_id: str) -> Model:
        self.hear(model_id.partition(":")[0])
        if model_id not in self._models:
            raise Missing(f"there is no model {model_id}")
        return self._models[model_id]

    def create_model(self, body: schemas.CreateModel) -> str:
        def plan() -> tuple[Lora, Path | None]:
            return self.base.lora(body.lora_config), None

        seed = body.lora_config.seed if body.lora_config else None
        return self._begin_model(
            body, plan, secrets.randbits(63) if seed is None else seed % (1 << 63), moments=False
        )

    def load_model(self, body: schemas.LoadWeights) -> str:
        def plan() -> tuple[Lora, Path | None]:
            lora = self._usable(body.path).lora
            require(
                "/weights/" in body.path,
                f"{body.path} is for sampling; training goes on from a path of save_state",
            )
            return lora, self.store.pin(body.path)

        return self._begin_model(body, plan, 0, moments=body.optimizer)

    def create_sampler(self, body: schemas.CreateSampler) -> str:
        self.hear(body.session_id)
        self.base.check_name(body.base_model)
        target = Target()
        if path := body.model_path:
            self._usable(path)
            target = Target(Snapshot(self.store.pin(path)), path)
        return self.samplers.add(body.session_id, body.sampling_session_seq_id, target)

    def _usable(self, path: str) -> Saved:
        saved = self.store.read(path)
        require(
            saved.fingerprint == self.base.fingerprint,
            f"{path} was trained on other weights ({saved.base_model}) than this server's {self.base.name}",
        )
        self.base.check_rank(saved.lora.rank)
        return saved

    def _begin_model(
        self,
        body: schemas.NewModel,
        plan: Callable[[], tuple[Lora, Path | None]],
        seed: int,
        *,
        moments: bool,
    ) -> str:
        self.hear(body.session_id)
        model_id = f"{body.session_id}:train:{body.model_seq_id}"  # the SDK works this out for itself
        if model_id in self.results or model_id in self._lives:
            return model_id
        self.results.promise(model_id)
        try:
            self.base.check_name(body.base_model)
            self.base.check_optimizer(body.optimizer_config)
            require(
                len(self._models) < self._max_models,
                f"the server holds {self._max_models} models already; close a client, or see --max-models",
            )
            lora, state = plan()
        except (ConfigError, Missing, OSError) as error:
            self.results.settle(model_id, error)
            return model_id
        model = self._models[model_id] = Model(model_id, lora, body.user_metadata, self._shared)
        add = partial(self._backend.add, model_id, lora, seed, state, moments=moments)
        self._lives[model_id] = asyncio.create_task(self._live(model, add, state))
        return model_id

    async def _live(self, model: Model, add: Callable[[], Awaitable[None]], state: Path | None) -> None:
        try:
            async with self._backend.training():
                await add()
        except Exception as error:
            self.results.settle(model.id, error)
            self._models.pop(model.id, None)
            model.close()
        else:
            self.results.settle(model.id, {"model_id": model.id})
        if state:
            shutil.rmtree(state, ignore_errors=True)
        await model.run()
        await self._backend.remove(model.id)
        del self._lives[model.id]
