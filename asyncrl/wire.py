"""Messages between actors. Token arrays are sent as packed bytes, which the buffer never decodes."""

from typing import Any, Literal, Self

import msgspec
import numpy as np
from msgspec import Struct

from asyncrl.types import Finish, Group, Lease, Spans, TokenSequence, Trajectory, merge_spans

Verdict = Literal["finished", "filtered", "failed", "cancelled"]

_ARRAY = 1  # msgpack extension code
_DTYPE_BYTES = 4


def _encode_other(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "biuf":
        return msgspec.msgpack.Ext(_ARRAY, value.dtype.str.encode().ljust(_DTYPE_BYTES) + value.tobytes())
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"a trajectory cannot carry a {type(value).__name__}; keep plain data in its info")


def _decode_array(_code: int, data: memoryview) -> Any:
    return np.frombuffer(data, bytes(data[:_DTYPE_BYTES]).decode().rstrip(), offset=_DTYPE_BYTES)


class SequenceSummary(Struct, frozen=True):
    versions: Spans
    finish: Finish


class TrajectorySummary(Struct, frozen=True):
    """A trajectory without its arrays."""

    sequences: tuple[SequenceSummary, ...]
    text: str
    reward: float | None
    parts: dict[str, float]
    info: dict[str, Any]
    text_versions: Spans = ()
    episode: int | None = None

    @property
    def versions(self) -> Spans:
        return merge_spans([span for sequence in self.sequences for span in sequence.versions])

    @property
    def length(self) -> int:
        return sum(count for sequence in self.sequences for _, count in sequence.versions)


class Episode(Struct, frozen=True):
    """An episode's conversation, and how it ended before any stage saw it."""

    number: int
    turns: bytes  # JSON, which the buffer logs without decoding it
    finish: Literal["stop", "length", "limit", "error"]
    detail: str  # the limit or the error
    info: dict[str, Any]
    reward: float | None = None
    parts: dict[str, float] = {}
    thumbnails: dict[str, bytes] = {}  # JPEG files, by the digests that its turns name


_encoder = msgspec.msgpack.Encoder(enc_hook=_encode_other)
_whole = msgspec.msgpack.Decoder(tuple[Trajectory, ...], ext_hook=_decode_array, dec_hook=lambda _, a: a)
_summaries = msgspec.msgpack.Decoder(tuple[TrajectorySummary, ...], ext_hook=_decode_array)  # for `info`
_NO_TRAJECTORIES = _encoder.encode(())


class GroupResult(Struct, frozen=True):
    """A lease's result, on its way to the buffer."""

    lease: Lease
    verdict: Verdict
    trajectories: bytes = _NO_TRAJECTORIES
    reason: str = ""  # why the group, or one of its episodes, was dropped or failed
    sampled: int = 0  # tokens, including those of failed episodes
    reward_errors: int = 0  # episodes whose reward raised, timed out or crashed
    rewards_invalid: int = 0  # episodes whose reward was not a finite number
    spent: dict[str, float] = {}  # seconds that this group spent in each part of the pipeline
    busy: dict[str, float] = {}  # those parts' busy seconds since they last reported
    episodes: tuple[Episode, ...] = ()  # those that were transcribed
    warnings: frozenset[str] = frozenset()  # each is shown once in a run
    pixels: dict[str, bytes] = {}  # by digest, so that an image is sent once for all its trajectories

    def holding(self, group: Group) -> Self:
        sequences = (sequence for each in group.trajectories for sequence in each.sequences)
        pixels = {image.digest: image.pixels for sequence in sequences for image in sequence.images}
        trajectories = _with_pixels(group.trajectories, {}) if pixels else group.trajectories
        return msgspec.structs.replace(self, trajectories=_encoder.encode(trajectories), pixels=pixels)

    def ended(self, verdict: Verdict, reason: str) -> Self:
        return msgspec.structs.replace(self, verdict=verdict, reason=reason)

    def timed(self, spent: dict[str, float], busy: dict[str, float]) -> Self:
        return msgspec.structs.replace(self, spent=self.spent | spent, busy=self.busy | busy)

    def for_learner(self) -> Self:
        return msgspec.structs.replace(self, episodes=()) if self.episodes else self

    def open(self) -> Group:
        trajectories = _whole.decode(self.trajectories)
        return Group(self.lease, _with_pixels(trajectories, self.pixels) if self.pixels else trajectories)

    def summaries(self) -> tuple[TrajectorySummary, ...]:
        return _summaries.decode(self.trajectories)


def _with_pixels(trajectories: tuple[Trajectory, ...], pixels: dict[str, bytes]) -> tuple[Trajectory, ...]:
    replace = msgspec.structs.replace

    def filled(sequence: TokenSequence) -> TokenSequence:
        images = (replace(each, pixels=pixels.get(each.digest, b"")) for each in sequence.images)
        return replace(sequence, images=tuple(images))

    return tuple(replace(each, sequences=tuple(map(filled, each.sequences))) for each in trajectories)


class Grant(Struct, frozen=True):
    """The buffer's answer to a generator: leases to start, and the ids of leases to cancel."""

    leases: list[Lease]
    cancelled: list[int]
    # By lease: how many of its episodes to transcribe, besides a few that raise. With None, not even those.
    transcribe: dict[int, int | None] = {}


class Batch(Struct, frozen=True):
    """The groups of step `step`, which trains on version `step - 1`."""

    step: int
    max_staleness: int
    results: list[GroupResult]
    length_by_data: float | None = None  # of the run, in steps, if it ends with its epochs


class Score(Struct, frozen=True):
    """A version's figure in the evaluation that ranks versions. It is also the format of best.json."""

    version: int
    evaluation: str
    metric: str
    lower_is_better: bool
    value: float

    @property
    def merit(self) -> float:
        return -self.value if self.lower_is_better else self.value

    def __str__(self) -> str:
        return f"{self.evaluation}'s {self.metric} of {self.value:.4g} at step {self.version}"


class Standings(Struct, frozen=True):
    scores: tuple[Score, ...]
    latest: int  # no score is still to come for this version, or for an earlier one
    is_final: bool
