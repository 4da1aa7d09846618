"""One training step: a batch is split among the ranks, and each rank makes its updates."""

from collections.abc import Sequence

from asyncrl.config.learner import Learner, objective
from asyncrl.training import Trainer, TrainerPath
from asyncrl.training.batching import Truncation, check_lag, prepare, sampled_entropy
from asyncrl.training.metrics import Totals
from asyncrl.training.packing import Pack, as_rows
from asyncrl.wire import Batch

Share = Sequence[list[Pack]]  # one rank's packs, for each update


def split_batch(spec: Learner, batch: Batch, path: TrainerPath) -> tuple[list[Share], float]:
    """Returns each rank's share, and the batch's entropy."""
    groups = [result.open() for result in batch.results]
    check_lag(groups, batch.step, batch.max_staleness)
    truncation = Truncation(spec.mask_truncated, spec.truncation_penalty)
    count, updates = min(spec.updates_per_batch, len(groups)), []
    for first in range(count):
        data = prepare(groups[first::count], *objective(spec), truncation, batch.step - 1)
        updates.append(path.pack(data, spec.ranks))
    return list(zip(*updates, strict=True)), sampled_entropy(groups)


def count_forward_tokens(shares: Sequence[Share], path: TrainerPath) -> int:
    """The tokens that pass through the model for the step's gradients, with the plain path's padding."""
    packs = [pack for share in shares for packs in share for pack in packs if not pack.filler]
    return sum(as_rows(pack)[0].size if path.why_plain else len(pack.tokens) for pack in packs)


def train_share(spec: Learner, trainer: Trainer, share: Share, lr: float) -> list[tuple[Totals, float]]:
    """Returns each update's totals and gradient norm."""
    loss, clip = objective(spec)[1], spec.max_grad_norm
    if "start_logprobs" in loss.needs:
        for packs in share[1:]:  # the first update computes its own
            for pack, logprobs in zip(packs, trainer.forward(packs), strict=True):
                pack.columns["start_logprobs"] = logprobs
    results = [(trainer.forward_backward(share[0], loss), trainer.optim_step(lr, clip))]
    for packs in share[1:]:
        results.append((trainer.forward_backward(packs, loss, moved=True), trainer.optim_step(lr, clip)))
    return results
