"""best/, and the exports that it is chosen from. They share their files by hard links, where those work."""

import os
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

import msgspec

from asyncrl.errors import require
from asyncrl.storage import atomic
from asyncrl.storage.step_folders import step_folders, step_name
from asyncrl.wire import Score

_SCORE = "best.json"


class BestModel:
    """An export becomes a candidate before its version is evaluated, since the learner then moves on."""

    def __init__(self, run: Path) -> None:
        self.path, self.discarded = run / "best", run / "best.discarded"
        self._candidates = run / ".best"

    def candidate(self, version: int) -> Path:
        return self._candidates / step_name(version)

    def versions(self) -> list[int]:
        """The candidates' versions, oldest first."""
        return [version for version, _ in step_folders(self._candidates)]

    def check_own(self) -> None:
        """Raises ConfigError if best/ exists and the user put it there."""
        is_own = not self.path.exists() or score_of(self.path)
        require(is_own, f"--keep-best would replace {self.path}, which it did not write; move that away")

    def add(self, version: int, export: Path) -> None:
        self._copy(export, self.candidate(version))

    def keep(self, bests: Sequence[Score], undecided: Collection[int]) -> None:
        """Makes the last of `bests` best/, and only then removes the candidates that are not named."""
        for score in bests:
            if score_of(self.candidate(score.version)) != score:
                atomic.write_text(self.candidate(score.version) / _SCORE, msgspec.json.encode(score).decode())
        if bests and score_of(self.path) != bests[-1]:
            self._copy(self.candidate(bests[-1].version), self.path)
        for version in set(self.versions()) - {*undecided, *(score.version for score in bests)}:
            self._remove(self.candidate(version))

    def restore(self, version: int, keep_as: Path | None = None) -> None:
        """Goes back to the best up to this version. A later one is moved to `keep_as`, or to `discarded`."""
        for later in (each for each in self.versions() if each > version):
            self._remove(self.candidate(later))
        current = score_of(self.path)
        if self.path.exists() and not current:  # the user's own
            return
        if current and current.version <= version and current.version not in self.versions():
            self.add(current.version, self.path)  # a copy of the run may lack its hidden folders
        if current and current.version > version:
            earlier = score_of(place := keep_as or self.discarded)
            if not earlier or current.metric != earlier.metric or current.merit > earlier.merit:
                self._copy(self.path, place)
        if scores := [score for each in self.versions() if (score := score_of(self.candidate(each)))]:
            self.keep(scores[-1:], self.versions())
        elif current:
            self._remove(self.path)

    def remove_drafts(self) -> None:
        for name in ("draft", "trash"):
            shutil.rmtree(self._candidates / name, ignore_errors=True)

    def _copy(self, source: Path, target: Path) -> None:
        shutil.rmtree(draft := self._candidates / "draft", ignore_errors=True)
        shutil.copytree(source, draft, copy_function=_link_or_copy)
        atomic.swap_in(draft, target)

    def _remove(self, folder: Path) -> None:
        self._candidates.mkdir(exist_ok=True)
        atomic.remove(folder, self._candidates / "trash")


def score_of(folder: Path) -> Score | None:
    try:
        return msgspec.json.decode((folder / _SCORE).read_bytes(), type=Score)
    except (OSError, msgspec.DecodeError):
        return None


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another disk, or one without hard links
        shutil.copyfile(source, target)
