"""Chooses the runs of a report: those that were asked for, and the parents of those that are branches."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec import Struct

from asyncrl.errors import ConfigError
from asyncrl.storage.run_folder import BranchPoint, RunFolder


class Shown(Struct, frozen=True):
    """A run, or the part of a branch's logs that its parent wrote."""

    path: str | Path
    name: str
    origin: BranchPoint | None  # its own steps follow this
    last_step: int | None = None  # for such a part


def with_parents(folders: Sequence[str | Path]) -> list[Shown]:
    names = [Path(folder).resolve().name for folder in folders]
    names = [name if names.count(name) == 1 else str(folders[n]) for n, name in enumerate(names)]
    points = [RunFolder(folder).branch_points() for folder in folders]
    shown = list(map(Shown, folders, names, (own[-1] if own else None for own in points)))
    for folder, own in zip(folders, points, strict=True):
        for origin, point in reversed(list(zip([None, *own], own, strict=False))):
            took_no_step = origin and origin.step == point.step
            if took_no_step or any(_has_trained(each, point.step, folder) for each in shown):
                continue
            name = Path(point.run).name
            parent = Shown(point.run, point.run if name in names else name, origin)
            if not _has_trained(parent, point.step, folder):  # it is gone, or holds another history by now
                parent = Shown(folder, f"{name} (up to step {point.step})", origin, point.step)
            shown.append(parent)
            names.append(parent.name)
    return shown


def _has_trained(run: Shown, step: int, branch: str | Path) -> bool:
    """Whether it took this step of the branch's history. The step's line decides, since folders move."""
    if not (run.origin.step if run.origin else 0) < step <= (run.last_step or step):
        return False
    try:
        return _line_of(run.path, step) == _line_of(branch, step)
    except ConfigError:
        return False


def _line_of(folder: str | Path, step: int) -> dict[str, Any] | None:
    return next(islice(RunFolder(folder).lines("metrics"), step - 1, step), None)
