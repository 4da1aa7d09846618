"""How much CPU memory is free."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def available_bytes() -> int:
    """What this process could still take: on its host, and within a container's or a Slurm job's limit."""
    rooms = [psutil.virtual_memory().available]
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        for group in (_CGROUPS / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # it has no limit
                used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                rooms.append(int((group / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"]))
    return int(min(rooms))
