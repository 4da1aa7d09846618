"""The server's base model, and validation of requests against it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct

from asyncrl.config.lora import Lora
from asyncrl.errors import require
from asyncrl.tinker_api.schemas import LoraConfig, Optimizer
from asyncrl.types import Array

ALPHA = 32  # for every rank, as the learning rates in Tinker's recipes assume


class BaseModelInfo(Struct, frozen=True, kw_only=True):
    name: str
    fingerprint: str
    vocabulary: int
    max_length: int
    max_rank: int
    layers: dict[str, list[str]]  # LoRA target names, under "attention" and "mlp"

    def check_name(self, name: str | None) -> None:
        same = name in (None, self.name) or Path(name or "") == Path(self.name).resolve()
        require(same, f"this server holds {self.name}, not {name}; ask for that, or serve --model {name}")

    def check_optimizer(self, optimizer: Optimizer | None) -> None:
        kind = optimizer.type if optimizer else "adamw"
        require(kind == "adamw", f"the optimizer {kind} is not supported; use adamw")

    def check_rank(self, rank: int) -> None:
        limit = f"the rank must be from 1 to {self.max_rank}"
        require(1 <= rank <= self.max_rank, f"{limit}, not {rank}; see the server's --max-lora-rank")

    def lora(self, config: LoraConfig | None) -> Lora:
        require(config, "the server trains LoRA models only; `asyncrl train` can train a whole model")
        assert config
        self.check_rank(config.rank)
        targets = self.layers["attention"] * config.train_attn + self.layers["mlp"] * config.train_mlp
        require(targets, "no layer to adapt (train_unembed is not supported); set train_attn and train_mlp")
        return Lora(config.rank, ALPHA, tuple(targets))

    def tokens(self, tokens: Sequence[int] | Array, what: str, spare: int = 0) -> Array:
        """Validates the tokens and returns them as int32. `spare` more tokens must fit after them."""
        require(len(tokens), f"{what} is empty")
        room, advice = self.max_length - spare, "shorten it, or raise the server's --max-length"
        require(len(tokens) <= room, f"{what} has {len(tokens)} tokens, and at most {room} fit; {advice}")
        array = np.asarray(tokens)
        for token in (array.min(), array.max()):
            fault = f"{what} holds the token {token}, but the vocabulary is 0 to {self.vocabulary - 1}"
            require(0 <= token < self.vocabulary, f"{fault}; use the tokenizer of {self.name}")
        return array.astype(np.int32)
