"""Loads a function given as FILE.py:NAME or MODULE:NAME, and sends it to other processes."""

import ast
import atexit
import importlib.util
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from asyncrl.errors import ConfigError, require
from asyncrl.utils.seeds import derive_seed

_FOLDERS: set[Path] = set()  # of the files that have been loaded


class FileFunction:
    # For error messages.
    _role, _kind, _forms = "reward", "function", "FILE.py:NAME, MODULE:NAME, gsm8k, math or code"

    def __init__(self, source: str, root: Path | None = None) -> None:
        """A module that is not installed is looked for in `root`, or in the working directory."""
        place, _, self._name = source.rpartition(":")
        require(place and self._name, f"a {self._role} is given as {self._forms}, not {source!r}")
        is_module = not place.endswith(".py") and all(map(str.isidentifier, place.split(".")))
        self._module_name = place if is_module else None
        if is_module:
            module, self._root = _import_module(place, root or Path.cwd(), self._role)
        else:
            module, self._root = _import_file(Path(place).expanduser().resolve(), self._role)
        found: Any = getattr(module, self._name, None)
        where = getattr(module, "__file__", place)
        require(callable(found), f"{where} has no {self._kind} named {self._name}")
        self.function: Callable[..., Any] = found
        self._file = Path(module.__file__ or place)
        self._packages = {module.__name__.partition(".")[0], self._file.relative_to(self._root).parts[0]}

    def __str__(self) -> str:
        return f"{self._module_name or self._file}:{self._name}"

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.function(*arguments, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        """Workers cannot import a file's function by name, so they load the file again."""
        own = {folder / "__init__.py" for folder in self._file.parents}
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            in_package = name.partition(".")[0] in self._packages
            if isinstance(file, str) and (in_package or Path(file).parent == self._file.parent):
                own.add(Path(file))
        own = {path for path in own if path.is_relative_to(self._root) and path.is_file()}
        files = {path.relative_to(self._root): path.read_bytes() for path in sorted(own)}
        relative = self._file.relative_to(self._root)
        return _unpickle, (type(self), self._root, relative, self._module_name, self._name, files)


def _unpickle(
    cls: type[FileFunction], root: Path, file: Path, module: str | None, name: str, files: dict[Path, bytes]
) -> FileFunction:
    """Loads the function. On a machine without the file, uses copies of it and of what it imported."""
    if not (root / file).is_file():
        root = _copies(tuple(files.items()))
    return cls(f"{module or root / file}:{name}", root)


@cache
def _copies(files: tuple[tuple[Path, bytes], ...]) -> Path:
    root = Path(tempfile.mkdtemp(prefix="asyncrl-reward-")).resolve()
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    for file, content in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_bytes(content)
    return root


def _import_module(name: str, folder: Path, role: str) -> tuple[ModuleType, Path]:
    """Returns the module, and the folder that holds its outermost package."""
    _search(folder)
    importlib.invalidate_caches()
    with _named_errors(f"the {role} module {name}"):
        module = importlib.import_module(name)
    file = getattr(module, "__file__", None)
    return module, Path(file).parents[name.count(".") + hasattr(module, "__path__")] if file else folder


@cache
def _import_file(path: Path, role: str) -> tuple[ModuleType, Path]:
    """Returns the module, and the folder that holds all that it may import by a relative name."""
    require(path.is_file(), f"the {role} file {path} does not exist")
    require(path.suffix == ".py", f"the {role} file {path} is not a Python file")
    for sibling in path.parent.glob("*.py"):
        taken = getattr(sys.modules.get(sibling.stem), "__file__", None)
        clashes = taken and Path(taken).parent in _FOLDERS - {path.parent}
        require(not clashes, f"{sibling} has the name of {taken}, which another reward imports; rename one")
    _FOLDERS.add(path.parent)
    with _named_errors(f"the {role} file {path}"):
        nodes = ast.walk(ast.parse(path.read_bytes(), path))
        dots = max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
        root = next(folder for folder in path.parents[max(0, dots - 1) :] if not _is_package(folder))
        _search(path.parent, root)  # for its sibling files, and for its package by name
        # Only relative imports need its package, which may import more than the file does.
        name = _import_package(path, root) if dots else f"asyncrl_reward_{derive_seed(str(path)):x}"
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec and spec.loader
            sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
    return sys.modules[name], root


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").exists() and "." not in folder.name


def _import_package(path: Path, root: Path) -> str:
    """Returns the file's module name. `root` gets a unique name, so that no installed package hides it."""
    top = f"asyncrl_rewards_{derive_seed(str(root)):x}"
    sys.modules.setdefault(top, ModuleType(top)).__path__ = [str(root)]
    package = ".".join([top, *path.parent.relative_to(root).parts])
    with suppress(ImportError):  # the file may be written to do without
        importlib.import_module(package)
    if path.stem == "__init__" and package != top:
        return package
    return f"{package}.{path.stem.replace('.', '_')}"


def _search(*folders: Path) -> None:
    """Last, so that the user's files hide no installed package."""
    sys.path.extend(folder for folder in map(str, folders) if folder not in sys.path)


@contextmanager
def _named_errors(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ConfigError(f"{what} raised {type(error).__name__}: {error}") from error
