"""Loads a function given as FILE.py:NAME, and sends it to other processes."""

import atexit
import importlib.util
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from asyncrl.errors import ConfigError, require
from asyncrl.utils.seeds import derive_seed

_FOLDERS: set[Path] = set()  # of the files that have been loaded


class FileFunction:
    def __init__(self, source: str) -> None:
        path, _, self._name = source.rpartition(":")
        require(path and self._name, f"a reward is given as FILE.py:NAME, gsm8k or math, not {source!r}")
        self._file = Path(path).expanduser().resolve()
        found: Any = getattr(_import_file(self._file), self._name, None)
        require(callable(found), f"{path} has no function named {self._name}")
        self.function: Callable[..., Any] = found

    def __str__(self) -> str:
        return f"{self._file}:{self._name}"

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.function(*arguments, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        """Workers cannot import a file's function by name, so they load the file again."""
        loaded = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        files = [
            Path(file) for file in loaded if isinstance(file, str) and Path(file).parent == self._file.parent
        ]
        return _unpickle, (str(self), {file.name: file.read_bytes() for file in files if file.is_file()})


def _unpickle(source: str, files: dict[str, bytes]) -> FileFunction:
    """Loads the function. On a machine without the file, uses copies of it and its imported siblings."""
    path, _, name = source.rpartition(":")
    if Path(path).is_file():
        return FileFunction(source)
    folder = Path(tempfile.mkdtemp(prefix="asyncrl-reward-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for file, content in files.items():
        (folder / file).write_bytes(content)
    return FileFunction(f"{folder / Path(path).name}:{name}")


@cache
def _import_file(path: Path) -> ModuleType:
    require(path.is_file(), f"the reward file {path} does not exist")
    spec = importlib.util.spec_from_file_location(f"asyncrl_reward_{derive_seed(str(path)):x}", path)
    if spec is None or spec.loader is None:
        raise ConfigError(f"the reward file {path} is not a Python file")
    for sibling in path.parent.glob("*.py"):
        taken = getattr(sys.modules.get(sibling.stem), "__file__", None)
        clashes = taken and Path(taken).parent in _FOLDERS - {path.parent}
        require(not clashes, f"{sibling} has the name of {taken}, which another reward imports; rename one")
    _FOLDERS.add(path.parent)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # for its sibling files
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise ConfigError(f"the reward file {path} raised {type(error).__name__}: {error}") from error
    return module
