"""The default sandbox: Linux namespaces, made by bubblewrap."""

import json
import os
import shutil
import site
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from asyncrl.envs.sandbox.local import PYTHON, SUPERVISOR, LocalSandbox, Process, started
from asyncrl.envs.sandbox.protocol import SandboxError
from asyncrl.errors import require_count

_NOBODY = 65534
# Not all of /usr or of Python's prefix, since projects are kept in places such as /usr/src/app.
_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")


class Bubblewrap(LocalSandbox):
    """Runs each program with no network, an empty /tmp, and a read-only Python with its installed packages.

    `memory_mb` is for each process, and threads count as `processes`. Up to `concurrency` programs run at
    once, by default one for each core.
    """

    def __init__(
        self,
        *,
        memory_mb: int = 1024,
        disk_mb: int = 64,
        output_mb: int = 8,
        processes: int = 8,
        concurrency: int | None = None,
    ) -> None:
        require_count(2, processes=processes)  # asserts run in a process of their own
        super().__init__(
            concurrency, memory_mb=memory_mb, disk_mb=disk_mb, output_mb=output_mb, processes=processes
        )

    @contextmanager
    def _start(self, stdin: IO[bytes]) -> Iterator[Process]:
        if not (bwrap := shutil.which("bwrap")):
            raise SandboxError("bwrap is not on the PATH; install the package bubblewrap")
        command = [bwrap, "--unshare-all", "--unshare-user", "--as-pid-1", "--hostname", "sandbox"]
        command += ["--cap-drop", "ALL", *_mounts(self._settings_["disk_mb"])]
        script = [*PYTHON, "/supervisor.py"]
        with (
            _as_nobody(command, script, stdin) if _is_root() else started(command + script, stdin=stdin) as p
        ):
            yield p


def _mounts(disk_mb: int) -> list[str]:
    """There is no /proc, through which a solution could read the memory of its tests."""
    python = (PYTHON[0], f"{sys.base_prefix}/lib", f"{sys.base_prefix}/lib64", *site.getsitepackages())
    # First, since Python may be installed under /tmp.
    options = ["--perms", "1777", "--size", str(disk_mb << 20), "--tmpfs", "/tmp", "--chdir", "/tmp"]
    for path in (*_LIBRARIES, *python):
        # Without --dir, only their owner could enter the folders that lead to it.
        options += ["--dir", str(Path(path).parent), "--ro-bind-try", path, path]
    options += ["--dir", "/dev", "--symlink", "/tmp", "/dev/shm"]  # for multiprocessing
    for path in _DEVICES:
        options += ["--dev-bind", path, path]
    return [*options, "--ro-bind", SUPERVISOR, "/supervisor.py", "--remount-ro", "/"]


def _is_root() -> bool:
    """False for the root of `unshare --map-root-user`, who has no other user to become."""
    ranges = (map(int, line.split()) for line in Path("/proc/self/uid_map").read_text().splitlines())
    return os.getuid() == 0 and any(first <= _NOBODY < first + count for first, _, count in ranges)


@contextmanager
def _as_nobody(command: list[str], script: list[str], stdin: IO[bytes]) -> Iterator[Process]:
    """RLIMIT_NPROC does not bind root, so the supervisor becomes another user.

    Starting bwrap as that user would not do, since Python may be under /root. And bwrap maps only one user,
    so it is made to wait while two are mapped from here.
    """
    with _pipe() as (info, info_end), _pipe() as (wait_end, wait):
        # It gets `info` too. Or, if this process died, SIGPIPE would end bwrap and leave its child waiting.
        theirs = info_end.fileno(), wait_end.fileno(), info.fileno()
        options = ["--info-fd", str(theirs[0]), "--userns-block-fd", str(theirs[1])]
        options += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        with started([*command, *options, *script, str(_NOBODY)], stdin=stdin, pass_fds=theirs) as process:
            info_end.close()
            with wait:
                if text := info.read():  # if not, bwrap has failed, and says why
                    folder = Path("/proc", str(json.loads(text)["child-pid"]))
                    for name, own in (("uid_map", os.getuid()), ("gid_map", os.getgid())):
                        (folder / name).write_text("".join(f"{n} {n} 1\n" for n in {own, _NOBODY}))
            yield process


@contextmanager
def _pipe() -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as reader, os.fdopen(writing, "wb") as writer:
        yield reader, writer
