"""Lists and dicts in a row, which every file format stores in its own way."""

import ast
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from asyncrl.data.text import Numbered

# numpy prints an array's items with no commas, and Python would join two strings into one.
# Strings are matched so that their contents are skipped.
_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=[})'"])\s+(?=[{'"]|array\()""")


def parse_cell(cell: str) -> Any:
    """Parses JSON, or a value as pandas prints it into a CSV file. Returns None if it is neither."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        tree = ast.parse(_GAP.sub(lambda found: found[1] or ",", cell.strip()), mode="eval")
        return ast.literal_eval(_WithoutArrays().visit(tree))
    return None


def without_nulls(value: Any) -> Any:
    """Returns plain lists and dicts. Parquet gives each dict the keys of all the others, as nulls."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    value = as_list(value)
    return list(map(without_nulls, value)) if isinstance(value, list | tuple) else value


def as_list(value: Any) -> Any:
    """pandas holds lists as numpy arrays."""
    return value.tolist() if hasattr(value, "tolist") else value


def arrow_rows(batches: Iterable[Any], verbatim: bool) -> Numbered:
    """Unless `verbatim`, parses values of Arrow's JSON type, in which `datasets` stores mixed types."""
    numbers = itertools.count(1)
    for batch in batches:
        encoded = [field for field in batch.schema if "arrow.json" in str(field.type) and not verbatim]
        for row in batch.to_pylist():
            decoded = {field.name: _decoded(row[field.name], field.type) for field in encoded}
            yield next(numbers), row | decoded


def _decoded(value: Any, arrow_type: Any) -> Any:
    if isinstance(value, dict):
        return {key: _decoded(item, arrow_type.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_decoded(item, arrow_type.value_type) for item in value]
    is_json = value is not None and getattr(arrow_type, "extension_name", "") == "arrow.json"
    return json.loads(value) if is_json else value


class _WithoutArrays(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node
