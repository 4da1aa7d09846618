"""Turns a lack of memory into one line that names the data."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from asyncrl.errors import ConfigError

# Arrow, `datasets` and the loader of shared libraries report it under other types.
_SIGNS = re.compile("Cannot allocate memory|failed to map segment|bad_alloc|Failed to launch worker thread")
_ADVICE = "allow more, or save it as a JSONL file, without any large columns that the run does not need"


@contextmanager
def enough_memory(name: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not lacks_memory(error):
            raise
        raise ConfigError(f"there is not enough memory to read {name}; {_ADVICE}") from None


def lacks_memory(error: BaseException | None) -> bool:
    if error is None or isinstance(error, ConfigError):  # which may quote the data
        return False
    return isinstance(error, MemoryError) or bool(_SIGNS.search(str(error))) or lacks_memory(error.__cause__)
