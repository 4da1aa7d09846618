"""One client's LoRA model. Its training calls run in order, exactly once each."""

import asyncio
import math
import secrets
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from asyncrl.config.lora import Lora
from asyncrl.errors import require
from asyncrl.tinker_api import protobuf, schemas
from asyncrl.tinker_api.backend import Backend
from asyncrl.tinker_api.base_model import BaseModelInfo
from asyncrl.tinker_api.call_order import CallOrder
from asyncrl.tinker_api.futures import Busy, Futures, Missing, Value
from asyncrl.tinker_api.samplers import AdapterFolder, Samplers, Target
from asyncrl.tinker_api.store import CheckpointManifest, Kind, Store, path_of

MAX_CALLS, MAX_BYTES = 1024, 256 << 20  # limits on each model's queued calls
SKIP_SECONDS = 60.0  # how long to wait for a missing seq_id before skipping it


class ServerContext(Struct, frozen=True):
    """What all of a server's models share."""

    base: BaseModelInfo
    backend: Backend
    store: Store
    futures: Futures
    samplers: Samplers


class _Call(Struct, frozen=True):
    request_id: str
    run: Callable[[], Awaitable[Value]]


class TrainingClient:
    def __init__(
        self, model_id: str, lora: Lora, metadata: dict[str, Any] | None, context: ServerContext
    ) -> None:
        self.id, self.lora, self.metadata = model_id, lora, metadata
        self.session = model_id.partition(":")[0]
        self._context, self._backend = context, context.backend
        self._order = CallOrder[_Call](SKIP_SECONDS)
        self._sizes: dict[str, int] = {}  # request sizes of the unfinished calls
        self._changed = asyncio.Event()
        self._closing = False
        self._live = Target()

    def submit(self, number: int, size: int, run: Callable[[], Awaitable[Value]]) -> str:
        """Queues a call, ignoring retries. A full queue still accepts the call that the others wait for."""
        request_id = f"{self.id}:{number}"
        if self._order.is_new(number):
            full = len(self._sizes) >= MAX_CALLS or sum(self._sizes.values()) + size > MAX_BYTES
            if full and not (self._order.is_next(number) and len(self._order)):
                raise Busy(f"{len(self._sizes)} calls are waiting")
            self._order.add(number, _Call(request_id, run))
            self._sizes[request_id] = size
            self._context.futures.promise(request_id)
            self._changed.set()
        return request_id

    def close(self) -> None:
        """Calls that were already accepted still run, so that no save is lost."""
        self._closing = True
        self._changed.set()

    async def run(self) -> None:
        """Runs calls in order until closed. Calls that are ready together take the GPU only once."""
        while self._sizes or not self._closing:
            if calls := self._order.take(time.monotonic()):
                await self._run_all(calls)
                continue
            self._changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), SKIP_SECONDS if self._sizes else None)

    async def compute(self, message: Any) -> Value:
        work = await asyncio.to_thread(protobuf.read_pass, message, self._context.base)
        return protobuf.pass_output(*await self._backend.compute(self.id, work))

    async def optim_step(self, body: schemas.OptimStep) -> Value:
        require(body.adam_params, "only Adam is supported; pass AdamParams")
        assert body.adam_params
        norm = await self._backend.optim_step(self.id, body.adam_params)
        require(math.isfinite(norm), "the gradient is not finite, so it was dropped and no weight changed")
        return {"metrics": {"grad_norm": norm}}

    async def save_state(self, body: schemas.Save) -> Value:
        return await self._save_named("weights", body, overwrite=body.overwrite)

    async def save_for_sampler(self, body: schemas.Save) -> Value:
        if body.sampling_session_seq_id is None:  # the SDK has no way to ask for an overwrite here
            return await self._save_named("sampler_weights", body, overwrite=True)
        async with self._saved_draft(state=False) as folder:
            if self._closing:
                raise Missing("the model's session has ended")
            target = self._publish(folder) if body.kind == "inflight" else Target(AdapterFolder(folder))
        sampler = self._context.samplers.add(self.session, body.sampling_session_seq_id, target)
        return {"sampling_session_id": sampler}

    async def _run_all(self, calls: list[_Call]) -> None:
        live = self._live.snapshot
        try:
            async with self._backend.training():
                while calls:
                    self._settle(calls[0], await _outcome(calls[0]))
                    del calls[0]
        except Exception as error:  # the learner could not get the GPU
            for call in calls:
                self._settle(call, error)
        if (newest := self._live.snapshot) and newest is not live:
            await self._backend.refresh(newest.adapter)

    def _settle(self, call: _Call, value: Value | Exception) -> None:
        del self._sizes[call.request_id]
        self._context.futures.settle(call.request_id, value)

    def _publish(self, folder: Path) -> Target:
        serial = self._live.snapshot.adapter.serial if self._live.snapshot else 0
        self._live.snapshot = AdapterFolder(folder, self.id, serial + 1)
        return self._live

    async def _save_named(self, kind: Kind, body: schemas.Save, *, overwrite: bool) -> Value:
        base, store, now = self._context.base, self._context.store, time.time()
        path = path_of(self.id, kind, secrets.token_hex(8) if body.path is None else body.path)
        free = overwrite or not store.folder(path).exists()
        require(free, f"{path} exists; choose another name, or pass overwrite=True")
        saved = CheckpointManifest(
            path=path,
            base_model=base.name,
            fingerprint=base.fingerprint,
            lora=self.lora,
            time=now,
            expires=body.ttl_seconds and now + body.ttl_seconds,
            user_metadata=body.user_metadata,
            model_metadata=self.metadata,
        )
        async with self._saved_draft(state=kind == "weights") as folder:
            await asyncio.to_thread(store.commit, folder, saved)
        return {"path": path}

    @asynccontextmanager
    async def _saved_draft(self, *, state: bool) -> AsyncIterator[Path]:
        """Saves the model to a draft folder and yields it. The folder is removed if anything fails."""
        folder = self._context.store.draft()
        try:
            await self._backend.save(self.id, folder, state=state)
            yield folder
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise


async def _outcome(call: _Call) -> Value | Exception:
    try:
        return await call.run()
    except Exception as error:
        return error
