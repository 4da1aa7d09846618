"""The actors behind a server. One that dies is replaced, and the calls that it held end with the cause."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

from msgspec import structs

from asyncrl.actors import Generator, Learner
from asyncrl.actors.peers import PeerLost
from asyncrl.actors.tinker import TinkerEngineActor, TinkerTrainerActor
from asyncrl.config.lora import Lora
from asyncrl.engines import Request, Sample
from asyncrl.errors import RunError, one_line
from asyncrl.pipelines.cluster.host import ActorSpec, Host
from asyncrl.pipelines.cluster.placement import Placement
from asyncrl.tinker_api.forward_backward import ForwardBackward
from asyncrl.tinker_api.futures import Missing
from asyncrl.tinker_api.gpu_lock import GpuLock, Side
from asyncrl.tinker_api.schemas import AdamParams
from asyncrl.tinker_api.slots import Adapter
from asyncrl.types import Array
from asyncrl.utils.tasks import gather_or_cancel

T = TypeVar("T")

SLOTS = 4  # adapters that an engine samples from at once
MAX_RESTARTS = 5
CLOSE_SECONDS = 20


class TinkerBackend:
    """The serving package's Backend. A dead actor is noticed by the call that needs it."""

    def __init__(
        self,
        generator: Generator,
        learner: Learner,
        placement: Placement,
        host: Host,
        warn: Callable[[str], None],
    ) -> None:
        assert learner.lora
        self._placement, self._host, self._warn = placement, host, warn
        settings = placement.engine_settings(generator, learner)
        settings = structs.replace(settings, lora=None, slots=SLOTS, slot_rank=learner.lora.rank)
        self._engine_spec = ActorSpec(
            generator, TinkerEngineActor, (placement.engine, settings), placement.generator_gpus
        )
        self._rank_specs = [
            ActorSpec(
                learner,
                TinkerTrainerActor,
                (placement.trainer_settings(learner, rank, 0),),
                placement.learner_gpus,
            )
            for rank in range(learner.ranks)
        ]
        self._engines: dict[int, TinkerEngineActor] = {}
        self._ranks: list[TinkerTrainerActor] = []
        self._watches: dict[int, asyncio.Task[None]] = {}  # by engine
        self._mending = [asyncio.Lock() for _ in range(placement.generators)]
        self._stepping = asyncio.Lock()
        self._turns = GpuLock(self._hand_to) if placement.takes_turns else None
        self._tickets = itertools.count()
        self._models: dict[str, str | None] = {}  # with the cause, if the learner has lost one
        self._causes: list[str] = []

    async def start(self) -> tuple[dict[str, list[str]], tuple[int, int]]:
        """Gives the layers that can be adapted, and the engines' context length and vocabulary."""
        try:
            if self._turns:  # one after the other, as they do not fit together
                layers = await self._start_ranks()
                await self._ranks[0].offload()
                return layers, await self._start_engine(0)
            engines = map(self._start_engine, range(self._placement.generators))
            layers, *sizes = await gather_or_cancel(self._start_ranks(), *engines)
        except Exception as error:
            raise RunError(f"the server could not start: {error}") from None
        return layers, min(sizes)

    async def close(self) -> None:
        await asyncio.gather(self._dismiss_ranks(), *map(self._dismiss_engine, list(self._engines)))

    def training(self) -> AbstractAsyncContextManager[None]:
        return self._turn("training")

    async def add(self, model: str, lora: Lora, seed: int, state: Path | None, *, moments: bool) -> None:
        async with self._learner(None) as ranks:
            self._models[model] = None
            await gather_or_cancel(*(rank.add(model, lora, seed, state, moments) for rank in ranks))

    async def compute(self, model: str, work: ForwardBackward) -> tuple[float, Array, Array]:
        shares = await asyncio.to_thread(work.split, self._placement.token_budget, len(self._rank_specs))
        async with self._learner(model) as ranks:
            pairs = zip(ranks, shares, strict=True)
            return work.gather(
                await gather_or_cancel(
                    *(r.compute(model, packs, work.loss, work.backward) for r, packs in pairs)
                )
            )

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
        """A prompt always goes to the same engine, which has it cached. If that dies, its successor tries."""
        index, ticket = hash(requests[0].prompt) % self._placement.generators, next(self._tickets)
        async with self._turn("sampling"):
            for last in (False, True):
                engine = await self._engine(index)
                try:
                    return await self._watched(index, engine.sample(ticket, adapter, requests, score))
                except asyncio.CancelledError:
                    with suppress(PeerLost):
                        await engine.abort(ticket)
                    raise
                except Exception as error:
                    if last or not await self._has_died(index, engine):
                        raise RunError(f"the engine failed: {_cause(error)}") from None
        raise AssertionError

    async def refresh(self, adapter: Adapter) -> None:
        """An engine that misses this loads the adapter for its next request. So does one that sleeps."""
        if not self._turns:
            calls = [self._watched(index, self._engines[index].refresh(adapter)) for index in self._watches]
            await asyncio.gather(*calls, return_exceptions=True)

    def _turn(self, side: Side) -> AbstractAsyncContextManager[None]:
        return self._turns.of(side) if self._turns else nullcontext()

    async def _hand_to(self, side: Side) -> None:
        """Whoever fails here is dismissed, which frees the GPU too, and replaced in its own turn."""
        if side == "training":
            await self._move_engine(side)
            await self._move_learner(side)
        else:
            await self._move_learner(side)
            await self._move_engine(side)

    async def _move_engine(self, side: Side) -> None:
        if engine := self._engines.get(0):
            try:
                await self._watched(0, engine.wake() if side == "sampling" else engine.sleep())
            except Exception as error:
                self._note(f"the engine failed: {_cause(error)}")
                await self._dismiss_engine(0)

    async def _move_learner(self, side: Side) -> None:
        if self._ranks:
            with suppress(RunError):
                async with self._learner(None) as [rank]:
                    await (rank.restore() if side == "training" else rank.offload())

    @asynccontextmanager
    async def _learner(self, model: str | None) -> AsyncIterator[list[TinkerTrainerActor]]:
        """One call at a time. After a failure, but for a file's, its state cannot be trusted."""
        async with self._stepping:
            if model and (lost := self._models.get(model, "it could not be made")):
                raise Missing(f"the model is lost: {lost}; make it anew from its last saved state")
            if not (started := bool(self._ranks)):
                self._check_restarts()
            try:
                if not started:
                    await self._start_ranks()
                    started = True
                yield self._ranks
            except Exception as error:
                if started and isinstance(error, OSError):
                    raise RunError(_cause(error)) from None
                self._note(cause := f"the learner failed: {_cause(error)}")
                self._models = {name: lost or cause for name, lost in self._models.items()}
                await self._dismiss_ranks()
                raise RunError(cause) from None

    async def _engine(self, index: int) -> TinkerEngineActor:
        async with self._mending[index]:
            if index in self._engines and self._watches[index].done():
                self._note(f"the engine failed: {_cause(self._watches[index].exception())}")
                await self._dismiss_engine(index)
            if index not in self._engines:
                self._check_restarts()
                try:
                    await self._start_engine(index)
                except BaseException as error:
                    await self._dismiss_engine(index)
                    if isinstance(error, Exception):
                        self._note(f"the engine could not start: {_cause(error)}")
                    raise
            return self._engines[index]

    async def _watched(self, index: int, call: Coroutine[Any, Any, T]) -> T:
        """vLLM never answers some of the calls that it dies in."""
        task, watch = asyncio.create_task(call), self._watches.get(index)
        try:
            if watch:
                await asyncio.wait([task, watch], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise RunError("it has died")
            return task.result()
        finally:
            task.cancel()

    async def _has_died(self, index: int, engine: TinkerEngineActor) -> bool:
        """Its loop may take a moment to notice what a request has met."""
        if self._engines.get(index) is not engine or index not in self._watches:
            return True
        return bool((await asyncio.wait([self._watches[index]], timeout=3))[0])

    async def _start_engine(self, index: int) -> tuple[int, int]:
        engine: TinkerEngineActor = self._host.spawn(self._engine_spec)
        self._engines[index] = engine
        sizes = await engine.begin()
        self._watches[index] = asyncio.create_task(engine.run())
        return sizes

    async def _start_ranks(self) -> dict[str, list[str]]:
        self._ranks = list(map(self._host.spawn, self._rank_specs))
        layers: dict[str, list[str]] = (
            await gather_or_cancel(*(rank.begin(self._ranks[0]) for rank in self._ranks))
        )[0]
        return layers

    async def _dismiss_engine(self, index: int) -> None:
        if watch := self._watches.pop(index, None):
            watch.cancel()
            await asyncio.gather(watch, return_exceptions=True)
        if engine := self._engines.pop(index, None):
            await self._dismiss(engine)

    async def _dismiss_ranks(self) -> None:
        ranks, self._ranks = self._ranks, []
        await asyncio.gather(*map(self._dismiss, ranks))

    async def _dismiss(self, actor: TinkerEngineActor | TinkerTrainerActor) -> None:
        try:
            with suppress(Exception):
                await asyncio.wait_for(actor.close(), CLOSE_SECONDS)
        finally:  # even for a caller that is cancelled, or it would keep its GPU
            self._host.kill(actor)

    def _note(self, cause: str) -> None:
        self._causes.append(cause)
        self._warn(
            f"{cause}\nThe next call replaces it (restart {len(self._causes)} of at most {MAX_RESTARTS})"
        )

    def _check_restarts(self) -> None:
        if len(self._causes) > MAX_RESTARTS:
            raise RunError(
                f"the server has given up after {MAX_RESTARTS} restarts. The first cause: {self._causes[0]}"
            )


def _cause(error: BaseException | None) -> str:
    """Ray wraps an error, with its traceback."""
    return one_line(getattr(error, "cause", None) or error or RunError("it has ended"))
