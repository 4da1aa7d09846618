"""Checkpoints on disk. One is written under another name, and a single rename commits all of it."""

import math
import shutil
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
from msgspec import Struct

from asyncrl.errors import ConfigError, require
from asyncrl.storage import atomic
from asyncrl.storage.step_folders import step_folders, step_name

FORMAT = 1
VERIFY_THREADS = 8

Digest = tuple[int, int]  # a file's size and CRC-32


class _Manifest(Struct, frozen=True):
    format: int
    version: int
    logs: dict[str, int]  # how many bytes of each log this version had written
    files: dict[str, Digest]


class _AnyManifest(Struct):
    format: int


class Checkpoint(Struct, frozen=True):
    path: Path
    version: int
    logs: dict[str, int]

    @property
    def trainer(self) -> Path:
        return self.path / "trainer"

    @property
    def scheduler_state(self) -> Path:
        return self.path / "ledger.msgpack"


class Checkpoints:
    def __init__(self, path: Path, first_version: Callable[[], int] = lambda: 0) -> None:
        """A branch cannot go back beyond its `first_version`, which therefore counts as healthy."""
        self.path, self._first_version = path, first_version

    def begin(self, version: int, logs: dict[str, int]) -> Checkpoint:
        """An empty draft, to be filled and committed."""
        draft = Checkpoint(self.path / "draft", version, logs)
        shutil.rmtree(draft.path, ignore_errors=True)
        draft.trainer.mkdir(parents=True)
        return draft

    def commit(
        self,
        draft: Checkpoint,
        scheduler_state: bytes,
        keep: int,
        healthy: int | None = None,
        digests: Mapping[str, Digest] = {},
    ) -> None:
        """Commits the draft, and only then prunes. `digests` has those that the ranks computed, by path."""
        draft.scheduler_state.write_bytes(scheduler_state)
        files = {
            path.relative_to(draft.path).as_posix(): digests.get(str(path)) or digest(path)
            for path in draft.path.rglob("*")
            if path.is_file()
        }
        manifest = draft.path / "manifest.json"
        manifest.write_bytes(msgspec.json.encode(_Manifest(FORMAT, draft.version, draft.logs, files)))
        for version, path in self._committed():
            if version >= draft.version:  # found damaged, or the run would have resumed from it
                self._remove(path)
        atomic.commit(draft.path, self.path / step_name(draft.version))
        self.prune(keep, healthy)

    def prune(self, keep: int, healthy: int | None = None) -> None:
        """Keeps the last `keep`, and the newest up to the version `healthy`."""
        spared = None if healthy is None else self.newest_up_to(healthy)
        for _, path in self._committed()[keep:]:
            if path != spared:
                self._remove(path)

    def versions(self) -> list[int]:
        return [version for version, _ in self._committed()]

    def newest_up_to(self, version: int) -> Path | None:
        version = max(version, self._first_version())
        return next((path for number, path in self._committed() if number <= version), None)

    def discard_after(self, version: int, keep_newest_as: Path) -> None:
        for number, path in self._committed():
            if number > version and not keep_newest_as.exists():
                shutil.move(path, keep_newest_as)
            elif number > version:
                self._remove(path)

    def latest(self, warn: Callable[[str], None], up_to: float = math.inf) -> Checkpoint | None:
        """Returns the newest that is undamaged. Raises if all are damaged: a new start would delete them."""
        first = self._first_version()
        committed = [(version, path) for version, path in self._committed() if version <= max(up_to, first)]
        require(committed or not first, f"the branch has no checkpoint left in {self.path} to go on from")
        for _, path in committed:
            try:
                return verify(path)
            except ConfigError:
                raise
            except (OSError, ValueError) as damage:
                warn(f"the checkpoint {path} is damaged, and is passed over: {damage}")
        require(not committed, f"every checkpoint in {self.path} is damaged; start again in another --out")
        return None

    def remove_drafts(self) -> None:
        for name in ("draft", "trash"):
            shutil.rmtree(self.path / name, ignore_errors=True)

    def mention(self, text: str) -> bool:
        """Whether the name of a saved tensor has this text. It needs no torch."""
        return any(text.encode() in path.read_bytes() for path in self.path.glob("step-*/trainer/.metadata"))

    def _committed(self) -> list[tuple[int, Path]]:
        """Newest first."""
        return step_folders(self.path)[::-1]

    def _remove(self, path: Path) -> None:
        atomic.remove(path, self.path / "trash")


def verify(path: Path) -> Checkpoint:
    """Raises OSError or ValueError if it is damaged."""
    text = (path / "manifest.json").read_bytes()
    found = msgspec.json.decode(text, type=_AnyManifest).format
    require(found <= FORMAT, f"the checkpoint {path} has format {found}, which needs a newer asyncrl")
    manifest = msgspec.json.decode(text, type=_Manifest)
    with ThreadPoolExecutor(VERIFY_THREADS) as threads:
        digests = threads.map(digest, (path / name for name in manifest.files))
        for (name, written), now in zip(manifest.files.items(), digests, strict=True):
            if now != written:
                raise ValueError(f"{name} has changed since it was written")
    return Checkpoint(path, manifest.version, manifest.logs)


def digest(path: Path) -> Digest:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
        return file.tell(), checksum
