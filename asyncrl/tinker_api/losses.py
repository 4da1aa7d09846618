"""The SDK's losses, by name. Each is summed over tokens and data."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct

from asyncrl import losses
from asyncrl.errors import require
from asyncrl.losses import Loss, MicroBatch

if TYPE_CHECKING:
    from torch import Tensor

_LARGEST = 3.4e38  # in float32


class LossKind(Struct, frozen=True):
    make: Callable[..., Loss]  # takes the values of `settings`, in order
    inputs: tuple[str, ...] = ("logprobs", "advantages")  # besides target_tokens
    settings: dict[str, float | None] = {}  # with their defaults


def _cross_entropy(logprobs: Tensor, batch: MicroBatch) -> Tensor:
    return -batch.extras["weights"] * logprobs


def _dro(logprobs: Tensor, batch: MicroBatch, *, beta: float) -> Tensor:
    # Clients pad prompt positions with logprob 0, which must not pull their probability towards 1.
    sampled = (batch.sampler_logprobs != 0) | (batch.advantages != 0)
    return -logprobs * batch.advantages + beta / 2 * sampled * (logprobs - batch.sampler_logprobs).square()


def _gspo(logprobs: Tensor, batch: MicroBatch, *, low: float, high: float) -> Tensor:
    mask = batch.extras["sequence_ratio_mask"]
    ratio = losses.sequence_ratios(logprobs, batch.sampler_logprobs, batch.boundaries, mask)
    return losses.clipped_loss(ratio, batch.advantages, low, high)[0]


def _clip(low: float, high: float) -> dict[str, float | None]:
    return {"clip_low_threshold": low, "clip_high_threshold": high}


KINDS = {
    "cross_entropy": LossKind(lambda: Loss(_cross_entropy), ("weights",)),
    "importance_sampling": LossKind(lambda: losses.ppo(0, math.inf, math.inf)),
    "ppo": LossKind(partial(losses.ppo, cap=math.inf), settings=_clip(0.8, 1.2)),
    "cispo": LossKind(losses.cispo, settings=_clip(0, 4)),
    "dro": LossKind(lambda beta: Loss(partial(_dro, beta=beta)), settings={"beta": None}),
    "gspo": LossKind(
        lambda low, high: Loss(partial(_gspo, low=low, high=high)),
        ("logprobs", "advantages", "sequence_ratio_mask"),
        _clip(1 - 3e-4, 1 + 4e-4),
    ),
}


def find(name: str, config: Mapping[str, float]) -> tuple[Loss, tuple[str, ...]]:
    """Returns the loss, and the names of the inputs that each datum must have."""
    advice = "pass loss_fn=ppo or loss_fn=importance_sampling"
    require(name != "stable_reinforce", f"stable_reinforce has no published formula; {advice}")
    advice = f"use forward_backward_custom, or one of {', '.join(KINDS)}"
    require(name in KINDS, f"the loss {name!r} is not supported; {advice}")
    kind = KINDS[name]
    for key in config:
        known = ", ".join(kind.settings) or "none"
        require(key in kind.settings, f"{name} has no setting {key!r}; it has {known}")
    settings = kind.settings | dict(config)
    for key, value in settings.items():
        require(value is not None and value >= 0, f"{name} needs {key} in loss_fn_config, a number from 0 up")
        fits = value == math.inf or (value or 0) <= _LARGEST  # or torch would raise, in the shared learner
        require(fits, f"{name}'s {key} must be at most {_LARGEST:g}, or infinite, not {value}")
    return kind.make(*settings.values()), kind.inputs
