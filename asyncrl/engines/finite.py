"""Diverged weights fail the requests that use them, and never the engine."""

from collections.abc import Sequence

import numpy as np

from asyncrl.types import Array

NOT_FINITE = "the model's logits are not finite"


def require_finite(logprobs: Array | Sequence[float | None]) -> None:
    """None counts as NaN. Minus infinity passes, since a healthy model may rule a token out."""
    if np.isnan(np.asarray(logprobs, np.float32)).any():
        raise FloatingPointError(NOT_FINITE)
