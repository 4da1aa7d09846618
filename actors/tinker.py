"""The generator and the learner as the server uses them: they answer calls, and take no leases or batches."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import psutil
from msgspec import structs

from asyncrl.actors.engine_base import EngineActor
from asyncrl.actors.trainer_base import TrainerActor
from asyncrl.config.lora import Lora
from asyncrl.engines import Engine, Request, Sample
from asyncrl.losses import Loss
from asyncrl.tinker_api import forward_backward
from asyncrl.tinker_api.forward_backward import RankResult
from asyncrl.tinker_api.schemas import AdamParams
from asyncrl.tinker_api.slots import Adapter, Slots
from asyncrl.training import TrainerPath, TrainerSettings
from asyncrl.training.packing import Pack
from asyncrl.types import Array
from asyncrl.utils import processes
from asyncrl.utils.tasks import gather_or_cancel

if TYPE_CHECKING:
    from asyncrl.training.multi_lora import MultiLoraTrainer

T = TypeVar("T")


class TinkerEngineActor(EngineActor):
    _stopped_seconds = 0.0

    async def begin(self) -> tuple[int, int]:
        """Returns the engine's context length, and the size of its vocabulary."""
        await self._build()
        self._slots = Slots(cast(Engine, self._watched), self._settings.slots)
        self._tasks: dict[int, asyncio.Task[Any] | None] = {}  # by ticket
        return self._engine.context_length, self._engine.vocab_size

    async def run(self) -> None:
        await self._engine.run()

    async def fault(self) -> str | None:
        """vLLM computes in processes of its own, which a signal may stop while this one answers."""
        children = await asyncio.to_thread(psutil.Process().children, recursive=True)
        return "a process of its engine is stopped" if any(map(processes.is_stopped, children)) else None

    async def check_work(self, interval: float, limit: float) -> str | None:
        """A server's engine may have no work, and must be replaced even so."""
        fault = await self.fault()
        self._stopped_seconds = self._stopped_seconds + interval if fault else 0
        return fault if self._stopped_seconds >= limit else await super().check_work(interval, limit)

    async def sample(
        self, ticket: int, adapter: Adapter | None, requests: Sequence[Request], score: bool
    ) -> tuple[list[Sample], Array | None]:
        self._tasks[ticket] = asyncio.current_task()
        try:
            async with self._slots.hold(adapter) as slot:
                calls = (self._watched.sample(structs.replace(each, slot=slot)) for each in requests)
                samples = await gather_or_cancel(*calls)
                return samples, await self._score(requests[0].prompt, slot) if score else None
        finally:
            del self._tasks[ticket]

    async def abort(self, ticket: int) -> None:
        if task := self._tasks.get(ticket):
            task.cancel()

    async def refresh(self, adapter: Adapter) -> None:
        await self._slots.refresh(adapter)

    async def _score(self, tokens: Sequence[int], slot: int | None) -> Array:
        return await self._watched.score(tokens, slot) if len(tokens) > 1 else np.zeros(0, np.float32)


class TinkerTrainerActor(TrainerActor["MultiLoraTrainer"]):
    """Every rank is given the same calls, in the same order."""

    async def begin(self, leader: "TinkerTrainerActor") -> dict[str, list[str]]:
        """Returns the names of the layers that can be adapted."""
        await self._build(_multi_lora_trainer, leader)
        return self._trainer.layer_names()

    async def run(self) -> None:
        await self.wait_forever()

    async def fault(self) -> None:
        """A rank has no process but this one, so it is enough that it answers."""

    async def path(self) -> TrainerPath:
        return self._trainer.path

    async def add(self, model: str, lora: Lora, seed: int, state: Path | None, moments: bool) -> None:
        await self._compute(self._trainer.add, model, lora, seed)
        if state:
            await self._on(model, self._trainer.load, str(state / "trainer"))
            if not moments:
                await self._on(model, self._trainer.forget_moments)

    async def remove(self, model: str) -> None:
        await self._compute(self._trainer.remove, model)

    async def compute(self, model: str, packs: Sequence[Pack], loss: Loss, backward: bool) -> RankResult:
        return await self._on(model, forward_backward.compute, self._trainer, packs, loss, backward)

    async def optim_step(self, model: str, adam: AdamParams) -> float:
        await self._on(model, self._trainer.tune, (adam.beta1, adam.beta2), adam.weight_decay, adam.eps)
        return await self._on(model, self._trainer.optim_step, adam.learning_rate, adam.grad_clip_norm)

    async def save(self, model: str, folder: Path, state: bool) -> None:
        if state:
            await self._on(model, self._trainer.save, str(folder / "trainer"))
        await self._on(model, self._trainer.export, str(folder))

    async def _on(self, model: str, function: Callable[..., T], *arguments: Any) -> T:
        def run() -> T:
            self._trainer.use(model)
            return function(*arguments)

        return await self._compute(run)


def _multi_lora_trainer(settings: TrainerSettings) -> "MultiLoraTrainer":
    from asyncrl.training.multi_lora import MultiLoraTrainer  # late: the driver must not import torch

    return MultiLoraTrainer(settings)
