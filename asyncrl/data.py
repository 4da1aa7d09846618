"""Rows: reading them, and the order in which they are leased."""

import itertools
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.errors import ConfigError, require
from asyncrl.ledger import RowId
from asyncrl.messages import Row
from asyncrl.seeds import derive_seed


def load_rows(path: str | Path) -> list[dict[str, Any]]:
    """Read a JSONL file: an object on each line. Blank lines are passed over."""
    try:
        with Path(path).expanduser().open("rb") as lines:
            rows = [_parse(line, f"{path}, line {n}") for n, line in enumerate(lines, 1) if line.strip()]
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    require(rows, f"{path} has no rows")
    return rows


def _parse(line: bytes, where: str) -> dict[str, Any]:
    try:
        row = json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ConfigError(f"{where} is not UTF-8 text; the data must be JSONL") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{where} is not JSON ({error.msg}); each line must hold one object") from None
    if not isinstance(row, dict):
        raise ConfigError(f"{where} holds a {type(row).__name__}; each line must hold one object")
    return row


def check_rows(rows: Sequence[Row], name: str) -> None:
    is_list = isinstance(rows, Sequence) and not isinstance(rows, str | bytes)
    require(is_list, f"{name} must be a list of dicts, not a {type(rows).__name__}; load_rows reads a file")
    require(len(rows), f"{name} has no rows")
    for number, row in enumerate(rows):
        if not hasattr(row, "keys"):
            raise ConfigError(f"{name}, row {number} is a {type(row).__name__}, not a dict")


def fingerprint(rows: Sequence[Row]) -> str:
    """Differs if the rows do. A value that JSON cannot hold counts by its type alone."""
    encoder = json.JSONEncoder(skipkeys=True, default=lambda value: type(value).__name__)
    checksum = 0
    for row in rows:
        checksum = zlib.crc32(encoder.encode(dict(row)).encode(), checksum)
    return f"{len(rows)} rows with checksum {checksum:08x}"


def row_order(source: str, size: int, epochs: int | None, seed: int | None) -> Iterator[RowId]:
    """Every row once an epoch: shuffled anew each time, or in order if there is no seed."""
    for epoch in itertools.count() if epochs is None else range(epochs):
        numbers = np.arange(size)
        if seed is not None:
            np.random.default_rng(derive_seed(seed, source, epoch)).shuffle(numbers)
        for number in numbers:
            yield RowId(epoch, int(number), source)
