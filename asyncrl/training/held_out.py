"""The held-out loss of supervised training: a forward pass, summed for each row."""

from collections.abc import Iterable, Sequence

import numpy as np

from asyncrl.advantages import Advantage, centred
from asyncrl.losses import cross_entropy
from asyncrl.training import TrainerPath
from asyncrl.training.batching import prepare
from asyncrl.training.packing import Pack
from asyncrl.types import Array, Group


def pack_rows(groups: Sequence[Group], path: TrainerPath, ranks: int) -> list[list[Pack]]:
    """Packing reorders the sequences, so a column says which row each token is from."""
    data = []
    for number, group in enumerate(groups):
        for datum in prepare([group], Advantage(centred), cross_entropy()):
            datum.columns["rows"] = np.full(len(datum.columns["weights"]), number)
            data.append(datum)
    return path.pack(data, ranks)


def row_losses(scored: Iterable[tuple[Pack, Array]], rows: int) -> list[float]:
    """Returns each row's mean loss for a token, from each pack's logprobs."""
    sums, counts = np.zeros(rows), np.zeros(rows)
    for pack, logprobs in scored:
        if not pack.filler:
            sums -= np.bincount(pack.columns["rows"], logprobs, rows)
            counts += np.bincount(pack.columns["rows"], minlength=rows)
    return [*map(float, sums / counts)]
