"""The default of a count that placement chooses."""

from enum import IntEnum


class _Automatic(IntEnum):
    """An enum, so that it stays itself when it is pickled or copied, and msgspec encodes it."""

    ONE = 1

    def __repr__(self) -> str:
        return "1"


AUTOMATIC: int = _Automatic.ONE  # scripts read it as 1, and may pass it on


def given(count: int) -> int | None:
    """Returns None if the count was left at its default."""
    return None if count is AUTOMATIC else count
