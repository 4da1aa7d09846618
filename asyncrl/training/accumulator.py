"""Accumulates the loss and metrics over a step's micro-batches (packs)."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from asyncrl.training.metrics import Totals
from asyncrl.types import Array


class Accumulator:
    """Sums stay on the device until the end, since reading one would synchronize with the GPU."""

    def __init__(self, device: torch.device) -> None:
        self._tokens = 0
        self._counts: defaultdict[int, int] = defaultdict(int)  # by lag
        self._metrics: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))
        self._sums: dict[str | int, Tensor] = defaultdict(lambda: torch.zeros((), device=device))

    @torch.no_grad()
    def add(self, loss: Tensor, tokens: int, metrics: dict[str, Tensor]) -> None:
        self._sums["loss"] += loss
        self._tokens += tokens
        for name, values in metrics.items():
            self._metrics[name] += values.sum()

    def compare(self, log_weights: Tensor, lags: Tensor, lags_on_host: Array) -> None:
        gaps, weights = log_weights.abs(), log_weights.clamp(max=20).exp()
        self._sums["gap_max"] = self._sums["gap_max"].maximum(gaps.max())
        self._sums["weights"] += weights.sum()
        self._sums["squares"] += weights.square().sum()
        for lag, count in np.transpose(np.unique(lags_on_host, return_counts=True)).tolist():
            self._sums[lag] += gaps.where(lags == lag, 0).sum()
            self._counts[lag] += count

    def totals(self) -> Totals:
        names = ("loss", "gap_max", "weights", "squares")
        loss, gap_max, weights, squares = (self._sums[name].item() for name in names)
        metrics = {name: value.item() for name, value in self._metrics.items()}
        gaps = {lag: (self._sums[lag].item(), count) for lag, count in self._counts.items()}
        return Totals(loss, self._tokens, metrics, gap_max, gaps, (weights, squares))
