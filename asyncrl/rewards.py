"""Reward functions: loading one from a file, and calling it off the event loop."""

import asyncio
import atexit
import importlib.util
import inspect
import shutil
import sys
import tempfile
from collections.abc import Awaitable, Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from asyncrl.errors import ConfigError, require
from asyncrl.messages import Row, Score, Trajectory
from asyncrl.seeds import derive_seed
from asyncrl.usercode import is_async

RewardFunction = Callable[..., Score | Awaitable[Score]]


class Reward:
    """`function(completion, row)`, or "FILE.py:NAME". It may be async, and may also take `trajectory`."""

    def __init__(self, source: RewardFunction | str) -> None:
        function: Any = source
        if isinstance(source, str):
            path, _, name = source.rpartition(":")
            require(path and name, f"a reward is given as FILE.py:NAME, not {source!r}")
            file = Path(path).expanduser().resolve()
            function = getattr(_import_file(file), name, None)
            require(callable(function), f"{path} has no function named {name}")
            source = f"{file}:{name}"
        require(callable(function), f"a reward must be a function, not {source!r}")
        self.source = source
        self._function = function
        self._is_async = is_async(function)
        signature = inspect.signature(function)
        self._wants_trajectory = "trajectory" in signature.parameters
        try:
            signature.bind("", {}, **({"trajectory": None} if self._wants_trajectory else {}))
        except TypeError:
            raise ConfigError(f"a reward takes (completion, row), but this one takes {signature}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(self.source, str):
            return Reward, (self.source,)
        # Workers cannot import a file's function by name, so they load the file again.
        folder = Path(self.source.rpartition(":")[0]).parent
        loaded = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        files = [Path(file) for file in loaded if isinstance(file, str) and Path(file).parent == folder]
        return _shipped, (self.source, {file.name: file.read_bytes() for file in files if file.is_file()})

    async def __call__(self, trajectory: Trajectory, row: Row) -> Score:
        more = {"trajectory": trajectory} if self._wants_trajectory else {}
        if self._is_async:
            score: Score = await self._function(trajectory.text, row, **more)
        else:
            score = await asyncio.to_thread(self._function, trajectory.text, row, **more)
        return score


def _shipped(source: str, files: dict[str, bytes]) -> Reward:
    """On a node that does not see the file, use copies of it and of the siblings that it imported."""
    path, _, name = source.rpartition(":")
    if Path(path).is_file():
        return Reward(source)
    folder = Path(tempfile.mkdtemp(prefix="asyncrl-reward-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for file, content in files.items():
        (folder / file).write_bytes(content)
    return Reward(f"{folder / Path(path).name}:{name}")


@cache
def _import_file(path: Path) -> ModuleType:
    require(path.is_file(), f"the reward file {path} does not exist")
    spec = importlib.util.spec_from_file_location(f"asyncrl_reward_{derive_seed(str(path)):x}", path)
    if spec is None or spec.loader is None:
        raise ConfigError(f"the reward file {path} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # for its sibling files
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise ConfigError(f"the reward file {path} raised {type(error).__name__}: {error}") from error
    return module
