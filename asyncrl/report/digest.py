"""Collects what the report shows of a run in one pass over its logs, sampling groups to bound memory."""

import math
import random
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

from msgspec import Struct

from asyncrl.storage.best import score_of
from asyncrl.storage.rollbacks import Rollback
from asyncrl.storage.run_folder import BranchPoint, RunFolder
from asyncrl.storage.transcripts import Transcript
from asyncrl.wire import Score

SAMPLES, SAMPLE_SIZE, SAMPLE_LENGTH = 60, 8, 3000  # groups, trajectories per group, characters per text
WINDOW_STEPS, WINDOW_GROUPS = 12, 300  # of the timeline
CONVERSATIONS, OTHER_CONVERSATIONS = 24, 8  # that were trained; and of each other kind

Line = dict[str, Any]
T = TypeVar("T")


class Discarded(Struct):
    folder: str
    rollback: Rollback
    steps: list[Line]


class Digest(Struct):
    name: str
    record: Line
    steps: list[Line]
    evals: list[Line]
    window: list[Line]  # the steps that the timeline shows
    leases: list[Line] = []  # groups that were sampled in that time, without their trajectories
    outcomes: dict[str, int] = {}
    lags: dict[int, int] = {}  # trained trajectories, by lag
    samples: list[Line] = []
    rollbacks: list[Discarded] = []
    origin: BranchPoint | None = None
    joint: list[Line] = []  # the parent's last step, from which a branch's curves start
    best: Score | None = None


def digest(
    path: str | Path, name: str, origin: BranchPoint | None = None, last_step: int | None = None
) -> Digest:
    """Of the steps after `origin`. With `last_step`, of a parent that only its branch's logs remember."""
    folder, after = RunFolder(path), origin.step if origin else 0
    record, history = folder.record(), folder.read("metrics")
    steps = history[after:last_step]
    evals = [line for line in folder.read("evals") if after <= line["version"] < (last_step or math.inf)]
    if last_step:
        periods = (each for each in record.get("earlier_settings", ()) if each["last_step"] >= last_step)
        record = {"settings": next(periods, record).get("settings") or {}, "finished": {}}
    first = max(0, (len(steps) - WINDOW_STEPS) // 2)
    run = Digest(name, record, steps, evals, steps[first : first + WINDOW_STEPS])
    run.origin, run.joint = origin, history[:after][-1:]
    start, end = window_span(run.window)
    outcomes: Counter[str] = Counter()
    lags: Counter[int] = Counter()
    leases, samples = _Reservoir[Line](WINDOW_GROUPS), _Reservoir[Line](SAMPLES)
    for line in _groups(folder, after, last_step):
        outcomes[line["outcome"]] += 1
        if line["outcome"] == "trained":
            lags.update(line["step"] - 1 - t["versions"][0][0] for t in line["trajectories"] if t["versions"])
        if line["trajectories"]:
            samples.offer(line)
        if line.get("finished_at") is not None and line["leased_at"] < end and line["finished_at"] > start:
            leases.offer(line | {"trajectories": []})
    run.outcomes, run.lags = dict(outcomes), dict(sorted(lags.items()))
    run.leases, run.samples = leases.kept(), samples.kept()
    if last_step:
        return run
    run.best, rollbacks = score_of(folder.best.path), folder.rollbacks.all().items()
    run.rollbacks = [Discarded(kept.name, each, RunFolder(kept).read("metrics")) for kept, each in rollbacks]
    return run


def _groups(folder: RunFolder, after: int, last_step: int | None) -> Iterator[Line]:
    """A group that was not trained belongs to the step that came next."""
    ended = 0
    for line in folder.lines("groups"):
        step, ended = line["step"] or ended + 1, line["step"] or ended
        if after < step <= (last_step or step):
            yield line


def sample_transcripts(path: str | Path) -> list[Transcript]:
    """Draws each kind on its own, so that the few which went wrong are among them."""
    trained = _Reservoir[Transcript](CONVERSATIONS)
    errors, limits, others = (_Reservoir[Transcript](OTHER_CONVERSATIONS) for _ in range(3))
    by_finish = {"error": errors, "limit": limits}
    folder = RunFolder(path)
    first = folder.first_version()
    for each in (each for each in folder.transcripts if not first or each.step + each.evaluation > first):
        by_finish.get(each.finish or "", trained if each.outcome == "trained" else others).offer(each)
    kept = (each for kind in (trained, errors, limits, others) for each in kind.kept())
    return sorted(kept, key=lambda each: each.step)


def window_span(window: list[Line]) -> tuple[float, float]:
    return (window[0]["elapsed"] - window[0]["seconds"], window[-1]["elapsed"]) if window else (0, 0)


class _Reservoir(Generic[T]):
    """A uniform random sample of a stream of lines."""

    def __init__(self, size: int) -> None:
        self._size, self._seen, self._rng = size, 0, random.Random(0)
        self._lines: list[tuple[int, T]] = []

    def offer(self, line: T) -> None:
        self._seen += 1
        if len(self._lines) < self._size:
            self._lines.append((self._seen, line))
        elif (place := self._rng.randrange(self._seen)) < self._size:
            self._lines[place] = (self._seen, line)

    def kept(self) -> list[T]:
        """Returns the sample in its original order."""
        return [line for _, line in sorted(self._lines, key=lambda pair: pair[0])]
