"""A program for a sandbox, which runs asserts against a solution. It reads both from stdin.

The solution runs in a child process that never holds the tests or this process's stdout, and only plain data
comes back from it. So it cannot read what is expected, report success, or define how its results compare.
This prints "ready" before any of the solution runs, and "passed" after the last test.
"""

import builtins
import json
import operator
import os
import pickle
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from types import ModuleType
from typing import IO, Any

_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_NUMBERS: dict[str, Any] = {kind.__name__: kind for kind in (complex, Decimal, Fraction)}


class Remote:
    """An object in the solution's process that is not plain data. It equals nothing but itself."""

    def __init__(self, solution: "Solution", number: int) -> None:
        vars(self).update(_solution=solution, _number=number)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        return self._solution.call(self, *arguments, **named)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # or it could tell libraries such as numpy how to treat it
            raise AttributeError(name)
        return self._solution.call(getattr, self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._solution.call(setattr, self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._solution.call(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._solution.call(operator.setitem, self, key, value)

    def __str__(self) -> str:
        return str(self._solution.call(str, self))

    def __repr__(self) -> str:
        return str(self._solution.call(repr, self))

    def __bool__(self) -> bool:
        return bool(self._solution.call(bool, self))

    def __len__(self) -> int:
        return int(self._solution.call(len, self))

    def __next__(self) -> Any:
        return self._solution.call(next, self)

    def __iter__(self) -> Iterator[Any]:
        iterator = self._solution.call(iter, self)
        with suppress(StopIteration):
            while True:
                yield next(iterator)


class Solution:
    """The tests' end of the pipes. Calls go out as pickles, and results come back as JSON."""

    def __init__(self, calls: IO[bytes], results: IO[bytes]) -> None:
        self._calls, self._results = calls, results
        self._remotes: dict[int, Remote] = {}

    def call(self, function: Any, /, *arguments: Any, **named: Any) -> Any:
        pickler = _Pickler(self._calls)
        pickler.dump((function, arguments, named))
        try:
            self._calls.flush()
            error, result, after = self._decode(json.loads(self._results.readline()))
        except Exception:  # it has exited; raising would satisfy a test that expects an exception
            os._exit(1)
        for argument, changed in zip(_mutable(arguments, named), after, strict=False):
            if changed != argument:
                argument.clear()
                (argument.extend if isinstance(argument, list) else argument.update)(changed)
        if error:
            kind = getattr(builtins, error)
            raise kind(result) if issubclass(kind, Exception) else RuntimeError(result)
        return result

    def _decode(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        kind, content = value
        if kind == "remote":
            return self._remotes.setdefault(content, Remote(self, content))
        if kind in _NUMBERS:
            return _NUMBERS[kind](content)
        return (_CONTAINERS | {"dict": dict, "bytes": bytes})[kind](map(self._decode, content))


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        return value._number if type(value) is Remote else None


def _mutable(arguments: tuple[Any, ...], named: dict[str, Any]) -> list[Any]:
    """The arguments that are copied back, for tests of functions that work in place."""
    return [each for each in (*arguments, *named.values()) if type(each) in (list, dict, set)]


def _encode(value: Any, objects: dict[int, Any]) -> Any:
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, dict):
        return ["dict", [_encode(item, objects) for item in value.items()]]
    if isinstance(value, bytes | bytearray):
        return ["bytes", list(value)]
    for name, kind in _CONTAINERS.items():
        if isinstance(value, kind):
            return [name, [_encode(item, objects) for item in value]]
    if type(value) in _NUMBERS.values():
        return [type(value).__name__, str(value)]
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return _encode(value.tolist(), objects)
    objects[id(value)] = value
    return ["remote", id(value)]


def _serve(calls: IO[bytes], results: IO[bytes]) -> None:
    objects: dict[int, Any] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return objects[number]

    while True:
        function, arguments, named = Unpickler(calls).load()
        try:
            error, result = None, function(*arguments, **named)
        except Exception as raised:
            error = next(kind.__name__ for kind in type(raised).__mro__ if kind.__module__ == "builtins")
            result = str(raised)
        answer = _encode((error, result, _mutable(arguments, named)), objects)
        results.write(json.dumps(answer).encode() + b"\n")
        results.flush()


def _load(sources: list[str], names: list[str]) -> list[Any]:
    """Runs in the solution's process. It is not `__main__`, so its own examples and prompts do not run."""
    module = sys.modules["solution"] = ModuleType("solution")
    for source in sources:
        exec(source, vars(module))
    return [vars(module).get(name) for name in names]


def _fork() -> Solution:
    calls, results = os.pipe(), os.pipe()
    if not os.fork():
        try:
            for stream in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            os.close(calls[1])
            _serve(os.fdopen(calls[0], "rb"), os.fdopen(results[1], "wb"))
        finally:
            os._exit(1)
    os.close(calls[0])
    os.close(results[1])
    return Solution(os.fdopen(calls[1], "wb"), os.fdopen(results[0], "rb"))


def main() -> None:
    del sys.path[0]  # the solution can write there, and the tests may import later
    sys.set_int_max_str_digits(0)
    solution = _fork()  # before the tests are in memory
    request = json.load(sys.stdin)
    report, sys.stdout = sys.stdout, sys.stderr
    scope: dict[str, Any] = {"__name__": "__main__"}
    exec(request["setup"], scope)
    tests = compile(request["tests"], "tests", "exec")
    print("ready", file=report, flush=True)
    scope.update(
        zip(request["names"], solution.call(_load, request["solution"], request["names"]), strict=True)
    )
    exec(tests, scope)
    print("passed", file=report, flush=True)


if __name__ == "__main__":
    main()
