"""Policy losses. The driver imports this module, so it uses tensor methods and does not import torch."""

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
else:
    LossFunction = Callable  # `inspect.signature(Loss)` looks the name up

__all__ = [
    "Loss",
    "MicroBatch",
    "cispo",
    "cross_entropy",
    "decoupled_ppo",
    "gspo",
    "masked_is",
    "ppo",
    "truncated_is",
    "with_kl",
    "with_reduction",
]

Need = Literal["rewards", "start_logprobs", "reference_logprobs", "entropy", "every_group"]
Reduction = Literal["token_mean", "sequence_mean", "sum"]


@dataclass(frozen=True)
class MicroBatch:
    """Whole sequences. Every tensor except `boundaries` has an entry for each token in the loss mask."""

    boundaries: Tensor  # sequence i holds the entries from boundaries[i] up to boundaries[i + 1]
    sampler_logprobs: Tensor
    advantages: Tensor
    extras: dict[str, Tensor]
    start_logprobs: Tensor | None = None  # these three are set only if named in the loss's `needs`
    reference_logprobs: Tensor | None = None
    entropy: Tensor | None = None


class Loss(Struct, frozen=True):
    """A function from the learner's logprobs and a micro-batch to a loss for each token.

    It may also return a dict of per-token metrics. The runtime reduces over the whole batch, so the
    gradient does not depend on micro-batching. A numeric `reduction` is a fixed length to divide each
    sequence by (Dr. GRPO). Groups whose advantages are all zero are skipped, unless it needs "every_group".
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


Result = tuple["Tensor", dict[str, "Tensor"]]
_FROM_START: tuple[Need, ...] = ("rewards", "start_logprobs")


def ppo(low: float = 0.8, high: float = 1.28, cap: float = 5.0) -> Loss:
    """PPO's clipped loss, on each token's ratio of the learner's probability to the sampler's.

    Dual clip: with a negative advantage the ratio is otherwise unbounded, so above `cap` it has no gradient.
    """
    require(0 <= low <= 1 <= high <= cap, f"ppo needs 0 <= low <= 1 <= high <= cap, not {low}, {high}, {cap}")
    return Loss(partial(_ppo, low=low, high=high, cap=cap))


def decoupled_ppo(low: float = 0.8, high: float = 1.28, cap: float = 5.0) -> Loss:
    """PPO against the step's starting policy, times the IS weight start / sampler (0 if above `cap`)."""
    return masked_is(low, high, floor=0, cap=cap)


def masked_is(low: float = 0.8, high: float = 1.28, floor: float = 0.5, cap: float = 5.0) -> Loss:
    """Like `decoupled_ppo`, but an importance weight below `floor` also becomes 0 (IcePop)."""
    _check_bounds((low, high), (floor, cap))
    return Loss(partial(_masked_is, low=low, high=high, floor=floor, cap=cap), _FROM_START)


def truncated_is(low: float = 0.8, high: float = 1.28, cap: float = 2.0) -> Loss:
    """Like `decoupled_ppo`, but an importance weight above `cap` is clamped to `cap` (TIS)."""
    _check_bounds((low, high), (0, cap))
    return Loss(partial(_truncated_is, low=low, high=high, cap=cap), _FROM_START)


def cispo(low: float = 0.0, high: float = 5.0) -> Loss:
    """The policy gradient, weighted by the clipped ratio to the sampler. No token loses its gradient."""
    _check_bounds((low, high))
    return Loss(partial(_cispo, low=low, high=high))


def cross_entropy() -> Loss:
    """The loss of supervised training: each token's negative logprob."""
    return Loss(_cross_entropy, needs=())


def gspo(low: float = 1 - 3e-4, high: float = 1 + 4e-4) -> Loss:
    """PPO on the geometric mean of a sequence's token ratios to the step's starting policy."""
    _check_bounds((low, high))
    return Loss(partial(_gspo, low=low, high=high), _FROM_START, "sequence_mean")


def with_kl(loss: Loss, weight: float) -> Loss:
    """Adds a penalty on the KL divergence from the starting model, by the k3 estimator."""
    require_positive(weight=weight)
    needs: tuple[Need, ...] = (*loss.needs, "reference_logprobs", "every_group")
    return Loss(partial(_with_kl, inner=loss.function, weight=weight), needs, loss.reduction)


def with_reduction(loss: Loss, reduction: Reduction | float) -> Loss:
    return Loss(loss.function, loss.needs, reduction)


def _cross_entropy(logprobs: Tensor, batch: MicroBatch) -> Tensor:
    return -logprobs


def _ppo(logprobs: Tensor, batch: MicroBatch, *, low: float, high: float, cap: float) -> Result:
    return clipped_loss(token_ratios(logprobs, batch.sampler_logprobs), batch.advantages, low, high, cap)


def _masked_is(
    logprobs: Tensor, batch: MicroBatch, *, low: float, high: float, floor: float, cap: float
) -> Result:
    losses, metrics = clipped_loss(token_ratios(logprobs, batch.start_logprobs), batch.advantages, low, high)
    weights = token_ratios(batch.start_logprobs, batch.sampler_logprobs)
    outside = (weights < floor) | (weights > cap)
    return losses * weights.masked_fill(outside, 0), {"clipped": metrics["clipped"] | outside}


def _truncated_is(logprobs: Tensor, batch: MicroBatch, *, low: float, high: float, cap: float) -> Result:
    losses, metrics = clipped_loss(token_ratios(logprobs, batch.start_logprobs), batch.advantages, low, high)
    weights = token_ratios(batch.start_logprobs, batch.sampler_logprobs)
    return losses * weights.clamp(max=cap), {"clipped": metrics["clipped"] | (weights > cap)}


def _cispo(logprobs: Tensor, batch: MicroBatch, *, low: float, high: float) -> Result:
    ratio = token_ratios(logprobs.detach(), batch.sampler_logprobs)
    weights = ratio.clamp(low, high)
    return -weights * batch.advantages * logprobs, {"clipped": weights != ratio}


def _gspo(logprobs: Tensor, batch: MicroBatch, *, low: float, high: float) -> Result:
    assert batch.start_logprobs is not None
    everywhere = logprobs.new_ones(len(logprobs))
    ratio = sequence_ratios(logprobs, batch.start_logprobs, batch.boundaries, everywhere)
    return clipped_loss(ratio, batch.advantages, low, high)


def _with_kl(logprobs: Tensor, batch: MicroBatch, *, inner: LossFunction, weight: float) -> Result:
    assert batch.reference_logprobs is not None
    result = inner(logprobs, batch)
    losses, metrics = result if isinstance(result, tuple) else (result, {})
    difference = (batch.reference_logprobs - logprobs).clamp(max=20)
    kl = difference.expm1() - difference
    return losses + weight * kl, metrics | {"kl": kl}


def _check_bounds(*pairs: tuple[float, float]) -> None:
    for low, high in pairs:
        require(0 <= low <= 1 <= high, f"a loss's bounds must lie either side of 1, not at {low} and {high}")


def token_ratios(logprobs: Tensor | None, against: Tensor | None) -> Tensor:
    assert logprobs is not None and against is not None
    # Clamped before exp, which would overflow and turn a zero advantage into NaN.
    return (logprobs - against).clamp(max=20).exp()


def sequence_ratios(logprobs: Tensor, against: Tensor, boundaries: Tensor, mask: Tensor) -> Tensor:
    """Returns, at each token, the geometric mean of its sequence's ratios under `mask`."""
    lengths = boundaries.diff()
    owners = (lengths.new_ones(len(lengths)).cumsum(0) - 1).repeat_interleave(lengths)
    zeros = logprobs.new_zeros(len(lengths))
    sums = zeros.index_add(0, owners, (logprobs.detach() - against) * mask)
    means = sums / zeros.index_add(0, owners, mask).clamp(min=1)
    # The value is the sequence's but the gradient is the token's own, so advantages may differ by token.
    return token_ratios(means[owners] + logprobs, logprobs.detach())


def clipped_loss(
    ratio: Tensor, advantages: Tensor, low: float, high: float, cap: float | None = None
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns each token's loss, and whether it was clipped."""
    kept = ratio.clamp(max=high).where(advantages >= 0, ratio.clamp(low, cap))
    return -advantages * kept, {"clipped": kept != ratio}
