"""Turns a batch of groups into training data: checks lags, and computes advantages and loss weights."""

import io
from collections.abc import Iterator, Sequence
from numbers import Real

import numpy as np
from msgspec import Struct, structs

from asyncrl.advantages import Advantage
from asyncrl.losses import Loss
from asyncrl.training.packing import Datum
from asyncrl.types import Array, Group, TokenSequence, Trajectory, is_valid


def check_lag(groups: Sequence[Group], step: int, max_staleness: int) -> None:
    """Checks the staleness bound on the tokens themselves, as a backstop to the ledger."""
    for group in groups:
        for trajectory in group.trajectories:
            for version, _ in trajectory.versions:
                if not 0 <= (lag := step - 1 - version) <= max_staleness:
                    given = f"step {step} was given row {group.lease.index} at lag {lag}"
                    raise RuntimeError(f"{given}; the bound is 0 to {max_staleness}")


class Truncation(Struct, frozen=True):
    """How to train on trajectories that were cut off by a limit."""

    mask: bool = False  # exclude them from the loss; their rewards still affect the others' advantages
    penalty: float = 0.0


def prepare(
    groups: Sequence[Group],
    advantage: Advantage,
    loss: Loss,
    truncation: Truncation = Truncation(),
    version: int = 0,
) -> list[Datum]:
    """Returns the sequences to compute. Loss weights are normalized over all groups, even skipped ones.

    Lags are counted from `version`.
    """
    by_group = [list(_data(group, advantage, loss, truncation, version)) for group in groups]
    if truncation.mask and not any(by_group):  # all masked: compute one group anyway, with zero weight
        data = prepare(groups[:1], advantage, loss, version=version)
        for datum in data:
            datum.columns["weights"][:] = 0
        return data
    lengths = [len(datum.columns["advantages"]) for data in by_group for datum in data]
    if not lengths:
        raise RuntimeError("the sampler gave no finite logprob in a whole batch; the policy has collapsed")
    keep_all = "every_group" in loss.needs or "rewards" not in loss.needs
    needed = [data for data in by_group if keep_all or any(d.columns["advantages"].any() for d in data)]
    # If every advantage is zero, compute one group anyway, to measure the logprob gap.
    chosen = [datum for data in needed for datum in data] or next(data for data in by_group if data)

    tokens = sum(lengths)
    extras = {name for datum in chosen for name in datum.extras}
    for datum in chosen:
        length = len(datum.columns["advantages"])
        divisor = _divisor(loss, length, len(lengths), tokens)
        datum.columns["weights"] = np.full(length, 1 / divisor, np.float32)
        for name in extras:  # a group may have been routed around the stage that adds it
            datum.extras.setdefault(name, np.zeros(length, np.float32))
    return chosen


def _divisor(loss: Loss, length: int, sequences: int, tokens: int) -> float:
    if isinstance(loss.reduction, str):
        return {"token_mean": tokens, "sequence_mean": sequences * length, "sum": 1}[loss.reduction]
    return sequences * loss.reduction


def _data(
    group: Group, advantage: Advantage, loss: Loss, truncation: Truncation, version: int
) -> Iterator[Datum]:
    values: Sequence[float | Sequence[Array]] = [0.0] * len(group.trajectories)
    if "rewards" in loss.needs:
        scored = (_penalised(t, truncation.penalty) for t in group.trajectories if is_valid(t.reward))
        group = structs.replace(group, trajectories=tuple(scored))
        values = advantage.function(group)
        if len(values) != len(group.trajectories):
            raise ValueError(f"got {len(values)} advantages for {len(group.trajectories)} trajectories")
    for trajectory, value in zip(group.trajectories, values, strict=True):
        if truncation.mask and trajectory.truncated:
            continue
        each = [value] * len(trajectory.sequences) if isinstance(value, (float, int, Real)) else value
        for sequence, advantages in zip(trajectory.sequences, each, strict=True):
            temperature = group.lease.sampling.temperature
            if datum := _datum(sequence, np.asarray(advantages, np.float32), temperature, version):
                yield datum


def _penalised(trajectory: Trajectory, penalty: float) -> Trajectory:
    if penalty and trajectory.truncated:
        return structs.replace(trajectory, reward=(trajectory.reward or 0) - penalty)
    return trajectory


def _datum(sequence: TokenSequence, advantages: Array, temperature: float, version: int) -> Datum | None:
    if advantages.shape not in ((), sequence.tokens.shape):
        raise ValueError(f"got advantages of shape {advantages.shape} for {len(sequence.tokens)} tokens")
    mask = sequence.mask & np.isfinite(sequence.logprobs)  # without its logprob a token has no ratio
    if not (targets := int(np.count_nonzero(mask))):
        return None
    columns = {
        "temperature": np.full(targets, temperature, np.float32),
        "advantages": advantages[mask] if advantages.ndim else np.full(targets, advantages),
        "sampler_logprobs": sequence.logprobs[mask],
        "lags": _lags(sequence, mask, targets, version),
    }
    extras = {name: extra[mask] for name, extra in sequence.extras.items()}
    experts = np.load(io.BytesIO(sequence.experts)) if sequence.experts else None
    fits = experts is not None and len(experts) == len(mask) - 1  # a stage may have changed the tokens
    return Datum(
        sequence.tokens, mask, columns, extras, experts=experts if fits else None, images=sequence.images
    )


def _lags(sequence: TokenSequence, mask: Array, targets: int, version: int) -> Array:
    """Returns each target's lag, or the oldest lag for all if a stage has changed the loss mask."""
    spans = sequence.versions or ((version, 0),)
    if len(spans) > 1 and sum(count for _, count in spans) == np.count_nonzero(sequence.mask):
        versions, counts = np.array(spans, np.int32).T
        lags: Array = np.repeat(version - versions, counts)[mask[sequence.mask]]
        return lags
    return np.full(targets, version - spans[0][0], np.int32)


def sampled_entropy(groups: Sequence[Group]) -> float:
    """Estimates the entropy, at no extra cost, as the mean negative logprob of the sampled tokens."""
    sequences = [sequence for group in groups for each in group.trajectories for sequence in each.sequences]
    logprobs = np.concatenate([sequence.logprobs for sequence in sequences])
    mask = np.concatenate([sequence.mask for sequence in sequences])
    return -float(logprobs[mask & np.isfinite(logprobs)].mean())
