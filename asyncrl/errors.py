"""What asyncrl raises, and the checks that settings share."""

import math
from collections.abc import Collection, Sequence


class ConfigError(ValueError):
    """A setting, a graph or an input file is wrong. The message is one line that names the cause."""


class RunError(RuntimeError):
    """A run that had started cannot go on."""


class Explained(RunError):
    """The message says all that there is to know, so the actors' output is not worth a mention."""


class NotStarted(RuntimeError):
    """A Model was called in the trial before the run, which can therefore tell nothing."""


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".removesuffix(": ")


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def require(condition: object, message: str) -> None:
    if not condition:
        raise ConfigError(message)


def require_count(least: int, **settings: object) -> None:
    """Each setting is a whole number from `least` up, or None."""
    for name, value in settings.items():
        valid = value is None or (isinstance(value, int) and value >= least)
        require(valid, f"{name} must be a whole number of at least {least}, not {value!r}")


def require_positive(*, or_zero: bool = False, **settings: object) -> None:
    """Each setting is a finite number above zero, or None."""
    for name, value in settings.items():
        number = isinstance(value, int | float) and 0 <= value < math.inf
        valid = value is None or (number and (or_zero or value != 0))
        require(valid, f"{name} must be {'0 or ' if or_zero else ''}a positive number, not {value!r}")


def require_choice(choices: Collection[str], **settings: object) -> None:
    for name, value in settings.items():
        require(value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}")
