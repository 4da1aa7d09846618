"""The checkpoints that clients save by name, in the server's folder. They survive a restart."""

import re
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from asyncrl.config.lora import Lora
from asyncrl.errors import ConfigError, require
from asyncrl.storage import atomic
from asyncrl.tinker_api.futures import Missing

FORMAT = 1
MANIFEST = "manifest.json"
SCRATCH = ".asyncrl-scratch"  # it is emptied, so no folder of the user's may have its name

Kind = Literal["weights", "sampler_weights"]

_MODEL = r"[0-9a-f]{32}:train:[0-9]{1,18}"
_NAME = r"\w[\w.=+-]{0,127}"  # never ~ first, which `atomic` uses
_PATH = re.compile(rf"tinker://({_MODEL})/(weights|sampler_weights)/({_NAME})", re.ASCII)


class CheckpointManifest(Struct, frozen=True, kw_only=True):
    """Its folder is a PEFT adapter. Under "weights" it also has trainer/, with the optimizer."""

    format: int = FORMAT
    path: str
    base_model: str
    fingerprint: str  # of the base model
    lora: Lora
    time: float
    expires: float | None = None
    user_metadata: dict[str, str] | None = None
    model_metadata: dict[str, Any] | None = None


def path_of(model_id: str, kind: Kind, name: str | None) -> str:
    advice = "use up to 128 letters, digits and, after the first, _.=+-"
    require(re.fullmatch(_NAME, name or "", re.ASCII), f"{name!r:.150} cannot name a checkpoint; {advice}")
    return f"tinker://{model_id}/{kind}/{name}"


class Store:
    def __init__(self, root: Path) -> None:
        """Cleans up after the previous server, so only one may use `root` at a time."""
        self._root, self._scratch = root, root / SCRATCH
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir(parents=True)
        atomic.recover(root, "*_train_*/*")

    def draft(self) -> Path:
        """An empty folder, which the next start removes."""
        (folder := self._scratch / secrets.token_hex(8)).mkdir()
        return folder

    def folder(self, path: str) -> Path:
        found = _PATH.fullmatch(path)
        require(found, f"{path!r:.200} is not the path of a checkpoint, as a save on this server returns it")
        assert found
        return self._root / found[1].replace(":", "_") / found[2] / found[3]

    def commit(self, draft: Path, saved: CheckpointManifest) -> None:
        (draft / MANIFEST).write_bytes(msgspec.json.encode(saved))
        folder = self.folder(saved.path)
        folder.parent.mkdir(parents=True, exist_ok=True)
        atomic.commit(draft, folder)
        atomic.sync(folder.parents[1], self._root)

    def read(self, path: str) -> CheckpointManifest:
        try:
            fields = msgspec.json.decode((self.folder(path) / MANIFEST).read_bytes(), type=dict)
            require(fields.get("format") == FORMAT, f"{path} has a format that needs a newer asyncrl")
            return msgspec.convert(fields, CheckpointManifest)
        except FileNotFoundError:
            raise Missing(f"{path} is not in {self._root}: it has expired, or was saved elsewhere") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise ConfigError(f"{path} is damaged: {error}") from None

    def pin(self, path: str) -> Path:
        """Returns a copy of a checkpoint, which stays as it is if that is overwritten or deleted."""

        def link(source: str, target: str) -> None:
            try:
                Path(target).hardlink_to(source)
            except OSError:  # not every file system has links
                shutil.copy(source, target)

        return shutil.copytree(self.folder(path), self.draft(), copy_function=link, dirs_exist_ok=True)

    def list(self, model_id: str | None = None) -> list[CheckpointManifest]:
        """Newest first."""
        found = []
        for folder in self._root.glob("*_train_*/*/*"):
            owner = folder.parents[1].name.replace("_", ":")
            if model_id in (None, owner):
                with suppress(ConfigError, Missing):
                    found.append(self.read(f"tinker://{owner}/{folder.parent.name}/{folder.name}"))
        return sorted(found, key=lambda saved: -saved.time)

    def delete(self, path: str) -> None:
        self.read(path)
        shutil.rmtree(self.folder(path).rename(self.draft()))

    def expire(self, now: float) -> None:
        for saved in self.list():
            if saved.expires and saved.expires < now:
                with suppress(Missing, OSError):  # a client has just deleted it, or the next sweep will
                    self.delete(saved.path)
