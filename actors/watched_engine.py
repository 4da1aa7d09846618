"""Notices an engine that has work and gives no result, as on a hung GPU."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil
from msgspec import structs

from asyncrl.engines import Engine, EngineSettings, Request, Sample
from asyncrl.scheduling.liveness import Silence
from asyncrl.types import Array, ImageSpan
from asyncrl.utils import processes
from asyncrl.utils.background import Background
from asyncrl.weights import Weights

IDLE_CORES = 0.1  # Ray's own threads use a little


class WatchedEngine:
    """Passes every call on to the engine."""

    def __init__(self, engine: Engine, settings: EngineSettings) -> None:
        self._engine, self._settings = engine, settings
        self._tokens, self._loads, self._moves = Silence(), Silence(), Silence()
        self._progress: dict[Request, int] = {}  # of the requests in flight, at the last check
        self._last_answered: Request | None = None
        self._probes = Background()
        self._asleep = False
        self._cpu_seconds: dict[Silence, tuple[float, float]] = {}  # (used, silent) when a silence grew long

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    async def sample(self, request: Request) -> Sample:
        self._progress[request] = request.progress
        try:
            with self._tokens.waiting():
                sample = await self._engine.sample(request)
        finally:
            if request.progress != self._progress.pop(request):
                self._tokens.worked()
        self._last_answered = request
        return sample

    async def score(
        self, tokens: Sequence[int], slot: int | None = None, images: Sequence[ImageSpan] = ()
    ) -> Array:
        with self._tokens.waiting():
            if not images:  # a user's own engine need not take that argument
                return await self._engine.score(tokens, slot)
            return await self._engine.score(tokens, slot, images)

    async def load_weights(self, weights: Weights) -> float:
        with self._loads.waiting():
            return await self._engine.load_weights(weights)

    async def load_adapter(self, slot: int, folder: str) -> None:
        with self._loads.waiting():
            await self._engine.load_adapter(slot, folder)

    async def sleep(self) -> None:
        with self._moves.waiting():
            await self._engine.sleep()
        self._asleep = True

    async def wake(self) -> None:
        with self._moves.waiting():
            await self._engine.wake()
        self._asleep = False

    def why_frozen(self, interval: float, limit: float) -> str | None:
        """Call it every `interval` seconds."""
        if any(request.progress != before for request, before in self._progress.items()):
            self._progress = {request: request.progress for request in self._progress}
            self._tokens.worked()
            interval = 0  # the other calls may be waiting for requests to end
        self._loads.check(interval)
        self._moves.check(interval)
        before = self._tokens.seconds
        self._tokens.check(0 if self._asleep or self._loads.seconds else interval)
        if before < limit / 2 <= self._tokens.seconds and not self._is_built_in:
            self._probes.start(self._probe())
        calls = {self._tokens: "made no token", self._loads: "not loaded", self._moves: "not slept or woken"}
        for silence, what in calls.items():
            if self._is_frozen(silence, limit):
                return f"its engine has {what} in {silence.seconds:.0f} s"
        return None

    @property
    def _is_built_in(self) -> bool:
        return isinstance(self._settings.spec.engine, str)

    async def _probe(self) -> None:
        """A user's engine need not count tokens as it goes. If only a request is slow, it answers this."""
        if request := self._last_answered:
            sampling = structs.replace(request.sampling, max_new_tokens=1)
            with suppress(Exception):
                await self.sample(structs.replace(request, sampling=sampling, progress=0))

    def _is_frozen(self, silence: Silence, limit: float) -> bool:
        if silence.seconds < limit / 2:
            self._cpu_seconds.pop(silence, None)
            return False
        family = processes.with_descendants(psutil.Process())
        used = processes.cpu_seconds(family)
        used_before, since = self._cpu_seconds.setdefault(silence, (used, silence.seconds))
        if silence.seconds >= limit and any(map(processes.is_stopped, family)):
            return True
        if not silence.exceeds(limit):
            return False
        if silence.seconds >= self._settings.spec.timeout:
            return True
        # A busy CPU may be computing or compiling. But waiting for a hung GPU keeps it busy too.
        is_idle = used - used_before < IDLE_CORES * (silence.seconds - since)
        if silence.has_worked:
            return is_idle or self._settings.gpu
        return is_idle and self._is_built_in
