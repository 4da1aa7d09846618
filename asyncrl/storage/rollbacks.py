"""rollbacks/ keeps what each rollback discarded. Its records also give the run's learning rate."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from asyncrl.errors import ConfigError
from asyncrl.storage import atomic
from asyncrl.storage.best import BestModel
from asyncrl.storage.checkpoints import Checkpoints
from asyncrl.storage.step_folders import step_folders

LR_FACTOR = 0.5
_RECORD, _UNFINISHED = "rollback.json", "unfinished"


class Rollback(Struct, frozen=True):
    cause: str
    to_version: int
    lr: float  # the setting, which no rollback changes


class Rollbacks:
    def __init__(self, run: Path) -> None:
        self._run, self.path = run, run / "rollbacks"

    def all(self) -> dict[Path, Rollback]:
        """By folder, oldest first."""
        found = {}
        for path in sorted(self.path.glob(f"[0-9]*/{_RECORD}")):
            try:
                found[path.parent] = msgspec.json.decode(path.read_bytes(), type=Rollback)
            except msgspec.DecodeError as error:
                raise ConfigError(f"{path} is damaged: {error}") from None
        return found

    def count(self, lr: float | None) -> int:
        """Counts those made with this `lr` setting, so a run that is given a new rate starts from 0."""
        return sum(each.lr == lr for each in self.all().values())

    def lr_factor(self, lr: float | None) -> float:
        return LR_FACTOR ** self.count(lr)

    def add(self, rollback: Rollback, kept: Mapping[Path, int]) -> Path:
        """Copies each log from its first discarded byte on. One rename commits the rollback."""
        shutil.rmtree(draft := self.path / "draft", ignore_errors=True)
        draft.mkdir(parents=True)
        for log, size in kept.items():
            (target := draft / log.relative_to(self._run)).parent.mkdir(exist_ok=True)
            with log.open("rb") as source, target.open("wb") as copy:
                source.seek(size)
                shutil.copyfileobj(source, copy)
        (draft / _RECORD).write_bytes(msgspec.json.encode(rollback))
        (draft / _UNFINISHED).touch()
        number = 1 + max((int(path.name) for path in self.all()), default=0)
        atomic.commit(draft, folder := self.path / f"{number:03}")
        return folder

    def finish(self, checkpoints: Checkpoints, exports: Path) -> None:
        """Moves the discarded versions out of the run. After a kill, it goes on where it was."""
        for folder, rollback in self.all().items():
            if (folder / _UNFINISHED).exists():
                checkpoints.discard_after(rollback.to_version, folder / "checkpoint")
                BestModel(self._run).restore(rollback.to_version, folder / "best")
                for version, export in step_folders(exports):
                    if version > rollback.to_version:
                        (folder / "exports").mkdir(exist_ok=True)
                        shutil.move(export, folder / "exports" / export.name)
                (folder / _UNFINISHED).unlink()
