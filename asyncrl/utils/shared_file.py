"""A temporary file that other processes on this machine can read."""

import os
import sys
import tempfile
import weakref
from functools import partial
from typing import IO, Any


class SharedFile:
    """On Linux it is unlinked, so a killed process cannot leak it. An unpickled copy is read-only."""

    def __init__(self, path: str | None = None, *, in_memory: bool = False) -> None:
        linux = sys.platform == "linux"
        make: Any = tempfile.TemporaryFile if linux else tempfile.NamedTemporaryFile
        if in_memory and hasattr(os, "memfd_create"):
            make = partial(open, os.memfd_create("asyncrl"), "r+b")
        self.file: IO[bytes] = open(path, "rb") if path else make()  # noqa: SIM115, PTH123
        self.path = path or (f"/proc/{os.getpid()}/fd/{self.file.fileno()}" if linux else self.file.name)
        self.close = weakref.finalize(self, self.file.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedFile, (self.path,)

    @property
    def size(self) -> int:
        return os.fstat(self.file.fileno()).st_size

    def append(self, data: bytes | memoryview) -> None:
        self.file.write(data)
        self.file.flush()

    def read(self, start: int, size: int) -> bytes:
        return os.pread(self.file.fileno(), size, start)
