"""A fake engine and trainer with no model, for tests and benchmarks of the runtime. Never a fallback."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.engines import EngineSettings, Request, Sample
from asyncrl.losses import Loss
from asyncrl.models.chat import Chat
from asyncrl.training import TrainerSettings
from asyncrl.training.metrics import Totals
from asyncrl.training.packing import Pack
from asyncrl.types import Array, merge_spans
from asyncrl.weights import Layout, Weights

_LOGPROB = -1.0


class Bytes:
    """A tokenizer with a token for each byte."""

    END = eos_token_id = pad_token_id = 3
    chat_template: str | None = None

    def encode(self, text: str, **_: Any) -> list[int]:
        return list(text.encode())

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool, **_: Any) -> str:
        skipped = bytes([self.END] * skip_special_tokens)
        return bytes(tokens).translate(None, skipped).decode(errors="replace")


class ScriptedEngine:
    """Generates random digits up to the token limit, in `chunks` pieces over `seconds(prompt)`."""

    def __init__(
        self,
        settings: EngineSettings,
        seconds: Callable[[str], float] = lambda prompt: 0,
        chunks: int = 1,
        load_seconds: float = 0,
    ) -> None:
        self.chat = Chat(Bytes())
        self.workers = 1
        self.context_length = 1 << 20
        self.vocab_size = 256
        self.version = 0
        self.supports_lora = True
        self._seconds, self._chunks, self._load_seconds = seconds, chunks, load_seconds
        self._digits = bytes(ord("0") + byte % 10 for byte in range(256))

    async def run(self) -> None:
        await asyncio.Future()

    async def sample(self, request: Request) -> Sample:
        length = request.sampling.max_new_tokens
        pause = self._seconds(self.chat.decode(request.prompt)) / self._chunks
        spans = []
        for chunk in range(1, 1 + self._chunks):
            spans.append((self.version, length * chunk // self._chunks - request.progress))
            await asyncio.sleep(pause)
            request.progress += spans[-1][1]
        tokens = list(random.Random(request.seed).randbytes(length).translate(self._digits))
        return Sample(tokens, [_LOGPROB] * length, merge_spans(spans), "length")

    async def score(self, tokens: Sequence[int], slot: int | None = None) -> Array:
        return np.full(len(tokens) - 1, _LOGPROB, np.float32)

    async def load_weights(self, weights: Weights) -> float:
        await asyncio.sleep(self._load_seconds)
        self.version = weights.version
        return 0.0

    async def load_adapter(self, slot: int, folder: str) -> None:
        await asyncio.sleep(self._load_seconds)

    async def sleep(self) -> None:
        pass

    async def wake(self) -> None:
        pass

    def close(self) -> None:
        pass


class _NoWeights:
    layout = Layout("float32", ())


class ScriptedTrainer:
    """Takes `seconds` for a step, and learns nothing."""

    def __init__(self, settings: TrainerSettings, seconds: float = 0) -> None:
        self._rank = settings.rank
        self._seconds = seconds

    def forward(self, packs: Sequence[Pack]) -> list[Array]:
        return [np.full(len(pack.targets), _LOGPROB, np.float32) for pack in packs]

    def forward_backward(self, packs: Sequence[Pack], loss: Loss, *, moved: bool = False) -> Totals:
        time.sleep(self._seconds)
        tokens = sum(len(pack.targets) for pack in packs if not pack.filler)
        return Totals(tokens=tokens, gaps={0: (0.0, tokens)} if tokens else {})

    def optim_step(self, lr: float, max_grad_norm: float | None) -> float:
        return 0.0

    def peak_memory(self) -> None:
        return None

    def snapshot(self) -> Any:
        return _NoWeights() if self._rank == 0 else None

    def offload(self) -> None:
        pass

    def restore(self) -> None:
        pass

    def seed(self, seed: int) -> None:
        pass

    def save(self, folder: str) -> None:
        Path(folder, f"rank-{self._rank}").write_bytes(bytes(4096))

    def load(self, folder: str) -> None:
        Path(folder, "rank-0").read_bytes()

    def export(self, folder: str) -> None:
        pass

    def close(self) -> None:
        pass
