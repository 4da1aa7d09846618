"""Runs a client's forward or forward_backward request on a Trainer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct

from asyncrl.losses import Loss, MicroBatch
from asyncrl.training import Trainer, TrainerPath
from asyncrl.training.packing import Datum, Pack
from asyncrl.types import Array

if TYPE_CHECKING:
    from torch import Tensor


class Example(Struct, frozen=True):
    """A datum in the SDK's layout: each array has an entry for each token."""

    tokens: Array
    targets: Array
    inputs: Mapping[str, Array]


class RankResult(Struct, frozen=True):
    """What one rank has computed."""

    loss: float
    places: list[Array]  # for each pack, its targets' indices in the whole request
    logprobs: list[Array]


class ForwardBackward(Struct, frozen=True):
    examples: Sequence[Example]
    loss: Loss
    backward: bool

    def split(self, path: TrainerPath, ranks: int) -> list[list[Pack]]:
        data = list(map(_datum, self.examples, self._starts[:-1]))
        return path.pack(data, ranks)

    def gather(self, parts: Sequence[RankResult]) -> tuple[float, Array, Array]:
        """Returns the loss, all logprobs in example order, and the offset of each example's logprobs."""
        logprobs = np.empty(self._starts[-1], np.float32)
        for part in parts:
            for places, values in zip(part.places, part.logprobs, strict=True):
                logprobs[places] = values
        return sum(part.loss for part in parts), logprobs, self._starts

    @property
    def _starts(self) -> Array:
        return np.cumsum([0, *(len(example.tokens) for example in self.examples)])


def compute(trainer: Trainer, packs: Sequence[Pack], loss: Loss, backward: bool) -> RankResult:
    real = [pack for pack in packs if not pack.filler]
    places = [pack.columns["places"] for pack in real]
    if not backward:
        scored = [each for pack, each in zip(packs, trainer.forward(packs), strict=True) if not pack.filler]
        total = sum(_value(loss, pack, each) for pack, each in zip(real, scored, strict=True))
        return RankResult(total, places, scored)

    seen: list[Tensor] = []

    def recording(logprobs: Tensor, batch: MicroBatch) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        seen.append(logprobs.detach())
        return loss.function(logprobs, batch)

    totals = trainer.forward_backward(packs, Loss(recording, (), "sum"))
    return RankResult(totals.loss, places, [each.cpu().numpy() for each in seen])


def _datum(example: Example, start: int) -> Datum:
    length = len(example.tokens)
    ones, zeros = np.ones(length, np.float32), np.zeros(length, np.float32)
    extras = dict(example.inputs)
    columns = {
        "temperature": ones,
        "weights": ones,
        "advantages": extras.pop("advantages", zeros),
        "sampler_logprobs": extras.pop("logprobs", zeros),
        "lags": np.zeros(length, np.int32),
        "places": np.arange(start, start + length),
    }
    tokens = np.append(example.tokens, example.targets[-1:])
    return Datum(tokens, np.arange(length + 1) > 0, columns, extras, example.targets)


def _value(loss: Loss, pack: Pack, logprobs: Array) -> float:
    from torch import tensor

    batch = MicroBatch(
        boundaries=tensor(pack.boundaries).long(),
        sampler_logprobs=tensor(pack.columns["sampler_logprobs"]),
        advantages=tensor(pack.columns["advantages"]),
        extras={name: tensor(values) for name, values in pack.extras.items()},
    )
    result = loss.function(tensor(logprobs), batch)
    return float((result[0] if isinstance(result, tuple) else result).sum())
