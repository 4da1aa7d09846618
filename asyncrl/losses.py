"""Losses. The driver reads this module, so it uses tensors' methods and does not import torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal, get_args

from msgspec import Struct

from asyncrl.errors import require, require_choice, require_positive

if TYPE_CHECKING:
    from torch import Tensor

    LossFunction = Callable[[Tensor, "MicroBatch"], Tensor | tuple[Tensor, dict[str, Tensor]]]

Need = Literal["rewards", "start_logprobs", "reference_logprobs", "entropy", "every_group"]
Reduction = Literal["token_mean", "sequence_mean", "sum"]


@dataclass(frozen=True)
class MicroBatch:
    """Whole sequences. Except for `boundaries`, a tensor has an entry for each token that carries loss."""

    boundaries: Tensor  # sequence i holds the entries from boundaries[i] up to boundaries[i + 1]
    sampler_logprobs: Tensor
    advantages: Tensor
    extras: dict[str, Tensor]
    start_logprobs: Tensor | None = None  # these three are given only to a loss that needs them
    reference_logprobs: Tensor | None = None
    entropy: Tensor | None = None


class Loss(Struct, frozen=True):
    """A function from the learner's logprobs and a micro-batch to a loss for each token.

    It may also return a dict of per-token metrics. The runtime reduces over the whole batch, so the
    gradient does not depend on how the batch is cut. A number as `reduction` stands for every sequence's
    length. Groups whose advantages are all zero are not computed, unless it needs "every_group".
    """

    function: LossFunction
    needs: tuple[Need, ...] = ("rewards",)
    reduction: Reduction | float = "token_mean"

    def __post_init__(self) -> None:
        require(callable(self.function), f"a loss must be a function, not {self.function!r}")
        require(not isinstance(self.needs, str), f"needs must be a tuple of names, not {self.needs!r}")
        for need in self.needs:
            require_choice(get_args(Need), need=need)
        if isinstance(self.reduction, str):
            require_choice(get_args(Reduction), reduction=self.reduction)
        else:
            require_positive(reduction=self.reduction)


def ppo(low: float = 0.8, high: float = 1.28, cap: float = 5.0) -> Loss:
    """The clipped policy gradient, on each token's ratio of the learner's probability to the sampler's.

    Clipping alone leaves a bad token's weight unbounded, so a ratio above `cap` gives no gradient either.
    """
    require(0 <= low <= 1 <= high <= cap, f"ppo needs 0 <= low <= 1 <= high <= cap, not {low}, {high}, {cap}")
    return Loss(partial(_ppo, low=low, high=high, cap=cap))


def _ppo(
    logprobs: Tensor, batch: MicroBatch, *, low: float, high: float, cap: float
) -> tuple[Tensor, dict[str, Tensor]]:
    # Clamped before exp, which would overflow and turn a zero advantage into NaN.
    ratio = (logprobs - batch.sampler_logprobs).clamp(max=20).exp()
    clipped = ratio.clamp(max=high).where(batch.advantages >= 0, ratio.clamp(low, cap))
    return -batch.advantages * clipped, {"clipped": clipped != ratio}
