"""What a row sampler is given, and the sampler of `--curriculum signal`. See docs/curricula.md."""

from msgspec import Struct

from asyncrl.errors import require
from asyncrl.types import Outcome, Row
from asyncrl.utils.seeds import derive_seed


class Candidate(Struct, frozen=True, kw_only=True):
    """A row that may be leased in this epoch."""

    row: Row
    index: int = 0  # its place in its source, before shuffling
    source: str = "train"
    epoch: int = 0
    step: int = 0  # how many steps have ended
    repeats: bool = True  # false for an iterator's row, which comes only once

    @property
    def key(self) -> tuple[str, int]:
        """Identifies the row in every epoch."""
        return self.source, self.index


class Observation(Candidate, frozen=True, kw_only=True):
    """A row that was leased, with its final outcome."""

    outcome: Outcome = "trained"
    rewards: tuple[float, ...] = ()  # the valid ones, after the last stage
    tokens: int = 0  # sampled for its last attempt

    @property
    def flat(self) -> bool:
        """Whether it has several rewards, and all are equal."""
        return len(self.rewards) > 1 and len(set(self.rewards)) == 1


class SignalCurriculum:
    """Skips a row whose last group was flat, except in one epoch out of `retry_every`."""

    def __init__(self, retry_every: int = 8) -> None:
        valid = isinstance(retry_every, int) and retry_every >= 1
        require(valid, f"retry_every must be a whole number of at least 1, not {retry_every!r}")
        self._retry_every = retry_every
        self._settings_ = {"retry_every": retry_every}
        # A byte for each row, by source. Checkpoints hold it under this name.
        self._flat: dict[str, bytearray] = {}

    def choose(self, candidate: Candidate) -> bool:
        flat, index = self._flat.get(candidate.source, b""), candidate.index
        if index >= len(flat) or not flat[index]:
            return True
        # Rows take turns. If all were retried in one epoch, its batches would be nearly all flat.
        return (candidate.epoch + derive_seed(*candidate.key)) % self._retry_every == 0

    def observe(self, observation: Observation) -> None:
        if observation.repeats and len(observation.rewards) > 1:
            flat = self._flat.setdefault(observation.source, bytearray())
            flat.extend(bytes(max(0, observation.index + 1 - len(flat))))
            flat[observation.index] = observation.flat

    def metrics(self) -> dict[str, float]:
        return {"flat_rows": sum(flat.count(1) for flat in self._flat.values())}
