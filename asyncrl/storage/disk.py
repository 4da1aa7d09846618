"""The disk space that a run needs, and what it says when there is too little."""

import errno
import os
import shutil
from pathlib import Path
from tempfile import TemporaryFile

from msgspec import Struct

_FULL = (errno.ENOSPC, errno.EDQUOT)


class DiskNeeds(Struct, frozen=True):
    """In bytes, and zero where the model's size is not known."""

    checkpoint: int = 0
    export: int = 0
    max_exports: int | None = None  # in exports/, at one time
    best: int = 0  # the exports that best/ is chosen from

    def shortfall(self, path: Path, checkpoints: int, exports: int, held: int) -> str | None:
        """Returns a warning if these will not fit. `held` counts the bytes of checkpoints on the disk."""
        exports = min(exports, 1 + (self.max_exports or exports)) + self.best  # the 1 is model/
        needed, free = checkpoints * self.checkpoint + exports * self.export - held, _free(path)
        if needed <= free:
            return None
        of_checkpoints = f"{checkpoints} x {_size(self.checkpoint)} of checkpoints"
        of_models = f"{exports} x {_size(self.export)} of models"
        needs = f"{_size(needed)} ({of_checkpoints} and {of_models})"
        advice = "free some space, or see --keep-checkpoints and --export-every"
        return f"{path} has {_size(free)} free, and the run needs {needs}; {advice}"

    def explain(self, path: Path, error: OSError) -> str:
        sizes = f"a checkpoint needs {_size(self.checkpoint)} and the model {_size(self.export)}, and "
        room = f"{sizes * bool(self.checkpoint)}{path} has {_size(_free(path))} free"
        return f"the disk is full ({error.strerror}): {room}; free some space, and run the same command again"


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _FULL


def raise_if_full(folder: Path) -> None:
    """Call it after a write has failed: torch and safetensors hide the cause."""
    try:
        with TemporaryFile(dir=folder, buffering=0) as file:
            for _ in range(2):  # the first may be cut short without an error
                file.write(os.urandom(1 << 20))
            os.fsync(file.fileno())
    except OSError as error:
        if is_full(error):
            raise error from None


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _free(path: Path) -> int:
    return shutil.disk_usage(path).free


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
