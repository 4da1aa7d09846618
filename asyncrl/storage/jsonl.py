"""Appends to a log, and reads one that may still be written."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from asyncrl.errors import ConfigError

T = TypeVar("T")


def append(path: Path, lines: Sequence[object]) -> None:
    text = msgspec.json.Encoder().encode_lines(lines)
    # JSON allows these in a string, but many readers end a line there.
    for character in "\x85\u2028\u2029":
        text = text.replace(character.encode(), b"\\u%04x" % ord(character))
    with path.open("ab") as file:
        file.write(text)


def read(path: Path, kind: type[T]) -> Iterator[T]:
    """Leaves out a last line that is still being written."""
    decoder = msgspec.json.Decoder(kind)
    try:
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):  # noqa: B007
                if not line.endswith(b"\n"):
                    return  # reading on would take the rest of it for a line
                yield decoder.decode(line)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"{path}, line {number} is damaged: {error}") from None
