"""Reads a row's tests, in the shapes of the common data sets."""

import ast
import builtins
import json
import symtable
import sys
import warnings
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from msgspec import Struct

from asyncrl.data.columns import ANSWERS, find
from asyncrl.data.nested import as_list, parse_cell
from asyncrl.errors import ConfigError, require
from asyncrl.types import Row

_COLUMNS = ("test_list", "test", "tests", "test_cases", "input_output")
_CONTEST_COLUMNS = ("public_tests", "private_tests", "generated_tests")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)

# APPS wraps some expected values in a list, and as JSON it has no tuples and only text as keys.
_CALLS = """
_function = {name} or Solution().{name}
import json as _json
for _arguments, _expected in _json.loads({cases!r}):
    _result = _json.loads(_json.dumps(_function(*_arguments)))
    assert _expected in (_result, [_result])
"""


class Asserts(Struct, frozen=True):
    tests: str
    names: list[str]  # what the tests take from the solution
    setup: str = ""  # runs before the tests, and needs no solution
    starter: str = ""  # runs before the solution


class InputOutput(Struct, frozen=True):
    cases: list[tuple[str, str]]


def tests_in(row: Row) -> Asserts | InputOutput:
    """Raises ConfigError if the row has no tests that a wrong solution could fail."""
    # --answer-column puts the cell that it names in "answer". Any other answer may be a solution.
    chosen = [name for name in _COLUMNS if name in row and row[name] is row.get("answer")]
    for name in (*chosen, *_COLUMNS):
        if value := _cell(row, name):
            return _read(name, value, row)
    parts = [(name, value) for name in _CONTEST_COLUMNS if (value := _cell(row, name))]
    if cases := [case for name, value in parts for case in _pairs(name, value)]:
        return _programs(parts[0][0], cases)
    if inputs := _cell(row, "inputs"):
        value = {"inputs": inputs, "outputs": _cell(row, "outputs"), "fn_name": _text(row, "fn_name")}
        return _read("inputs", value, row)
    for name in ANSWERS[:4]:  # not "solution" and the like, which hold reference code
        if value := _cell(row, name):
            return _read(name, value, row)
    columns = ", ".join(map(repr, row))
    raise ConfigError(f"there are no tests in {columns}; name their column with --answer-column")


def _cell(row: Row, name: str) -> Any:
    """A CSV file holds lists and dicts as text."""
    value = as_list(found[1]) if (found := find(row, (name,))) else None
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        cell, value = value, parse_cell(value)
        require(value is not None, f"{name!r} looks like JSON, but cannot be read: {cell!r:.60}")
    return value


def _text(row: Row, name: str) -> str:
    found = find(row, (name,))
    return found[1] if found and isinstance(found[1], str) else ""


def _read(column: str, value: Any, row: Row) -> Asserts | InputOutput:
    if isinstance(value, str):
        return _asserts(column, value, row)
    if isinstance(value, list | tuple) and all(isinstance(each, str) for each in value):
        return _asserts(column, "\n".join(value), row)
    cases = _pairs(column, value)
    if isinstance(value, Mapping) and (name := value.get("fn_name")):
        return _calls(column, name, cases)
    return _programs(column, cases)


def _pairs(column: str, value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, list | tuple) and all(isinstance(each, Mapping) for each in value):
        calls = any(each.get("fn_name") or each.get("testtype") == "functional" for each in value)
        require(not calls, f"{column!r} must give function calls as inputs, outputs and fn_name")
        value = {key: [each.get(key) for each in value] for key in ("input", "output")}
    require(isinstance(value, Mapping), f"{column!r} must hold asserts, or inputs and outputs: {value!r:.60}")
    inputs, outputs = (as_list(value.get(f"{key}s", value.get(key))) for key in ("input", "output"))
    valid = isinstance(inputs, list | tuple) and isinstance(outputs, list | tuple)
    valid = valid and len(inputs) == len(outputs)
    require(valid, f"{column!r} must have as many outputs as inputs, in lists")
    return list(zip(inputs, outputs, strict=True))


def _programs(column: str, cases: list[tuple[Any, Any]]) -> InputOutput:
    def text(value: Any) -> str:
        is_list = isinstance(value := as_list(value), list | tuple)
        lines = value if is_list else [value]
        if not all(isinstance(line, str | int | float) for line in lines):
            raise ConfigError(f"without a fn_name, the cases in {column!r} must be text, not {value!r:.60}")
        joined = "\n".join(map(str, lines)).replace("\r\n", "\n")  # input() would keep the \r
        return joined.removesuffix("\n") + "\n" if is_list else joined

    texts = [(text(given), text(expected)) for given, expected in cases]
    require(any(expected.strip() for _, expected in texts), f"{column!r} has no case that expects output")
    return InputOutput(texts)


def _calls(column: str, name: Any, cases: list[tuple[Any, Any]]) -> Asserts:
    require(isinstance(name, str) and name.isidentifier(), f"the fn_name in {column!r} is no name: {name!r}")
    cases = [(as_list(arguments), expected) for arguments, expected in cases]
    valid = cases and all(isinstance(arguments, list | tuple) for arguments, _ in cases)
    require(valid, f"with a fn_name, {column!r} must have inputs that are lists of arguments")
    tests = _CALLS.format(cases=json.dumps(cases, default=as_list), name=name)
    # LeetCode's signatures use List and Optional, and do not import them.
    return Asserts(tests, [name, "Solution"], starter="from typing import *")


def _asserts(column: str, tests: str, row: Row) -> Asserts:
    imports = _cell(row, "test_imports") or []
    lines = [imports] if isinstance(imports, str) else imports
    tests = "\n".join([*map(str, lines), _text(row, "test_setup_code"), tests])
    entry_point = _text(row, "entry_point")
    return _parse_asserts(column, tests, entry_point, _text(row, "prompt") if entry_point else "")


@lru_cache(maxsize=256)  # each of a group's episodes asks, on the generator's event loop
def _parse_asserts(column: str, tests: str, entry_point: str, prompt: str) -> Asserts:
    try:
        if entry_point and "check" in _defined(_parse(tests)):
            tests += f"\ncheck({entry_point})"
        tree = _parse(tests)
        free = _free_names(tests)
    except (SyntaxError, ValueError) as error:
        raise ConfigError(f"the tests in {column!r} are not Python: {error}") from None
    require(_runs_an_assert(tree), f"the tests in {column!r} run no assert; a test function must be called")

    # The solution must not supply what checks it: a builtin, `math`, or a helper from HumanEval's prompt.
    starter, helpers = _starter(prompt, entry_point)
    dotted = {
        n.value.id for n in ast.walk(tree) if isinstance(n, ast.Attribute) and isinstance(n.value, ast.Name)
    }
    modules = free & dotted & sys.stdlib_module_names
    names = free - modules - helpers
    # One of MBPP's functions is named `sum`. Tests that define functions may hold their own solution.
    names = names - vars(builtins).keys() or (names & {entry_point} if _defined(tree) else names)
    require(names, f"the tests in {column!r} use nothing from the solution")
    setup = [ast.unparse(node) for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    setup += [f"import {name}" for name in sorted(modules)]
    return Asserts(tests, sorted(names), "\n".join([starter, *setup]), starter)


def _starter(prompt: str, entry_point: str) -> tuple[str, set[str]]:
    """Returns the prompt if it is code that defines the entry point, and the other names that it defines."""
    try:
        defined = _defined(_parse(prompt))
    except (SyntaxError, ValueError):
        return "", set()
    return (prompt, defined - {entry_point}) if entry_point in defined else ("", set())


def _parse(code: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # of invalid escapes, which data sets are full of
        return ast.parse(code, "tests")


def _defined(tree: ast.Module) -> set[str]:
    return {node.name for node in tree.body if isinstance(node, _DEFINITIONS)}


def _runs_an_assert(tree: ast.Module) -> bool:
    """Whether the top level leads to one through functions. Not through classes: unittest hides failures."""
    functions = {node.name: node for node in tree.body if isinstance(node, _FUNCTIONS)}
    reached = [node for node in tree.body if not isinstance(node, _DEFINITIONS)]
    while reached:
        for node in ast.walk(reached.pop()):
            if isinstance(node, ast.Assert):
                return True
            if isinstance(node, ast.Name) and node.id in functions:
                reached.append(functions.pop(node.id))
    return False


def _free_names(code: str) -> set[str]:
    """The global names that the code uses and does not define."""

    def used(table: symtable.SymbolTable) -> Iterator[str]:
        yield from (s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced())
        for child in table.get_children():
            yield from used(child)

    with warnings.catch_warnings(action="ignore"):
        top = symtable.symtable(code, "tests", "exec")
    return set(used(top)) - {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}
