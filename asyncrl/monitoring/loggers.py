"""Runs each logger on its own thread, so that a slow or failing one does not affect the run."""

import copy
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Protocol

from asyncrl.errors import one_line, require

BACKLOG = 1000  # lines that a logger may fall behind
CLOSE_SECONDS = 30.0
EXPORT_SECONDS = 3600.0  # for a logger that is busy with an export, which it may be uploading


class Logger(Protocol):
    """It may also have `start(out, settings)`, called before the first line, and `close()`, after the last.

    Its `check()`, if it has one, is called before anything starts, and raises ConfigError to refuse the run.
    """

    def log(self, kind: str, line: dict[str, Any]) -> None:
        """`kind` is "metrics", "evals", "samples" or "exports". Ignore one that you do not know."""


def check_loggers(loggers: Sequence[Logger]) -> None:
    require(isinstance(loggers, list | tuple), f"loggers must be a list, not {loggers!r}")
    for logger in loggers:
        require(not isinstance(logger, type), f"a logger must be an instance, not the class {logger!r}")
        require(callable(getattr(logger, "log", None)), f"{logger!r} is no logger: it has no log(kind, line)")
        getattr(logger, "check", _nothing)()


class Loggers:
    def __init__(self, loggers: Sequence[Logger], warn: Callable[[str], None]) -> None:
        self._loggers, self._warn = loggers, warn
        self._threads: list[_LoggerThread] = []

    def start(self, out: Path, settings: dict[str, Any]) -> None:
        """Starts the threads once: they keep running when the run rolls back to a checkpoint."""
        self._threads = self._threads or [
            _LoggerThread(logger, self._warn, out, copy.deepcopy(settings)) for logger in self._loggers
        ]

    def log(self, kind: str, line: dict[str, Any]) -> None:
        for thread in self._threads:
            thread.send(kind, line)

    def close(self) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        for thread in self._threads:
            thread.end()
        for thread in self._threads:
            thread.join(deadline)


class _LoggerThread:
    def __init__(self, logger: Logger, warn: Callable[[str], None], out: Path, settings: Any) -> None:
        self._logger, self._warn = logger, warn
        self._warned: set[str] = set()
        self._exports: deque[str] = deque()  # the paths of those that it has yet to finish with
        self._patient_until = 0.0  # then the call that it is in counts as hung
        self._lines: SimpleQueue[tuple[str, dict[str, Any]] | None] = SimpleQueue()
        # A daemon thread, so that a hung call does not keep the process alive.
        self._thread = threading.Thread(target=partial(self._deliver, out, settings), daemon=True)
        self._thread.start()

    def send(self, kind: str, line: dict[str, Any]) -> None:
        if self._lines.qsize() < BACKLOG or kind == "exports":
            self._exports.extend([line["path"]] if kind == "exports" else ())
            self._lines.put((kind, line))
        elif self._thread.is_alive():
            self._warn_once("is too slow, and misses lines; the run's folder has them all")

    def end(self) -> None:
        self._lines.put(None)

    def join(self, deadline: float) -> None:
        self._thread.join(max(0, deadline - time.monotonic()))
        while self._exports and time.monotonic() < self._patient_until:
            self._warn_once("has yet to finish with an export, and is waited for")
            self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            self._warn_once(f"did not finish in {CLOSE_SECONDS:g} s, and is left behind")

    def _deliver(self, out: Path, settings: dict[str, Any]) -> None:
        if self._call("start", "could not start, and the run goes on without it", out, settings):
            for kind, line in iter(self._lines.get, None):
                seconds = EXPORT_SECONDS if kind == "exports" else CLOSE_SECONDS
                self._patient_until = time.monotonic() + seconds
                self._call("log", "failed (later failures are not shown)", kind, copy.deepcopy(line))
                if kind == "exports":
                    self._exports.popleft()
            self._call("close", "failed to close")

    def _call(self, method: str, complaint: str, *arguments: Any) -> bool:
        try:
            getattr(self._logger, method, _nothing)(*arguments)
        except BaseException as error:
            self._warn_once(complaint, f": {one_line(error)}")
            return False
        return True

    def _warn_once(self, complaint: str, cause: str = "") -> None:
        if complaint not in self._warned:
            self._warned.add(complaint)
            self._warn(f"the logger {type(self._logger).__name__} {complaint}{cause}")


def _nothing(*_arguments: Any) -> None:
    pass
