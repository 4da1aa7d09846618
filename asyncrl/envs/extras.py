"""Importing the libraries that are optional."""

from collections.abc import Iterator
from contextlib import contextmanager

from asyncrl.errors import ConfigError, one_line


@contextmanager
def needs_extra(name: str) -> Iterator[None]:
    """Turns a failed import into a ConfigError that says what to install."""
    try:
        yield
    except ImportError as error:
        advice = f'run pip install ".[{name}]" in asyncrl\'s folder'
        raise ConfigError(f"the {name} extra is missing ({one_line(error)}); {advice}") from error
