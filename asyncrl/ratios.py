"""Ratios of probabilities, and PPO's clipping of them. Like the losses, it does not import torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def of_tokens(logprobs: Tensor | None, against: Tensor | None) -> Tensor:
    assert logprobs is not None and against is not None
    # Clamped before exp, which would overflow and turn a zero advantage into NaN.
    return (logprobs - against).clamp(max=20).exp()


def of_sequences(logprobs: Tensor, against: Tensor, boundaries: Tensor, mask: Tensor) -> Tensor:
    """The geometric mean of each sequence's ratios under `mask`, at each of its tokens."""
    lengths = boundaries.diff()
    owners = (lengths.new_ones(len(lengths)).cumsum(0) - 1).repeat_interleave(lengths)
    zeros = logprobs.new_zeros(len(lengths))
    sums = zeros.index_add(0, owners, (logprobs.detach() - against) * mask)
    means = sums / zeros.index_add(0, owners, mask).clamp(min=1)
    # Its value is the sequence's and its gradient the token's own, so advantages may differ by token.
    return of_tokens(means[owners] + logprobs, logprobs.detach())


def clipped(
    ratio: Tensor, advantages: Tensor, low: float, high: float, cap: float | None = None
) -> tuple[Tensor, dict[str, Tensor]]:
    """Each token's loss, and whether it was clipped."""
    kept = ratio.clamp(max=high).where(advantages >= 0, ratio.clamp(low, cap))
    return -advantages * kept, {"clipped": kept != ratio}
