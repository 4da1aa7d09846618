"""Wraps one reward function, written in asyncrl's, TRL's or verl's style."""

import asyncio
import importlib
import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from asyncrl.data.columns import AnyCase, answer
from asyncrl.errors import require, require_count, require_positive
from asyncrl.models.chat import Messages
from asyncrl.rewards.files import FileFunction
from asyncrl.types import Row, Trajectory
from asyncrl.utils.process_pool import ProcessPool
from asyncrl.utils.user_code import guarded, is_async
from asyncrl.utils.worker_process import WorkerTimeout

Style = Literal["completion", "group", "trl", "verl"]

SHIPPED = {"gsm8k": "asyncrl.envs.gsm8k", "math": "asyncrl.envs.maths"}
CODE_REWARDS = ("code", "unsandboxed-code")
WORKER_SECONDS = 30.0

_NOT_A_ROW = ("completion", "response", "answer", "ground_truth", "solution")


class Reward:
    """A function, "FILE.py:NAME", "MODULE:NAME" or a shipped reward's name. It is called by its parameters:

    - `(completion, row)` returns a number, or a dict of named parts. It may also take `trajectory`.
    - `(completions, row)` returns a list of those for a whole group. It may also take `trajectories`.
    - `(completions, **columns)` is TRL's style, which may also take `prompts` and `completion_ids`.
    - `(data_source, solution_str, ground_truth, extra_info)` is verl's, which may take any of them.

    Unless it is async, it runs in up to `workers` processes, and is killed after `timeout` seconds.
    The episode then gets the score `on_timeout`, or with None, is dropped.
    """

    def __init__(
        self,
        function: Callable[..., Any] | str,
        *,
        weight: float = 1.0,
        name: str | None = None,
        timeout: float | None = None,
        workers: int = 8,
        trial: bool = True,
        on_timeout: float | None = None,
    ) -> None:
        require_positive(timeout=timeout)
        require_count(1, workers=workers)
        finite = isinstance(weight, int | float) and abs(weight) < float("inf")
        require(finite, f"a reward's weight must be a finite number, not {weight!r}")
        valid = on_timeout is None or (isinstance(on_timeout, int | float) and math.isfinite(on_timeout))
        require(valid, f"a reward's on_timeout must be a finite number, not {on_timeout!r}")
        if isinstance(function, str) and function in SHIPPED:
            function, name = importlib.import_module(SHIPPED[function]).reward, name or function
        elif isinstance(function, str) and function in CODE_REWARDS:
            # The sandbox keeps the time, since a timeout here would count the wait for a free core.
            function = importlib.import_module("asyncrl.envs.sandbox.reward").named(function, timeout)
            timeout = on_timeout = None
        self._function: Any = FileFunction(function) if isinstance(function, str) else function
        plain = self._function.function if isinstance(self._function, FileFunction) else self._function
        is_class = isinstance(plain, type)
        require(not is_class, f"a reward must be a function or an instance, not the class {plain!r}")
        require(callable(plain), f"a reward must be a function, not {plain!r}")

        self.name: str = name or getattr(getattr(plain, "func", plain), "__name__", type(plain).__name__)
        self.weight, self.trial = weight, trial
        self.style, self._extra = _style(plain)
        self.per_group = self.style in ("group", "trl")
        self._on_timeout = on_timeout
        waits = is_async(plain) and on_timeout is None
        self._timeout = timeout or (math.inf if waits else WORKER_SECONDS)
        in_worker = partial(_call_in_worker, self._function)
        self._workers = None if is_async(plain) else ProcessPool(in_worker, workers)
        shown = str(self._function) if isinstance(function, str) else function
        self._settings_ = {"function": shown, "weight": weight, "timeout": timeout, "on_timeout": on_timeout}

    def _check(self, row: Row) -> None:
        """Calls the function's `check(row)` attribute, if any. Every row is checked before the run."""
        if check := getattr(getattr(self._function, "function", self._function), "check", None):
            check(row)

    async def _call(self, trajectories: Sequence[Trajectory], row: Row, prompt: str | Messages) -> Any:
        """Returns the function's raw result. Unless `per_group`, pass exactly one trajectory."""
        arguments, named = self._arguments(trajectories, AnyCase(row), prompt)
        if self._workers is None:
            call = self._function(*arguments, **named)
            return await (call if math.isinf(self._timeout) else guarded(call, self._timeout, WorkerTimeout))
        shown = trajectories if self._extra & {"trajectory", "trajectories"} and self.style != "trl" else ()
        result, infos = await self._workers.call(arguments, named, shown, seconds=self._timeout)
        for trajectory, info in zip(shown, infos, strict=True):
            trajectory.info.update(info)
        return result

    async def _close(self) -> None:
        if self._workers:
            await self._workers.close()

    def _arguments(
        self, trajectories: Sequence[Trajectory], row: Row, prompt: str | Messages
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.style == "completion":
            return (trajectories[0].text, row), {"trajectory": trajectories[0]} if self._extra else {}
        if self.style == "verl":
            known = {"solution_str": trajectories[0].text, "ground_truth": answer(row)[1]}
            known |= {name: row.get(name) for name in ("data_source", "extra_info")}
            return (), {name: value for name, value in known.items() if {name, "**"} & self._extra}
        texts = [trajectory.text for trajectory in trajectories]
        if self.style == "group":
            return (texts, row), {"trajectories": list(trajectories)} if self._extra else {}
        columns = {str(key): value for key, value in row.items() if key != "prompt"}
        columns = {name.lower(): value for name, value in columns.items()} | columns
        columns |= {name: row[name] for name in self._extra if row.get(name) is not None}
        named: dict[str, Any] = {name: [value] * len(texts) for name, value in columns.items()}
        as_messages = [[{"role": "assistant", "content": text}] for text in texts]
        named |= {
            "prompts": [prompt] * len(texts),
            "completions": texts if isinstance(prompt, str) else as_messages,
            "completion_ids": [[int(n) for s in t.sequences for n in s.tokens[s.mask]] for t in trajectories],
            "trainer_state": None,
            "log_metric": _ignore,
            "log_extra": _ignore,
        }
        return (), {name: value for name, value in named.items() if {name, "**"} & self._extra}


def _style(function: Callable[..., Any]) -> tuple[Style, set[str]]:
    """Returns the function's style and the keyword arguments that it takes ("**" means any)."""
    signature = inspect.signature(function)
    names = {"**" if p.kind is p.VAR_KEYWORD else p.name for p in signature.parameters.values()}
    if "row" not in names and names & {"completions", "prompts", "completion_ids"}:
        return "trl", names
    if "solution_str" in names:
        return "verl", names
    first, second, *_ = (*signature.parameters, "", "")
    # A function with these parameter names would run without an error, but on the wrong arguments.
    fits = first not in ("prompt", "row") and second not in _NOT_A_ROW
    extra = names & {"trajectories" if "completions" in names else "trajectory"}
    try:
        signature.bind("", {}, **dict.fromkeys(extra))
    except TypeError:
        fits = False
    require(fits, f"a reward takes (completion, row), but this one takes {signature}")
    return "group" if "completions" in names else "completion", extra


def _call_in_worker(
    function: Any, arguments: tuple[Any, ...], named: dict[str, Any], shown: Sequence[Trajectory]
) -> tuple[Any, list[dict[str, Any]]]:
    """Returns the result and each trajectory's `info`, which the function may have written to."""
    result = function(*arguments, **named)
    if inspect.iscoroutine(result):  # an async function behind a plain wrapper
        result = asyncio.run(result)
    if hasattr(result, "tolist"):  # unpickling a tensor would import torch on the generator's event loop
        result = result.tolist()
    return result, [trajectory.info for trajectory in shown]


def _ignore(*_arguments: Any, **_named: Any) -> None:
    pass
