"""The core types: the leases that generators get, and the trajectories that they return."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Annotated, Any, Literal, Self

import numpy as np
from msgspec import Struct, structs
from numpy.typing import ArrayLike

from asyncrl.errors import require
from asyncrl.utils.schema import COUNT, Setting, Settings

Row = Mapping[str, Any]
Array = np.ndarray[Any, Any]
Finish = Literal["stop", "length"]
OnStale = Literal["wait", "drop"]
Outcome = Literal["trained", "filtered", "stale", "failed", "unused"]
Spans = tuple[tuple[int, int], ...]
Score = float | Mapping[str, float] | None

ACCURACY_KEY = "accuracy_key"  # in `Trajectory.info`, names the entry that says whether it was correct


class Sampling(Settings, frozen=True, kw_only=True):
    """How to sample tokens. Only the end tokens are read from the model's generation_config.json."""

    max_new_tokens: Annotated[int, Setting("sampling", "the longest completion", COUNT)] = 512
    temperature: Annotated[float, Setting("sampling", "higher gives more varied samples")] = 1.0
    top_p: Annotated[float, Setting("sampling", "nucleus sampling; for asyncrl eval only")] = 1.0
    top_k: Annotated[int | None, Setting("sampling", "top-k sampling; for asyncrl eval only", COUNT)] = None
    stop: Annotated[tuple[str, ...], Setting("sampling", "text that ends a completion; may repeat")] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        # vLLM refuses more, and quietly raises less, which the learner would not know.
        valid = self.temperature == 0 or 0.01 <= self.temperature <= 2
        require(valid, f"temperature must be 0, or from 0.01 to 2, not {self.temperature!r}")
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        valid = not isinstance(self.stop, str) and all(self.stop)
        require(valid, f"stop must be a tuple of non-empty strings, not {self.stop!r}")


class ImageSpan(Struct, frozen=True):
    """An image in a sequence. The vision tower fills the first and the last of `tokens[start:end]`."""

    start: int
    end: int
    digest: str  # equal for equal images
    pixels: bytes  # the processor's tensors, compressed

    def __repr__(self) -> str:
        return f"<image {self.digest[:8]} in tokens {self.start} to {self.end}>"


class TokenSequence(Struct, frozen=True, eq=False):
    """Tokens as the engine saw them. Every array has one entry for each token."""

    tokens: Array  # int32
    mask: Array  # bool: the token carries loss
    logprobs: Array  # float32: the sampler's, and 0 for a token that was not sampled
    versions: Spans  # (version, count) runs over the sampled tokens, in order
    finish: Finish
    extras: dict[str, Array] = {}
    experts: bytes = b""  # for router replay: the engine's `Sample.experts`, in NumPy's .npy format
    images: tuple[ImageSpan, ...] = ()

    def __post_init__(self) -> None:
        for name, values in (("mask", self.mask), ("logprobs", self.logprobs), *self.extras.items()):
            if values.shape != self.tokens.shape:
                raise ValueError(f"{name} has shape {values.shape}, but there are {len(self.tokens)} tokens")
        if not len(self.tokens) or self.mask[0]:
            raise ValueError("a sequence starts with a token that carries no loss")
        if self.images and self.images[-1].end >= len(self.tokens):
            raise ValueError("the tokens end within an image; cut `images` along with them")

    def with_extras(self, **extras: ArrayLike) -> Self:
        """A copy with more per-token values, which reach the loss by name."""
        added = {name: np.asarray(values, np.float32) for name, values in extras.items()}
        return structs.replace(self, extras=self.extras | added)


class Trajectory(Struct, frozen=True, eq=False):
    """One episode: one or more sequences under one reward."""

    sequences: tuple[TokenSequence, ...]
    text: str  # what the model said, its turns joined by newlines
    reward: float | None = None
    parts: dict[str, float] = {}
    info: dict[str, Any] = {}
    text_versions: Spans = ()  # (version, characters) runs over `text`, if several versions sampled it
    episode: int | None = None  # its place in the group as sampled, which ties it to its transcript

    @property
    def versions(self) -> Spans:
        return merge_spans([span for sequence in self.sequences for span in sequence.versions])

    @property
    def truncated(self) -> bool:
        """Whether a limit ended it, and not the model."""
        return self.sequences[-1].finish == "length"

    def scored(self, score: Score) -> Self:
        """A copy with this reward: a number, a dict of named parts to be summed, or None for no reward."""
        if type(score) is not float and isinstance(score, Mapping):
            parts = {str(name): as_reward(value) for name, value in score.items()}
            return structs.replace(self, reward=sum(parts.values(), 0.0), parts=parts)
        return structs.replace(self, reward=None if score is None else as_reward(score), parts={})


class Lease(Struct, frozen=True, kw_only=True):
    """A row to roll out: for training by a deadline, or for a named evaluation at a pinned version."""

    id: int
    source: str
    epoch: int
    index: int  # the row's place in its source, before shuffling
    row: Row
    group_size: int
    sampling: Sampling
    seed: int
    deadline: int | None = None
    evaluation: str | None = None
    version: int | None = None


class Group(Struct, frozen=True, eq=False):
    """The trajectories of one lease."""

    lease: Lease
    trajectories: tuple[Trajectory, ...]

    @property
    def row(self) -> Row:
        return self.lease.row

    @property
    def rewards(self) -> list[float | None]:
        return [trajectory.reward for trajectory in self.trajectories]

    def scored(self, scores: Sequence[Score]) -> Self:
        """A copy with one reward for each trajectory."""
        if len(scores) != len(self.trajectories):
            raise ValueError(f"got {len(scores)} rewards for {len(self.trajectories)} trajectories")
        return structs.replace(self, trajectories=tuple(map(Trajectory.scored, self.trajectories, scores)))


def merge_spans(spans: Sequence[tuple[int, int]]) -> Spans:
    """Join neighbouring spans of one version, and leave out the empty ones."""
    if len(spans) == 1 and spans[0][1]:
        return (spans[0],)
    merged: list[tuple[int, int]] = []
    for version, count in spans:
        if merged and merged[-1][0] == version:
            merged[-1] = (version, merged[-1][1] + count)
        elif count:
            merged.append((version, count))
    return tuple(merged)


def is_valid(reward: float | None) -> bool:
    return reward is not None and math.isfinite(reward)


def as_reward(value: Any) -> float:
    if type(value) is float and math.isfinite(value):
        return value
    with suppress(OverflowError):
        if isinstance(value, Real | Decimal | np.bool_) and math.isfinite(value):
            return float(value)
    raise ValueError(f"a reward must be a finite number, not {value!r:.60}")
