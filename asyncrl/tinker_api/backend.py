"""The interface through which the server uses the engines and the learner."""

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
        """Reserves the GPU for the learner, if it is colocated. The next four calls must run inside it."""

    async def add(self, model: str, lora: Lora, seed: int, state: Path | None, *, moments: bool) -> None: ...

    async def compute(self, model: str, work: ForwardBackward) -> tuple[float, Array, Array]: ...

    async def optim_step(self, model: str, adam: AdamParams) -> float:
        """Returns the gradient norm."""

    async def save(self, model: str, folder: Path, *, state: bool) -> None:
        """Writes a PEFT adapter and, if `state`, what is needed to resume training."""

    async def remove(self, model: str) -> None: ...

    async def sample(
        self, adapter: Adapter | None, requests: Sequence[Request], *, score: bool
    ) -> tuple[list[Sample], Array | None]:
        """Samples requests that share a prompt; `score` adds its logprobs. Cancelling aborts them."""

    async def refresh(self, adapter: Adapter) -> None: ...

    async def faults(self) -> list[str]:
        """Says which actors cannot work now, and why."""
