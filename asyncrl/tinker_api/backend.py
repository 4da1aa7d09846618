"""What the front asks of the engines and the learner."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from asyncrl.config.lora import Lora
from asyncrl.engines import Request, Sample
from asyncrl.tinker_api.forward_backward import ForwardBackward
from asyncrl.tinker_api.schemas import AdamParams
from asyncrl.tinker_api.slots import Adapter
from asyncrl.types import Array


class Backend(Protocol):
    def training(self) -> AbstractAsyncContextManager[None]:
        """The learner's turn. The next four calls need it."""

    async def add(self, model: str, lora: Lora, seed: int, state: Path | None, *, moments: bool) -> None: ...

    async def compute(self, model: str, work: ForwardBackward) -> tuple[float, Array, Array]: ...

    async def optim_step(self, model: str, adam: AdamParams) -> float:
        """Gives the gradient's norm."""

    async def save(self, model: str, folder: Path, *, state: bool) -> None:
        """A PEFT adapter, and on request the state from which training goes on."""

    async def remove(self, model: str) -> None: ...

    async def sample(
        self, adapter: Adapter | None, requests: Sequence[Request], *, score: bool
    ) -> tuple[list[Sample], Array | None]:
        """The requests have one prompt, which is scored on request. Cancelling aborts them."""

    async def refresh(self, adapter: Adapter) -> None: ...
