"""The probe's samples, and the statistics of a set of groups."""

import math
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Literal, Self

from msgspec import Struct

from asyncrl.models.reasoning import REASONING_ENDED
from asyncrl.storage.transcripts import Transcript

Failure = Literal["raised", "timeout", "invalid", "episode"]

# How the first line of an error tells its kind. A transcript keeps only the text.
_FAILURES: dict[Failure, str] = {
    "episode": r"^(Traceback|\+ Exception Group)",
    "timeout": r"unless --reward-on-timeout",
    "invalid": r"^the reward \S+ (gave|must give) |^no reward gave a number|^from the environment: ",
}
_Z = 1.96  # for a 95% interval


class Sample(Struct, frozen=True, kw_only=True):
    """One episode. Unlike a trajectory, one that failed still has its reply and its length."""

    source: str
    row: int
    reward: float | None
    parts: dict[str, float] = {}
    reply: str = ""
    tokens: int = 0
    prompt_tokens: int = 0
    cut_off: bool = False
    still_reasoning: bool = False
    timed_out: bool = False  # its reward did, and it has the score of --reward-on-timeout
    failure: Failure | None = None
    error: str = ""  # in one line

    @classmethod
    def of(cls, transcript: Transcript) -> Self:
        turns, lines = transcript.read_turns(), transcript.detail.splitlines() or [""]
        failure: Failure | None = None
        if transcript.finish == "error":
            failure = next((kind for kind, text in _FAILURES.items() if re.search(text, lines[0])), "raised")
        return cls(
            source=transcript.source,
            row=transcript.row,
            reward=transcript.reward,
            parts={name: value for name, value in transcript.parts.items() if value is not None},
            reply=repr([turn.reply for turn in turns]),
            tokens=sum(count for turn in turns for _, count in turn.versions),
            prompt_tokens=turns[0].prompt_tokens if turns else 0,
            cut_off=transcript.finish == "limit" or (bool(turns) and turns[-1].finish == "length"),
            still_reasoning=transcript.info.get(REASONING_ENDED) is False,
            timed_out=transcript.info.get("reward_timed_out") is True,
            failure=failure,
            error=lines[-1 if failure == "episode" else 0] if failure else "",
        )


class Statistics:
    """Of some groups. A group has signal if its rewards differ, and the learner would train on that."""

    def __init__(self, groups: Sequence[Sequence[Sample]], *, mask_truncated: bool = False) -> None:
        self.groups = groups
        self.samples = [sample for group in groups for sample in group]
        self.failed = [sample for sample in self.samples if sample.failure]
        self.cut_off = [sample for sample in self.samples if sample.cut_off]
        self.ended = [sample for sample in self.samples if sample.tokens and not sample.cut_off]
        self.rewards = rewards_of(self.samples)
        scored = ([sample for sample in group if sample.reward is not None] for group in groups)
        self.usable = [group for group in scored if len(group) > 1]  # training retries the others
        self.flat = [group for group in self.usable if len(set(rewards_of(group))) == 1]
        varied = [group for group in self.usable if len(set(rewards_of(group))) > 1]
        self.signal = sum(not mask_truncated or _survives_masking(group) for group in varied)
        self.masked = len(varied) - self.signal
        self._mask_truncated = mask_truncated

    @property
    def only_reward(self) -> float | None:
        """The reward of every sample that has one, if they are all equal."""
        return self.rewards[0] if len(set(self.rewards)) == 1 else None

    @property
    def signal_share(self) -> float:
        return self.signal / len(self.groups)

    @property
    def signal_interval(self) -> tuple[float, float]:
        """Wilson's 95% interval, which stays wide when no group, or every group, has signal."""
        count, share = len(self.groups), self.signal_share
        centre = share + _Z**2 / (2 * count)
        half = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
        scale = 1 + _Z**2 / count
        return max(0, (centre - half) / scale), min(1, (centre + half) / scale)

    def share(self, samples: Sequence[Sample]) -> float:
        return len(samples) / len(self.samples)

    def parts(self) -> dict[str, list[float]]:
        """The values of each named part of the reward."""
        names = dict.fromkeys(name for sample in self.samples for name in sample.parts)
        return {name: _values(self.samples, name) for name in names}

    def groups_varied_in(self, part: str) -> int:
        return sum(len(set(_values(group, part))) > 1 for group in self.usable)

    def by_source(self) -> dict[str, "Statistics"]:
        return {
            name: Statistics(
                [group for group in self.groups if group[0].source == name],
                mask_truncated=self._mask_truncated,
            )
            for name in sorted({sample.source for sample in self.samples})
        }


def rewards_of(samples: Iterable[Sample]) -> list[float]:
    return [sample.reward for sample in samples if sample.reward is not None]


def mean_reward(samples: Iterable[Sample]) -> float | None:
    return statistics.mean(rewards) if (rewards := rewards_of(samples)) else None


def _values(samples: Iterable[Sample], part: str) -> list[float]:
    return [sample.parts[part] for sample in samples if part in sample.parts]


def _survives_masking(group: Sequence[Sample]) -> bool:
    mean = mean_reward(group)
    return any(not sample.cut_off and sample.reward != mean for sample in group)
