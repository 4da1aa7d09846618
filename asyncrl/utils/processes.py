"""Questions about processes, any of which may end meanwhile."""

from collections.abc import Iterable
from contextlib import suppress

import psutil


def with_descendants(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """Includes the time of their children that have ended, such as compilers."""
    total = 0.0
    for process in processes:
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def is_stopped(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.status() == psutil.STATUS_STOPPED)
    return False


def kill_with_descendants(process: psutil.Process) -> None:
    for each in with_descendants(process):
        with suppress(psutil.Error):
            each.kill()
