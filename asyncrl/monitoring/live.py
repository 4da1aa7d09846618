"""Progress on a terminal: a view that is redrawn in place, under whatever else is printed."""

import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console, RenderableType
from rich.live import Live

from asyncrl.monitoring.dashboard import View
from asyncrl.monitoring.loggers import Logger
from asyncrl.monitoring.progress import News, Progress
from asyncrl.storage.run_folder import RunFolder
from asyncrl.utils.queues import Depths

FRAMES_A_SECOND = 1


class LiveProgress(Progress):
    wants_depths = True

    def __init__(self, steps: int | None, console: Console, loggers: Sequence[Logger] = ()) -> None:
        super().__init__(steps, quiet=False, loggers=loggers)
        self._console = console
        self._view = View()
        self._lock = threading.Lock()  # rich draws on its own thread

    @contextmanager
    def watching(self) -> Iterator[None]:
        live = Live(
            console=self._console,
            get_renderable=self._draw,
            refresh_per_second=FRAMES_A_SECOND,
            redirect_stderr=sys.stderr.isatty(),
        )
        with super().watching(), live:
            self._console.show_cursor()  # or a run that is killed would leave it hidden
            try:
                yield
            finally:
                with self._lock:
                    self._view.ended = True

    def phase(self, text: str, parts: Sequence[str] = ()) -> None:
        with self._lock:
            self._view.enter(text, parts, time.monotonic())

    def started(self, part: str) -> None:
        with self._lock:
            self._view.starting.remove(part)

    def begin(self, folder: RunFolder, settings: dict[str, Any], steps: int | None) -> None:
        super().begin(folder, settings, steps)
        with self._lock:
            self._view.begin(folder.lines("metrics"), steps, time.monotonic(), settings)

    def gauge(self, depths: dict[str, Depths]) -> None:
        with self._lock:
            self._view.depths = depths

    def _tell(self, news: News) -> None:
        kind, item = news
        if kind not in ("metrics", "samples"):
            super()._tell(news)
            return
        with self._lock:
            if kind == "metrics":
                self._view.add(item, time.monotonic())
            else:
                self._view.sample = item

    def _draw(self) -> RenderableType:
        with self._lock:
            return self._view.draw(self._console.width, time.monotonic(), self._console.options.ascii_only)


def on_terminal(steps: int | None, loggers: Sequence[Logger]) -> Progress:
    """Returns the live view, or plain progress lines if the terminal is not interactive."""
    console = Console(force_jupyter=False)
    if console.is_interactive:
        return LiveProgress(steps, console, loggers)
    return Progress(steps, quiet=False, loggers=loggers)
