"""Orders one model's training calls. It does no I/O, and callers pass the current time."""

from typing import Generic, TypeVar

T = TypeVar("T")


class CallOrder(Generic[T]):
    """Calls are numbered from 1. Each is returned once, after all those before it.

    A number that the client used but never delivered would block the rest forever, so it is skipped
    once they have waited for `patience` seconds.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._next = 1
        self._waiting: dict[int, T] = {}
        self._missing_since: float | None = None

    def __len__(self) -> int:
        return len(self._waiting)

    def is_new(self, number: int) -> bool:
        return number >= self._next and number not in self._waiting

    def is_next(self, number: int) -> bool:
        return number == self._next

    def add(self, number: int, call: T) -> None:
        assert self.is_new(number)
        self._waiting[number] = call

    def take(self, now: float) -> list[T]:
        """Removes and returns the calls that are ready to run, in order."""
        if self._waiting and self._next not in self._waiting:
            if self._missing_since is None:
                self._missing_since = now
            if now - self._missing_since < self._patience:
                return []
            self._next = min(self._waiting)
        self._missing_since = None
        ready = []
        while self._next in self._waiting:
            ready.append(self._waiting.pop(self._next))
            self._next += 1
        return ready
