"""Sampling sessions, and the snapshots that they read."""

import asyncio
import secrets
import shutil
import weakref
from pathlib import Path

import numpy as np
from msgspec import Struct

from asyncrl.engines import Request
from asyncrl.errors import require
from asyncrl.tinker_api import protobuf, schemas
from asyncrl.tinker_api.backend import Backend
from asyncrl.tinker_api.base_model import BaseModelInfo
from asyncrl.tinker_api.futures import Busy, Futures, Missing
from asyncrl.tinker_api.slots import Adapter
from asyncrl.types import Array, Sampling
from asyncrl.utils.seeds import derive_seed

MAX_SAMPLES = 1024  # in one request
MAX_WAITING = 4096  # samples, over all requests
KEPT = 32  # how many of its most recently used snapshots a session keeps
_UNSUPPORTED = "topk_prompt_logprobs topk_sample_logprobs target_prompt_logprobs prompt_alt_tokens_k".split()


class AdapterFolder:
    """An adapter's folder, which is deleted once no sampler or request refers to this object."""

    def __init__(self, folder: Path, name: str | None = None, serial: int = 0) -> None:
        self.adapter = Adapter(name or folder.name, str(folder), serial)
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)


class Target(Struct):
    """A sampler's weights; with no snapshot, the base model. A model's "inflight" samplers share one."""

    snapshot: AdapterFolder | None = None
    path: str | None = None


class Samplers:
    def __init__(self, base: BaseModelInfo, backend: Backend, futures: Futures) -> None:
        self._base, self._backend, self._futures = base, backend, futures
        self._targets: dict[str, dict[str, Target]] = {}  # by session, least recently used first
        self._tasks: dict[asyncio.Task[bytes], str] = {}  # task -> session
        self._waiting = 0

    def add(self, session: str, number: int, target: Target) -> str:
        targets = self._targets.setdefault(session, {})
        targets[sampler := f"{session}:sample:{number}"] = target
        # Only samplers with their own snapshot use disk space. Others are kept up to MAX_WAITING.
        costly = [name for name, t in targets.items() if t.snapshot and not t.snapshot.adapter.serial]
        for name in {*costly[:-KEPT], *list(targets)[:-MAX_WAITING]}:
            del targets[name]
        return sampler

    def find(self, sampler: str) -> Target:
        targets = self._targets.get(sampler.partition(":")[0], {})
        if sampler not in targets:
            raise Missing(
                f"the sampler {sampler} has expired: a session keeps the {KEPT} snapshots that it used last, "
                "until it ends; to keep one for longer, name it in save_weights_for_sampler"
            )
        targets[sampler] = targets.pop(sampler)
        return targets[sampler]

    def end(self, session: str) -> None:
        self._targets.pop(session, None)
        for task, owner in self._tasks.items():
            if owner == session:
                task.cancel()

    def submit(self, body: schemas.Sample) -> str:
        request_id = f"{body.sampling_session_id}:{body.seq_id}"
        if request_id in self._futures:
            return request_id
        snapshot = self.find(body.sampling_session_id).snapshot
        requests = self._requests(body)
        if self._waiting + len(requests) > MAX_WAITING:
            raise Busy(f"{self._waiting} samples are waiting")
        self._waiting += len(requests)
        self._futures.promise(request_id)

        def finish(task: asyncio.Task[bytes]) -> None:
            self._waiting -= len(requests)
            del self._tasks[task]
            ended = Missing("the sampler's session has ended") if task.cancelled() else task.exception()
            self._futures.settle(request_id, ended or task.result())

        task = asyncio.create_task(self._sample(snapshot, requests, body))
        task.add_done_callback(finish)
        self._tasks[task] = request_id.partition(":")[0]
        return request_id

    async def _sample(
        self, snapshot: AdapterFolder | None, requests: list[Request], body: schemas.Sample
    ) -> bytes:
        adapter = snapshot.adapter if snapshot else None
        samples, scores = await self._backend.sample(adapter, requests, score=bool(body.prompt_logprobs))
        padded = None if scores is None else _padded(scores, body.prompt_logprobs_last_n)
        return protobuf.sample_output(samples, padded)

    def _requests(self, body: schemas.Sample) -> list[Request]:
        for name in _UNSUPPORTED:
            advice = "include_prompt_logprobs and compute_logprobs are"
            require(not getattr(body, name), f"{name} is not supported; {advice}")
        count = body.num_samples
        require(1 <= count <= MAX_SAMPLES, f"num_samples must be from 1 to {MAX_SAMPLES}, not {count}")
        chunks, given = body.prompt.chunks, body.sampling_params
        all_text = all(chunk.type == "encoded_text" for chunk in chunks)
        require(all_text, "the prompt holds an image or audio; only text is supported")
        joined = [token for chunk in chunks for token in chunk.tokens]
        prompt = tuple(self._base.tokens(joined, "the prompt", spare=1).tolist())

        stops = [given.stop] if isinstance(given.stop, str) else given.stop or []
        tokens = tuple(each for each in stops if isinstance(each, int))
        if tokens:
            self._base.tokens(tokens, "stop")
        room = self._base.max_length - len(prompt)
        sampling = Sampling(
            max_new_tokens=room if given.max_tokens is None else min(given.max_tokens, room),
            temperature=given.temperature,
            top_p=given.top_p,
            top_k=given.top_k if 0 < given.top_k < self._base.vocabulary else None,
            stop=tuple(each for each in stops if isinstance(each, str)),
        )
        seed = secrets.randbits(63) if given.seed is None else given.seed
        return [Request(prompt, sampling, derive_seed(seed, n), stop_tokens=tokens) for n in range(count)]


def _padded(scores: Array, last: int | None) -> Array:
    """Pads with NaN for the first token, and for those before the `last` that were asked for."""
    padded = np.full(len(scores) + 1, np.nan, np.float32)
    kept = min(last or len(scores), len(scores))
    padded[len(padded) - kept :] = scores[len(scores) - kept :]
    return padded
