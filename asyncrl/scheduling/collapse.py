"""Tells a collapse from noise, by each step's metrics alone. docs/faults.md states the rules."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from asyncrl.errors import RunError
from asyncrl.scheduling.collapse_signs import WINDOW, BlowUp, RewardFall
from asyncrl.storage.checkpoints import Checkpoints

MIN_GAP = 0.1  # a smaller logprob gap is never a sign of collapse
MAX_GAP = 0.2  # a larger one always is; beyond a lag of 2, it grows with the lag's square root
ROLLBACK_ADVICE = "With --on-collapse rollback, the run goes back to it and halves the learning rate"


class Collapsed(RunError):
    def __init__(self, what: str, healthy_version: int) -> None:
        super().__init__(what, healthy_version)
        self.what, self.healthy_version = what, healthy_version

    def explain(self, checkpoints: Checkpoints, advice: str) -> str:
        healthy = checkpoints.newest_up_to(self.healthy_version) or "the model that the run started from"
        return f"{self.what}. The last healthy checkpoint is {healthy}. {advice}"


class CollapseDetector:
    def __init__(self, healthy_version: int = 0) -> None:
        self.healthy_version = healthy_version  # the newest whose samples were seen to be good
        self._step = self._last_good_step = 0
        self._reported: set[object] = set()  # the signs of the current collapse
        self.reset_baselines()

    def reset_baselines(self) -> None:
        """Forgets what is usual, which new settings may change, unless a collapse may have begun."""
        if self._step == self._last_good_step:
            self._reward = RewardFall()
            self._gradient = BlowUp("the gradient norm")
            self._gap = BlowUp("the logprob gap between sampler and learner", MIN_GAP)

    @property
    def healthy_version_at_end(self) -> int:
        """The last versions are never sampled from. They count as healthy if nothing suggests otherwise."""
        return self._step if self._step == self._last_good_step else self.healthy_version

    def add(self, line: Mapping[str, Any]) -> Collapsed | None:
        """Returns each sign of a collapse once."""
        self._step, reward = line["step"], line.get("reward_mean_unfiltered", line["reward_mean"])
        # A user's curriculum may move on to harder rows, so its reward may fall in a healthy run.
        if reward is not None and line.get("curriculum", "signal") == "signal":
            lowest = line.get("reward_min", min(reward, 0))
            self._reward.add(reward, lowest, line.get("reward_stderr"), line["groups"])
        if line["groups_varied"] or reward is None:  # otherwise the gradient is about zero
            self._gradient.add(line["grad_norm"], is_harmless=self._reward.is_rising)
        if not line.get("supervised"):
            self._gap.add(line["logprob_gap_mean"], maximum=MAX_GAP * math.sqrt(max(1, line["lag_max"] / 2)))
        if any(sign.is_suspect for sign in self._signs):
            return self._new_alarm()
        self._last_good_step, self._reported = self._step, set()
        self.healthy_version = max(self.healthy_version, self._step - 1 - line["lag_max"])
        return None

    def add_untrained(self, rewards: Iterable[float]) -> Collapsed | None:
        """Takes the mean rewards of batches that were filtered out, when no step will follow them."""
        for reward in rewards:
            self._reward.add(reward, reward)
        return self._new_alarm()

    def current_alarm(self) -> Collapsed | None:
        """Returns the alarm even if it has been reported, for a run that resumes in a collapse."""
        self._reported = set()
        return self._new_alarm()

    def warning_at_end(self, checkpoints: Checkpoints) -> str | None:
        """Returns a warning if the last steps were suspect, but too few to raise an alarm."""
        if self._reported or self._step - self._last_good_step < WINDOW / 2:
            return None
        what = f"training may have begun to collapse at step {self._last_good_step + 1}"
        advice = "Evaluate the model before you use it"
        return Collapsed(what, self.healthy_version).explain(checkpoints, advice)

    @property
    def _signs(self) -> tuple[RewardFall | BlowUp, ...]:
        return self._reward, self._gap, self._gradient

    def _new_alarm(self) -> Collapsed | None:
        if not (new := [sign for sign in self._signs if sign.alarm and sign not in self._reported]):
            return None
        self._reported.update(new)
        when = f"training has collapsed since step {self._last_good_step + 1}"
        return Collapsed(f"{when}: {new[0].alarm}", self.healthy_version)
