"""Loads a function given as FILE.py:NAME or MODULE:NAME, and sends it to other processes."""

import ast
import atexit
import importlib.util
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from asyncrl.errors import ConfigError, require
from asyncrl.utils.seeds import derive_seed

_FOLDERS: set[Path] = set()  # of the files that have been loaded


class FileFunction:
    def __init__(self, source: str, root: Path | None = None) -> None:
        """A module that is not installed is looked for in `root`, or in the working directory."""
        place, _, self._name = source.rpartition(":")
        forms = "FILE.py:NAME, MODULE:NAME, gsm8k or math"
        require(place and self._name, f"a reward is given as {forms}, not {source!r}")
        is_module = not place.endswith(".py") and all(map(str.isidentifier, place.split(".")))
        self._module_name = place if is_module else None
        file = Path(place).expanduser().resolve()
        module = _import_module(place, root or Path.cwd()) if is_module else _import_file(file)
        found: Any = getattr(module, self._name, None)
        require(callable(found), f"{getattr(module, '__file__', place)} has no function named {self._name}")
        self.function: Callable[..., Any] = found
        self._file = Path(module.__file__ or place).resolve()
        # The folder that holds its outermost package, or its own if it is in none.
        self._root = _root_of(self._file, (module.__package__ or "").count(".") + bool(module.__package__))

    def __str__(self) -> str:
        return f"{self._module_name or self._file}:{self._name}"

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.function(*arguments, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        """Workers cannot import a file's function by name, so they load the file again."""
        loaded = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        paths = (Path(file) for file in loaded if isinstance(file, str) and file.endswith(".py"))
        own = [*filter(self._is_own, paths)]
        markers = (
            folder / "__init__.py" for folder in self._file.parents if folder.is_relative_to(self._root)
        )
        files = {
            path.relative_to(self._root): path.read_bytes() for path in (*own, *markers) if path.is_file()
        }
        file = self._file.relative_to(self._root)
        return _unpickle, (self._root, file, self._module_name, self._name, files)

    def _is_own(self, path: Path) -> bool:
        outermost = self._root / self._file.relative_to(self._root).parts[0]
        return path.parent == self._file.parent or path.is_relative_to(outermost)


def _unpickle(
    root: Path, file: Path, module: str | None, name: str, files: dict[Path, bytes]
) -> FileFunction:
    """Loads the function. On a machine without the file, uses copies of it and of what it imported."""
    if not (root / file).is_file():
        root = _copies(tuple(files.items()))
    return FileFunction(f"{module or root / file}:{name}", root)


@cache
def _copies(files: tuple[tuple[Path, bytes], ...]) -> Path:
    root = Path(tempfile.mkdtemp(prefix="asyncrl-reward-")).resolve()
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    for file, content in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_bytes(content)
    return root


def _import_module(name: str, root: Path) -> ModuleType:
    _search(root)
    importlib.invalidate_caches()
    with _named_errors(f"the reward module {name}"):
        return importlib.import_module(name)


@cache
def _import_file(path: Path) -> ModuleType:
    """Imports the file's package only for relative imports: it may need more than the file does."""
    require(path.is_file(), f"the reward file {path} does not exist")
    require(path.suffix == ".py", f"the reward file {path} is not a Python file")
    with _named_errors(f"the reward file {path}"):
        nodes = ast.walk(ast.parse(path.read_bytes(), path))
    dots = max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
    root = _root_of(path, dots)
    if not dots:
        return _import_alone(path, root)
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    _search(root)
    top = name.partition(".")[0]
    spec = importlib.util.find_spec(top)
    folders = [Path(each).resolve() for each in (spec and spec.submodule_search_locations) or ()]
    require(root / top in folders, f"{root / top} has the name of another package or module; rename it")
    return _import_module(name, root)


def _import_alone(path: Path, root: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(
        f"asyncrl_reward_{derive_seed(str(path)):x}", path, submodule_search_locations=None
    )
    assert spec and spec.loader
    for sibling in path.parent.glob("*.py"):
        taken = getattr(sys.modules.get(sibling.stem), "__file__", None)
        clashes = taken and Path(taken).parent in _FOLDERS - {path.parent}
        require(not clashes, f"{sibling} has the name of {taken}, which another reward imports; rename one")
    _FOLDERS.add(path.parent)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    _search(path.parent, root)  # for its sibling files, and for its package by name
    with _named_errors(f"the reward file {path}"):
        spec.loader.exec_module(module)
    return module


def _root_of(path: Path, packages: int) -> Path:
    """Returns the folder above the file's packages, of which there are at least this many."""
    return next(folder for folder in path.parents[packages:] if not (folder / "__init__.py").exists())


def _search(*folders: Path) -> None:
    """Last, so that the user's files hide no installed package."""
    sys.path.extend(folder for folder in map(str, folders) if folder not in sys.path)


@contextmanager
def _named_errors(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ConfigError(f"{what} raised {type(error).__name__}: {error}") from error
