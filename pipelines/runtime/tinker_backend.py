"""The actors behind a server. One that dies or freezes is replaced, and its calls end with the cause."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from msgspec import structs

from asyncrl.actors import Generator, Learner
from asyncrl.actors.gpu_lock import GpuLock
from asyncrl.actors.peers import PeerLost
from asyncrl.actors.tinker import TinkerEngineActor, TinkerTrainerActor
from asyncrl.config.job import Job
from asyncrl.config.lora import Lora
from asyncrl.engines import Request, Sample
from asyncrl.errors import ConfigError, RunError, one_line
from asyncrl.pipelines.cluster.host import ActorSpec, Host
from asyncrl.pipelines.cluster.placement import Placement
from asyncrl.pipelines.runtime.actor_pool import ActorPool
from asyncrl.pipelines.runtime.tinker_health import find_fault
from asyncrl.tinker_api.forward_backward import ForwardBackward
from asyncrl.tinker_api.futures import Missing
from asyncrl.tinker_api.schemas import AdamParams
from asyncrl.tinker_api.slots import Adapter
from asyncrl.types import Array
from asyncrl.utils.background import Background
from asyncrl.utils.tasks import gather_or_cancel

T = TypeVar("T")

SLOTS = 4  # adapters that an engine samples from at once
REPAIR_SECONDS = 1.0  # between checks for an actor to replace


class TinkerBackend:
    """Implements `tinker_api.backend.Backend`."""

    def __init__(
        self,
        generator: Generator,
        learner: Learner,
        placement: Placement,
        host: Host,
        job: Job,
        warn: Callable[[str], None],
    ) -> None:
        assert learner.lora
        self._placement, self._pool = placement, ActorPool(host, job, warn)
        self._find_fault = partial(find_fault, host=host, pool=self._pool, freeze_timeout=job.freeze_timeout)
        settings = placement.engine_settings(generator, learner)
        settings = structs.replace(
            settings, lora=None, slots=SLOTS, slot_rank=learner.lora.rank, reports_experts=False
        )
        self._engine_spec = ActorSpec(generator, TinkerEngineActor, (settings,), placement.generator_gpus)
        ranks = (placement.trainer_settings(learner, rank, 0) for rank in range(placement.ranks(learner)))
        gpus = placement.learner_gpus
        self._rank_specs = [ActorSpec(learner, TinkerTrainerActor, (each,), gpus) for each in ranks]
        self._engines: dict[int, TinkerEngineActor] = {}  # those that have started
        self._ranks: list[TinkerTrainerActor] = []
        self._replacing = [asyncio.Lock() for _ in range(placement.generators)]
        self._stepping = asyncio.Lock()
        self._gpu = GpuLock(self._move_engine, self._move_learner, "sampling", enabled=placement.takes_turns)
        self._tickets = itertools.count()
        self._models: dict[str, str | None] = {}  # with the cause, if the learner has lost one
        self._down: dict[int | None, str] = {}  # causes, until replaced: by engine, and None for the learner
        self._repairs = Background()

    async def start(self) -> tuple[dict[str, list[str]], tuple[int, int]]:
        """Returns the layers that can be adapted, and the engines' context length and vocabulary size."""
        try:
            if self._placement.takes_turns:  # one after the other, as they do not fit together
                layers = await self._start_ranks()
                await self._ranks[0].move(False)
                sizes = [await self._start_engine(0)]
            else:
                engines = map(self._start_engine, range(self._placement.generators))
                layers, *sizes = await gather_or_cancel(self._start_ranks(), *engines)
        except Exception as error:
            raise RunError(f"the server could not start: {error}") from None
        for index in self._engines:
            self._repairs.start(_repeat(partial(self._repair_engine, index)))
        self._repairs.start(_repeat(self._repair_learner))
        return layers, min(sizes)

    async def close(self) -> None:
        await self._repairs.close()
        await self._pool.close_all()

    async def faults(self) -> list[str]:
        ranks = [] if None in self._down else self._ranks
        actors = [("learner", rank) for rank in ranks] + [("engine", each) for each in self._engines.values()]
        found = await asyncio.gather(*(self._find_fault(actor) for _, actor in actors))
        causes = (self._why_ended(actor) or fault for (_, actor), fault in zip(actors, found, strict=True))
        faults = [f"the {who} failed: {why}" for (who, _), why in zip(actors, causes, strict=True) if why]
        faults += self._down.values()
        try:
            if faults:
                self._pool.check_restarts()
        except RunError as error:
            faults.append(f"it is not replaced for now: {error}")
        return list(dict.fromkeys(faults))

    def training(self) -> AbstractAsyncContextManager[None]:
        return self._gpu.of("training")

    async def add(self, model: str, lora: Lora, seed: int, state: Path | None, *, moments: bool) -> None:
        async with self._learner(None) as ranks:
            self._models[model] = None
            await gather_or_cancel(*(rank.add(model, lora, seed, state, moments) for rank in ranks))

    async def compute(self, model: str, work: ForwardBackward) -> tuple[float, Array, Array]:
        shares = await asyncio.to_thread(work.split, self.path, len(self._rank_specs))
        async with self._learner(model) as ranks:
            pairs = zip(ranks, shares, strict=True)
            calls = (rank.compute(model, packs, work.loss, work.backward) for rank, packs in pairs)
            return work.gather(await gather_or_cancel(*calls))

    async def optim_step(self, model: str, adam: AdamParams) -> float:
        async with self._learner(model) as ranks:
            return float((await gather_or_cancel(*(rank.optim_step(model, adam) for rank in ranks)))[0])

    async def save(self, model: str, folder: Path, *, state: bool) -> None:
        async with self._learner(model) as ranks:
            await gather_or_cancel(*(rank.save(model, folder, state) for rank in ranks))

    async def remove(self, model: str) -> None:
        async with self._stepping:
            if self._models.pop(model, "never added") is None:
                await asyncio.gather(*(rank.remove(model) for rank in self._ranks), return_exceptions=True)

    async def sample(
        self, adapter: Adapter | None, requests: Sequence[Request], *, score: bool
    ) -> tuple[list[Sample], Array | None]:
        """A prompt always goes to the same engine, which has it cached. After a death it is tried again."""
        index, ticket = hash(requests[0].prompt) % self._placement.generators, next(self._tickets)
        async with self._gpu.of("sampling"):
            for last in (False, True):
                engine = await self._engine(index)
                try:
                    return await self._watched(engine, engine.sample(ticket, adapter, requests, score))
                except asyncio.CancelledError:
                    with suppress(PeerLost):
                        await engine.abort(ticket)
                    raise
                except FloatingPointError as error:
                    if adapter is None:
                        raise RunError(f"the base model failed: {_cause(error)}") from None
                    advice = "go back to a saved state, and lower the learning rate"
                    raise ConfigError(f"the adapter has diverged ({_cause(error)}); {advice}") from None
                except Exception as error:
                    if last or not await self._has_died(engine):
                        raise RunError(f"the engine failed: {self._why(error, engine)}") from None
        raise AssertionError

    async def refresh(self, adapter: Adapter) -> None:
        """An engine that misses this loads the adapter for its next request. So does one that sleeps."""
        if not self._placement.takes_turns:
            calls = [self._watched(engine, engine.refresh(adapter)) for engine in self._engines.values()]
            await asyncio.gather(*calls, return_exceptions=True)

    async def _move_engine(self, onto_gpu: bool) -> None:
        """An engine that fails here is closed, which frees the GPU too. The next request replaces it."""
        if engine := self._engines.get(0):
            try:
                await self._watched(engine, engine.move(onto_gpu))
            except Exception as error:
                await self._drop_engine(0, error)

    async def _move_learner(self, onto_gpu: bool) -> None:
        if self._ranks:
            with suppress(RunError):
                async with self._learner(None) as [rank]:
                    await rank.move(onto_gpu)

    @asynccontextmanager
    async def _learner(self, model: str | None) -> AsyncIterator[list[TinkerTrainerActor]]:
        """One call at a time. After any failure but a file error, the ranks' state cannot be trusted."""
        async with self._stepping:
            if model and (lost := self._models.get(model, "it could not be made")):
                raise Missing(f"the model is lost: {lost}; make it anew from its last saved state")
            if not (started := bool(self._ranks)):
                self._pool.check_restarts()
            try:
                if not started:
                    await self._start_ranks()
                    started = True
                yield self._ranks
            except Exception as error:
                if started and isinstance(error, OSError):
                    raise RunError(_cause(error)) from None
                raise RunError(await self._drop_ranks(self._why(error, *self._ranks))) from None

    async def _repair_learner(self) -> None:
        """No call may come to notice a death: a proxy sends none to a server that is unhealthy."""
        async with self._stepping:
            if why := next(filter(None, map(self._why_ended, self._ranks)), None):
                await self._drop_ranks(why)
        if not self._ranks:
            self._pool.check_restarts()
            async with self.training(), self._learner(None):
                pass

    async def _repair_engine(self, index: int) -> None:
        if index in self._down:
            self._pool.check_restarts()
        if index in self._down or self._why_ended(self._engines[index]):
            async with self._gpu.of("sampling"):
                await self._engine(index)

    async def _engine(self, index: int) -> TinkerEngineActor:
        async with self._replacing[index]:
            if index in self._engines and (run := self._pool.watch(self._engines[index])).done():
                await self._drop_engine(index, run.exception())
            if index not in self._engines:
                self._pool.check_restarts()
                try:
                    await self._start_engine(index)
                except Exception as error:
                    self._count_failure(index, f"the engine could not start: {_cause(error)}")
                    raise
            return self._engines[index]

    async def _watched(self, engine: TinkerEngineActor, call: Coroutine[Any, Any, T]) -> T:
        """vLLM never answers some of the calls that it dies in."""
        task = asyncio.create_task(call)
        try:
            await asyncio.wait([task, self._pool.watch(engine)], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise RunError("it has died")
            return task.result()
        finally:
            task.cancel()

    async def _has_died(self, engine: TinkerEngineActor) -> bool:
        """Its `run` may fail a moment later than the request did."""
        return bool((await asyncio.wait([self._pool.watch(engine)], timeout=3))[0])

    async def _start_engine(self, index: int) -> tuple[int, int]:
        engine: TinkerEngineActor = self._pool.spawn(self._engine_spec)
        try:
            sizes = await engine.begin()
        except BaseException as error:
            await self._pool.close(engine)
            if isinstance(error, PeerLost) and self._pool.frozen(engine):
                raise RunError(self._why(error, engine)) from None
            raise
        self._engines[index] = engine
        self._down.pop(index, None)
        self._pool.watch(engine)
        return sizes

    async def _start_ranks(self) -> Any:
        self._ranks = list(map(self._pool.spawn, self._rank_specs))
        layers, *_ = await gather_or_cancel(*(rank.begin(self._ranks[0]) for rank in self._ranks))
        self.path = await self._ranks[0].path()
        self._down.pop(None, None)
        for rank in self._ranks:
            self._pool.watch(rank)
        return layers

    async def _drop_engine(self, index: int, error: BaseException | None) -> None:
        engine = self._engines.pop(index)
        self._count_failure(index, f"the engine failed: {self._why(error, engine)}")
        await self._pool.close(engine)

    async def _drop_ranks(self, why: str) -> str:
        """Returns the whole cause."""
        self._count_failure(None, cause := f"the learner failed: {why}")
        self._models = {name: lost or cause for name, lost in self._models.items()}
        ranks, self._ranks = self._ranks, []
        await self._pool.close(*ranks)
        return cause

    def _count_failure(self, index: int | None, cause: str) -> None:
        self._down[index] = cause
        self._pool.count_failure(cause, "Replacing it")

    def _why_ended(self, actor: Any) -> str | None:
        run = self._pool.watch(actor)
        if not (run.done() or self._pool.frozen(actor)):
            return None
        return self._why(run.exception() if run.done() and not run.cancelled() else None, actor)

    def _why(self, error: BaseException | None, *actors: Any) -> str:
        """A frozen actor was killed, so the error would only say that it has died."""
        frozen = next(filter(None, map(self._pool.frozen, actors)), None)
        return f"it froze: {frozen}" if frozen else _cause(error)


async def _repeat(repair: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(REPAIR_SECONDS)
        with suppress(Exception):  # it has been counted and reported, or there are no restarts left
            await repair()


def _cause(error: BaseException | None) -> str:
    """Ray wraps an error, with its traceback."""
    return one_line(getattr(error, "cause", None) or error or RunError("it has ended"))
