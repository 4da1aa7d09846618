"""Turns whatever user code holds into JSON of a bounded size."""

import math
import reprlib
from collections.abc import Mapping
from decimal import Decimal
from itertools import islice
from typing import Any

import numpy as np

from asyncrl.data.image_parts import is_encoded

_MAX_DEPTH = 32
_SHORT = 200  # characters; no text is cut to fewer
_VALUE = 8  # characters that any value counts as

_repr = reprlib.Repr()  # unlike repr(), it survives a __repr__ that raises
_repr.maxother = _SHORT


def shorten(text: str, length: int) -> str:
    """Cuts out the middle, and says so."""
    if len(text) <= length:
        return text
    half = length // 2
    return f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[len(text) - half :]}"


def valid_text(text: str) -> str:
    """Escapes lone surrogates, which UTF-8 cannot hold."""
    return text.encode(errors="backslashreplace").decode()


def plain(value: Any, characters: int) -> Any:
    """A copy of about this size at most. A text takes up to half of what is left, so later ones get some."""
    left = characters

    def convert(value: Any, depth: int) -> Any:
        nonlocal left
        left -= _VALUE
        if isinstance(value, bytes) or is_encoded(value):
            return f"[{len(value):,} bytes]" if len(value) > _SHORT else str(value)
        if isinstance(value, str):
            text = valid_text(shorten(value, max(left // 2, _SHORT)))
            left -= len(text)
            return text
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            value = float(value) if value.dtype.kind == "f" else value.item()
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            return int(value) if value.bit_length() < 64 else convert(str(Decimal(value)), depth)
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else str(value)
        if depth == _MAX_DEPTH:
            return "..."
        if isinstance(value, Mapping):
            pairs = list(islice(value.items(), max(left, 0)))  # at once: an episode's thread may still run
            kept = {str(convert(k, depth + 1)): convert(v, depth + 1) for k, v in pairs if left > 0}
            return kept if left > 0 or len(kept) == len(value) else kept | {"...": "cut"}
        if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
            items = [convert(item, depth + 1) for item in value[: max(left, 0)] if left > 0]
            return items if len(items) == len(value) else [*items, f"... {len(value) - len(items):,} more"]
        return convert(_repr.repr(value), depth)

    return convert(value, 0)
