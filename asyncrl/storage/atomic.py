"""Writes under a temporary name and then renames, so that a crash never leaves half of a file or folder."""

import ctypes
import os
import shutil
from pathlib import Path

_REPLACED = "~"  # in front of the name of a folder that is being overwritten
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # of Linux


def sync(*paths: Path) -> None:
    """Flushes each file, or each folder's list of names, to the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.draft")
    try:
        draft.write_text(text, "utf-8", "backslashreplace")
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def commit(draft: Path, folder: Path) -> None:
    """Renames `draft` to `folder`. What was there is removed only afterwards."""
    sync(*draft.rglob("*"), draft)
    old = folder.with_name(_REPLACED + folder.name)
    if folder.exists():
        shutil.rmtree(old, ignore_errors=True)
        folder.rename(old)
    draft.rename(folder)
    sync(folder.parent)
    shutil.rmtree(old, ignore_errors=True)


def swap_in(draft: Path, folder: Path) -> None:
    """Like `commit`, but `folder` is never missing, if the file system can exchange two names."""
    if folder.exists() and (rename := getattr(ctypes.CDLL(None), "renameat2", None)):
        sync(*draft.rglob("*"), draft)
        if rename(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(folder), _RENAME_EXCHANGE) == 0:
            sync(folder.parent)
            shutil.rmtree(draft, ignore_errors=True)
            return
    commit(draft, folder)


def remove(folder: Path, trash: Path) -> None:
    """Renames it first, so that a kill leaves no half of it under its name."""
    shutil.rmtree(trash, ignore_errors=True)
    shutil.rmtree(folder.rename(trash))


def recover(root: Path, parents: str) -> None:
    """Ends or undoes the commits that a crash interrupted, in the folders that match `parents`."""
    for old in root.glob(f"{parents}/{_REPLACED}*"):
        if (folder := old.with_name(old.name[1:])).exists():
            shutil.rmtree(old)
        else:
            old.rename(folder)
