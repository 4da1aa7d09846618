"""Converts settings to the form in which they are shown and stored."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec

from asyncrl.data.sources import RowIterator, Source

_SECRET = re.compile(r"(^|[_-]|(?<=[a-z])(?=[A-Z]))(?i:token|(api)?key|secret|password|authorization)$")


def _is_secret(name: str, value: Any) -> bool:
    """By its name, unless it is a special token such as "</s>"; or if it is a URL with a login."""
    text = value if isinstance(value, str) else ""
    special = name.endswith("token") and text.startswith(("<", "["))
    return bool((_SECRET.search(name) and not special) or re.match(r"\w+://[^/\s]*@", text))


def without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_secrets(item) for key, item in value.items() if not _is_secret(key, item)}
    return [without_secrets(v) for v in value if not _is_secret("", v)] if isinstance(value, list) else value


def describe(value: Any, name: str = "") -> Any:
    """Settings as JSON: rows by their number, code by its name, and no secrets."""
    if _is_secret(name, value):
        return "(hidden)"
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, RowIterator):
        return "an iterator"
    if name == "rows" and not isinstance(value, Source) and not isinstance(value[0], Source):
        return len(value)
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, Mapping):
        return {str(key): describe(item, str(key)) for key, item in value.items()}
    if isinstance(value, set | frozenset):  # sorted, since its order differs between processes
        return sorted(map(describe, value), key=repr)
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, partial):  # its other arguments could be secrets under any name
        numbers = {key: item for key, item in value.keywords.items() if isinstance(item, int | float)}
        inner = {key: item for key, item in value.keywords.items() if isinstance(item, partial)}
        return {"function": describe(value.func), **describe(numbers | inner)}
    if hasattr(value, "_settings_"):
        return {"class": describe(type(value)), **describe(value._settings_)}
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"
