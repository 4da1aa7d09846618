"""One rank of the learner: a trainer on a thread of its own. Pipelines and the server both build on it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from msgspec import structs

from asyncrl.actors.address import node_address
from asyncrl.actors.base import Actor, freeze_gc
from asyncrl.training import Rendezvous, Trainer, TrainerSettings
from asyncrl.utils.sockets import listen

T = TypeVar("T")
TrainerT = TypeVar("TrainerT", bound=Trainer)


class TrainerActor(Actor, Generic[TrainerT]):
    _trainer: TrainerT

    def __init__(self, settings: TrainerSettings) -> None:
        super().__init__()
        self._settings = settings
        self._thread = ThreadPoolExecutor(1, "trainer")  # one thread, so two collectives never interleave
        self._computing = 0
        if settings.rank == 0:
            listener = listen(host := node_address())
            self._rendezvous = Rendezvous(host, listener.getsockname()[1], listener.detach())

    async def close(self) -> None:
        if hasattr(self, "_trainer") and not self._computing:  # a collective may never return
            await self._compute(self._trainer.close)

    async def rendezvous(self) -> Rendezvous:
        return structs.replace(self._rendezvous, socket=None)

    async def is_computing(self) -> bool:
        return self._computing > 0

    async def move(self, onto_gpu: bool) -> None:
        await self._compute(self._trainer.restore if onto_gpu else self._trainer.offload)

    async def _build(self, factory: Callable[[TrainerSettings], TrainerT], leader: Any) -> None:
        if self._settings.rank != 0:
            self._rendezvous = await leader.rendezvous()
        settings = structs.replace(self._settings, rendezvous=self._rendezvous)
        self._trainer = await self._compute(factory, settings)
        freeze_gc()

    async def _compute(self, function: Callable[..., T], *arguments: Any) -> T:
        self._computing += 1
        try:
            return await asyncio.wrap_future(self._thread.submit(function, *arguments))
        finally:
            self._computing -= 1
