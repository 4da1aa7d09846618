"""Finds the prompt and answer columns by their common names, ignoring case."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.types import Row

PROMPTS = ("prompt", "question", "problem", "query", "messages", "instruction", "input")
# Nested fields, as verl and SkyRL store them.
_NESTED_ANSWERS = ("reward_model.ground_truth", "reward_spec.ground_truth")
ANSWERS = ("answer", "ground_truth", *_NESTED_ANSWERS, "solution", "target", "label")


class AnyCase(dict[str, Any]):
    """A row in which `row["answer"]` also finds a column named "Answer"."""

    def __missing__(self, name: str) -> Any:
        for key, value in self.items():
            if str(key).casefold() == str(name).casefold():
                return value
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return any(str(key).casefold() == str(name).casefold() for key in self)

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default


def find(row: Row, names: tuple[str, ...]) -> tuple[str, Any] | None:
    """Returns (name, value) of the first of these columns that has a value. "a.b" is a nested field."""
    for key, inner in _present(tuple(row), names):
        value = row[key]
        if not inner and not _is_missing(value):
            return key, value
        if inner and isinstance(value, Mapping) and (found := find(value, (inner,))):
            return f"{key}.{inner}", found[1]
    return None


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # as pandas has it


@lru_cache(maxsize=256)
def _present(keys: tuple[str, ...], names: tuple[str, ...]) -> list[tuple[str, str]]:
    """Returns (key, nested field) for each name found. Cached, since rows mostly have the same keys."""
    folded = {str(key).casefold(): key for key in keys}
    found = []
    for name in names:
        outer, _, inner = name.casefold().partition(".")
        if name.casefold() in folded:
            found.append((name if name in keys else folded[name.casefold()], ""))
        elif inner and outer in folded:
            found.append((folded[outer], inner))
    return found


def require_column(row: Row, names: tuple[str, ...], advice: str) -> tuple[str, Any]:
    if found := find(row, names):
        return found
    if empty := next((key for key in row if str(key).casefold() in map(str.casefold, names)), None):
        raise ConfigError(f"{empty!r} has no value")
    wanted = " or ".join(map(repr, names[: 2 if names is PROMPTS else 1]))
    raise ConfigError(f"no {wanted} column; it has {', '.join(map(repr, row)) or 'none'}; {advice}")


def answer(row: Row) -> tuple[str, Any]:
    """Returns (column, value) of the row's answer, for the built-in rewards."""
    if not _is_missing(row.get("answer")):
        return "answer", row["answer"]
    # An empty answer column is an error: do not fall back to a later name.
    columns = {str(key).casefold() for key in row}
    last = next((n for n, name in enumerate(ANSWERS) if name in columns), len(ANSWERS))
    return require_column(row, ANSWERS[: last + 1], "name it with --answer-column, or give a --reward")
