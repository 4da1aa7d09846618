"""One step, written in a trainer's calls: a batch is shared out, and each rank makes its updates."""

from collections.abc import Sequence

from msgspec import Struct

from asyncrl.advantages import Advantage
from asyncrl.losses import Loss
from asyncrl.training import Trainer
from asyncrl.training.batching import Truncation, check_lag, prepare, sampled_entropy
from asyncrl.training.metrics import Totals
from asyncrl.training.packing import Pack, pack_for_ranks
from asyncrl.wire import Batch

Share = Sequence[list[Pack]]  # one rank's packs, for each update


class TrainStep(Struct, frozen=True):
    advantage: Advantage
    loss: Loss
    truncation: Truncation
    updates: int
    max_grad_norm: float | None

    def split(self, batch: Batch, token_budget: int, ranks: int) -> tuple[list[Share], float]:
        """Gives each rank's share, and the batch's entropy."""
        groups = [result.open() for result in batch.results]
        check_lag(groups, batch.step, batch.max_staleness)
        count, updates = min(self.updates, len(groups)), []
        for first in range(count):
            data = prepare(groups[first::count], self.advantage, self.loss, self.truncation, batch.step - 1)
            updates.append(pack_for_ranks(data, token_budget, ranks))
        return list(zip(*updates, strict=True)), sampled_entropy(groups)

    def train(self, trainer: Trainer, share: Share, lr: float) -> list[tuple[Totals, float]]:
        """Gives each update's totals and gradient norm."""
        first, *later = share
        if "start_logprobs" in self.loss.needs:  # the first update computes its own
            for packs in later:
                for pack, logprobs in zip(packs, trainer.forward(packs), strict=True):
                    pack.columns["start_logprobs"] = logprobs
        results = [(trainer.forward_backward(first, self.loss), trainer.optim_step(lr, self.max_grad_norm))]
        for packs in later:
            totals = trainer.forward_backward(packs, self.loss, moved=True)
            results.append((totals, trainer.optim_step(lr, self.max_grad_norm)))
        return results
