"""The learner's decisions: the learning rate, when to give up, and when to checkpoint and export."""

import math

from asyncrl.config.learner import Learner
from asyncrl.config.lr_schedules import rate_at
from asyncrl.errors import RunError

MAX_SKIPPED_STEPS = 5  # in a row
MAX_RMS, MAX_GROWTH = 1.0, 4  # weights that pass both have diverged; a language model's are about 0.1


class Diverged(RunError):
    """The weights are of no more use."""


class LearnerState:
    def __init__(self, spec: Learner, steps: int | None, version: int) -> None:
        """`steps` is the most that the run may take, for the schedule."""
        self._spec, self._steps = spec, steps
        self.version = self.saved_version = version
        self.lr_factor = 1.0  # lowered by rollbacks
        self.first_rms = 0.0  # of the weights, at version 0
        self._skipped = 0
        self._gap = 0.0

    def lr_for(self, step: int, length_by_data: float | None = None) -> float:
        if step != self.version + 1:
            raise RuntimeError(f"was given step {step} at version {self.version}")
        steps = min(filter(None, (self._steps, length_by_data)), default=None)
        share = rate_at(step, steps, self._spec.warmup_steps, self._spec.schedule)
        return (self._spec.lr or 0) * self.lr_factor * share

    def was_skipped(self, grad_norm: float) -> bool:
        """Call once a step. Raises if too many in a row had a gradient that was not finite."""
        self._skipped = 0 if math.isfinite(grad_norm) else self._skipped + 1
        if self._skipped == MAX_SKIPPED_STEPS:
            raise Diverged(f"the gradient was not finite in {self._skipped} steps in a row")
        return self._skipped > 0

    def check_weights(self, rms: float, logprob_gap: float) -> None:
        """Call once a step, before its weights are saved or sampled from."""
        self._gap = logprob_gap
        if not rms <= max(MAX_RMS, MAX_GROWTH * self.first_rms):
            growth = f"has grown from {self.first_rms:.2g} to {rms:.2g}"
            raise Diverged(f"the weights' root mean square {growth}")

    def check_before_saving(self) -> None:
        """A skipped update leaves the weights as they were, so it is those that gave these logprobs."""
        if self._skipped > 1 and not math.isfinite(self._gap):
            raise Diverged(f"the model's logprobs and its last {self._skipped} gradients were not finite")

    def export_due(self) -> bool:
        return bool(every := self._spec.export_every or 0) and self.version % every == 0

    def checkpoint_due(self) -> bool:
        return bool(every := self._spec.checkpoint_every) and self.version % every == 0

    def last_checkpoint_due(self, *, stopped: bool) -> bool:
        """A run that is stopped saves even if it keeps no other checkpoints."""
        return self.version > self.saved_version and (stopped or self._spec.checkpoint_every > 0)
