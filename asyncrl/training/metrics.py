"""Each rank's sums for a step, and the metrics computed from them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec import Struct


class Totals(Struct, frozen=True):
    """One rank's part of a forward and backward pass."""

    loss: float = 0.0
    tokens: int = 0
    metrics: dict[str, float] = {}  # returned by the loss, summed over tokens
    # The rest compare the sampler's logprobs with those at the step's start, where these were computed.
    gap_max: float = 0.0
    gaps: dict[int, tuple[float, int]] = {}  # lag -> (sum of gaps, tokens)
    weights: tuple[float, float] = (0.0, 0.0)  # the sum of the importance weights, and of their squares


def summarise(parts: Sequence[Totals], updates: int) -> dict[str, Any]:
    scored = sum(part.tokens for part in parts)
    sums: Counter[str] = Counter()
    gaps: Counter[int] = Counter()
    counts: Counter[int] = Counter()
    for part in parts:
        sums.update(part.metrics)
        gaps.update({lag: gap for lag, (gap, _) in part.gaps.items()})
        counts.update({lag: count for lag, (_, count) in part.gaps.items()})
    weight, square = (sum(part.weights[which] for part in parts) for which in (0, 1))
    return {
        "loss": sum(part.loss for part in parts) / updates,
        "scored_tokens": scored,
        "logprob_gap_mean": gaps.total() / counts.total(),
        "logprob_gap_max": max(part.gap_max for part in parts),
        "logprob_gap_by_lag": {str(lag): gaps[lag] / counts[lag] for lag in sorted(counts)},
        "effective_sample_size": weight**2 / square / counts.total() if square else 0.0,
        "clip_fraction": sums["clipped"] / scored,
        **{f"loss/{name}": total / scored for name, total in sums.items()},
    }


def without_sampler(metrics: dict[str, Any]) -> dict[str, Any]:
    """For supervised training, where what compares the learner with a sampler means nothing."""
    compared = ("logprob_gap", "effective_sample_size", "clip_fraction", "entropy")
    kept = {name: each for name, each in metrics.items() if not name.startswith(compared)}
    return {"supervised": True} | kept
