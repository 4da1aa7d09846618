"""Timers for concurrent work."""

from time import monotonic


class Timer:
    """Counts the seconds in which at least one `with` block is open, and adds them to its parent too."""

    __slots__ = ("_open", "_parent", "_seconds", "_since")

    def __init__(self, parent: "Timer | None" = None) -> None:
        self._parent = parent
        self._open = 0
        self._seconds = self._since = 0.0

    def __enter__(self) -> None:
        self._open += 1
        if self._open == 1:
            self._since = monotonic()
            if self._parent:
                self._parent.__enter__()

    def __exit__(self, *_: object) -> None:
        self._open -= 1
        if not self._open:
            self._seconds += monotonic() - self._since
            if self._parent:
                self._parent.__exit__()

    def take(self) -> float:
        """Returns the seconds counted since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        if self._open:
            now = monotonic()
            seconds, self._since = seconds + now - self._since, now
        return seconds
