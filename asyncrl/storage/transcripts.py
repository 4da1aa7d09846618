"""transcripts/ keeps whole conversations, a line an episode. docs/reference.md gives the format."""

import heapq
import shutil
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct

from asyncrl.errors import ConfigError
from asyncrl.storage import atomic, jsonl
from asyncrl.types import Spans

INFO_LENGTH = 20_000  # characters that are kept of an episode's info, of its error and of its row


class LoggedTurn(Struct, omit_defaults=True):
    """What a turn added to the conversation. Turns are numbered from 1."""

    follows: int | None = None  # the turn whose conversation it starts from
    shared: int | None = None  # if it does not keep all of that, the number of messages that it keeps
    tools: list[Any] | None = None  # if they are not those of the turn before
    messages: list[dict[str, Any]] = []
    text: str | None = None  # that the reply continues: the start of the assistant's turn, or decoded tokens
    prompt_tokens: int = 0
    reply: dict[str, Any] | None = None  # None if a limit refused the turn, or it was cancelled
    finish: str | None = None
    versions: Spans = ()


class Scored(Struct):
    reward: float | None
    parts: dict[str, float | None]


class Transcript(Struct, kw_only=True):
    step: int
    source: str
    evaluation: bool = False
    epoch: int
    row: int
    attempt: int
    episode: int
    outcome: str
    reason: str = ""
    finish: str | None = None
    detail: str = ""
    reward: float | None = None
    parts: dict[str, float | None] = {}
    before_stages: Scored | None = None
    dropped: bool = False
    info: dict[str, Any] = {}
    data: dict[str, Any] = {}
    turns: Raw  # decoded only for the few that are shown

    def read_turns(self) -> list[LoggedTurn]:
        try:
            return msgspec.json.decode(self.turns, type=list[LoggedTurn])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            place = f"{self.source} row {self.row} at step {self.step}"
            raise ConfigError(f"the transcript of {place} is damaged: {error}") from None


class Transcripts:
    """Each evaluation has a file of its own: a resume keeps or repeats it whole, whenever it was written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._training, self._images = path / "training.jsonl", path / "images"

    def append(self, transcripts: Sequence[Transcript], thumbnails: Mapping[str, bytes] = {}) -> None:
        files: defaultdict[Path, list[Transcript]] = defaultdict(list)
        for each in transcripts:
            path = self._evaluation(each.source, each.step) if each.evaluation else self._training
            files[path].append(each)
        self.path.mkdir(exist_ok=True)
        for digest, jpeg in thumbnails.items():
            self._images.mkdir(exist_ok=True)
            (self._images / f"{digest}.jpg").write_bytes(jpeg)
        for path, lines in files.items():
            jsonl.append(path, lines)

    def thumbnail(self, digest: str) -> bytes | None:
        path = self._images / f"{digest}.jpg"
        return path.read_bytes() if digest.isalnum() and path.is_file() else None

    def copy_thumbnails(self, other: "Transcripts") -> None:
        if other._images.is_dir():
            shutil.copytree(other._images, self._images, dirs_exist_ok=True)

    def __iter__(self) -> Iterator[Transcript]:
        """In the order of their steps."""
        training = jsonl.read(self._training, Transcript) if self._training.exists() else ()
        evaluations = (each for path in self._evaluations() for each in jsonl.read(path, Transcript))
        return iter(heapq.merge(training, evaluations, key=lambda each: each.step))

    def mark(self) -> int:
        """Flushes the files to the disk, and returns the size of the training log, for a checkpoint."""
        atomic.sync(*self.path.glob("*.jsonl"))
        return self._training.stat().st_size if self._training.exists() else 0

    def sizes_at(self, mark: int, version: int, evaluated: Collection[tuple[str, int]]) -> dict[Path, int]:
        """The sizes to cut files back to, for a checkpoint and the evaluations that stay."""
        kept = {self._evaluation(name, version) for name, version in evaluated}
        sizes = {path: 0 for path in self._evaluations() if path not in kept}
        if self._training.exists():
            sizes[self._training] = self.size_at(mark, version)
        return sizes

    def size_at(self, mark: int, version: int) -> int:
        """The size to cut the training log back to: 0 if it was deleted after the checkpoint's `mark`."""
        return mark if self._training.exists() and not self._begins_after(version) else 0

    def copy_evaluations(self, other: "Transcripts", evaluated: Collection[tuple[str, int]]) -> None:
        for name, version in evaluated:
            if (source := other._evaluation(name, version)).exists():
                self.path.mkdir(exist_ok=True)
                shutil.copyfile(source, self._evaluation(name, version))

    def _begins_after(self, version: int) -> bool:
        try:
            return all(first.step > version for first in islice(jsonl.read(self._training, Transcript), 1))
        except ConfigError:  # damage here must not stop a resume
            return False

    def _evaluations(self) -> list[Path]:
        return sorted(self.path.glob("eval-*.jsonl"))

    def _evaluation(self, name: str, version: int) -> Path:
        return self.path / f"eval-{version:06}-{zlib.crc32(name.encode()):08x}.jsonl"  # a name may be a path
