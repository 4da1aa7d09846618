"""Starts a run's folder as a copy of another run up to one checkpoint. The parent is only read."""

import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec import Struct

from asyncrl.errors import ConfigError, require
from asyncrl.storage import disk
from asyncrl.storage.checkpoints import Checkpoint, digest, verify
from asyncrl.storage.run_folder import FORMAT, BranchPoint, RunFolder

COPYING = "copying"  # a key of run.json, until the branch has all that it needs of its parent
INHERITED = "parent/"  # in front of the parent's sources, if their row numbers mean other rows in the branch
_TRANSCRIPTS = "transcripts/training.jsonl"


class Parent(Struct, frozen=True):
    folder: RunFolder
    record: dict[str, Any]
    checkpoint: Checkpoint

    @classmethod
    def open(cls, place: Path) -> Self:
        """Raises ConfigError unless `place`, a resolved path, is an undamaged checkpoint in a run."""
        if not (place / "manifest.json").is_file():
            run = next((each for each in (place, *place.parents[:2]) if (each / "run.json").is_file()), None)
            kept = [each.name for each in sorted(run.glob("checkpoints/step-*"))] if run else []
            names = ", ".join(kept) or "none"
            advice = f"{run}/checkpoints has {names}" if run else "give RUN/checkpoints/step-N"
            raise ConfigError(f"{place} is not a checkpoint to branch from; {advice}")
        folder = RunFolder(place.parent.parent)
        in_run = place.parent.name == "checkpoints" and (folder.path / "run.json").is_file()
        require(in_run, f"{place} is not in a run's checkpoints/, and a branch needs that run's logs")
        try:
            parent = cls(folder, folder.record(), verify(place))
        except ConfigError:
            raise
        except (OSError, ValueError) as damage:
            raise ConfigError(f"the checkpoint {place} is damaged: {damage}") from None
        for name in ("metrics", "groups"):
            log, size = folder.path / f"{name}.jsonl", parent.checkpoint.logs.get(name, 0)
            is_complete = log.is_file() and log.stat().st_size >= size
            require(is_complete, f"{log} has lost the steps before {place.name}")
        return parent

    def point(self, *, same_data: bool) -> BranchPoint:
        checksum = manifest_checksum(self.checkpoint.path)
        return BranchPoint(str(self.folder.path), self.checkpoint.version, checksum, same_data)

    def settings(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Returns the settings that trained the checkpoint's step, and the earlier ones."""
        step, periods = self.checkpoint.version, self.record.get("earlier_settings", [])
        later = (each["settings"] for each in periods if each["last_step"] >= step)
        return next(later, self.record.get("settings")) or {}, [p for p in periods if p["last_step"] < step]


def manifest_checksum(checkpoint: Path) -> int:
    return digest(checkpoint / "manifest.json")[1]


def start_branch(
    folder: RunFolder, parent: Parent, identity: Mapping[str, Any], scheduler_state: bytes, *, same_data: bool
) -> None:
    """Afterwards the folder resumes like any run's. If this is cut short, it can be called again."""
    settings, earlier = parent.settings()
    points = msgspec.to_builtins([*parent.folder.branch_points(), parent.point(same_data=same_data)])
    record = {"format": FORMAT, "identity": identity, "settings": settings, "earlier_settings": earlier}
    record["branched_from"] = points
    try:
        folder.write_record(record | {COPYING: True})
        _copy_logs(folder, parent, "" if same_data else INHERITED)
        _copy_checkpoint(folder, parent.checkpoint, scheduler_state)
        folder.write_record(record)
    except OSError as error:
        folder.remove_drafts()
        cause = "the disk is full" if disk.is_full(error) else error
        raise ConfigError(f"cannot copy {parent.checkpoint.path} into {folder.path}: {cause}") from None


def _copy_logs(folder: RunFolder, parent: Parent, prefix: str) -> None:
    """The branch evaluates its first version itself, with its own rows and rewards."""
    sizes, version = parent.checkpoint.logs, parent.checkpoint.version
    copied = {"metrics.jsonl": sizes.get("metrics", 0), "groups.jsonl": sizes.get("groups", 0)}
    if size := parent.folder.transcripts.size_at(sizes.get("transcripts", 0), version):
        copied[_TRANSCRIPTS] = size
    shutil.rmtree(folder.transcripts.path, ignore_errors=True)  # of a copy that was cut short
    for name, size in copied.items():
        (target := folder.path / name).parent.mkdir(exist_ok=True)
        lines = _first_lines(parent.folder.path / name, size)
        if prefix and name != "metrics.jsonl":
            lines = (_renamed(line, prefix) for line in lines)
        with target.open("wb") as file:
            file.writelines(lines)
    (folder.path / "evals.jsonl").write_bytes(b"")
    folder.append("evals", parent.folder.results(version - 1))
    folder.transcripts.copy_thumbnails(parent.folder.transcripts)
    folder.transcripts.copy_evaluations(parent.folder.transcripts, parent.folder.evaluated(version - 1))


def _copy_checkpoint(folder: RunFolder, checkpoint: Checkpoint, scheduler_state: bytes) -> None:
    """A copy and no hard links, so that damage to one run's files never reaches the other's."""
    draft = folder.checkpoints.begin(checkpoint.version, folder.mark())
    digests = {}
    for name, written in json.loads((checkpoint.path / "manifest.json").read_bytes())["files"].items():
        if name.startswith(f"{draft.trainer.name}/"):
            (target := draft.path / name).parent.mkdir(parents=True, exist_ok=True)
            digests[str(target)] = found = digest(shutil.copyfile(checkpoint.path / name, target))
            if list(found) != written:  # a parent that still runs may prune it or roll it back
                raise OSError(f"{name} changed while it was copied")
    folder.checkpoints.commit(draft, scheduler_state, keep=1, digests=digests)


def _first_lines(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        while file.tell() < size and (line := file.readline()).endswith(b"\n"):
            yield line


def _renamed(line: bytes, prefix: str) -> bytes:
    """Both logs write `source` before any text of the user's, and JSON would escape these quotes in one."""
    return line.replace(b'"source":"', b'"source":"' + prefix.encode(), 1)
