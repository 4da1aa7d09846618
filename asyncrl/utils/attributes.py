"""Saves the attributes of an object that have changed, and restores them into a newly built one.

The class and the other attributes are not saved, so a resume runs today's code with today's arguments.
"""

import copy
import hashlib
import io
import pickle
from typing import Any

import cloudpickle

from asyncrl.errors import one_line


class Attributes:
    def __init__(self, owner: object) -> None:
        """Raises ValueError, which names the attribute, if one cannot be saved."""
        self._owner = owner
        self._adopt_class_containers()
        self._first, faults = self._digests()
        if faults:
            raise ValueError(faults[0])
        self._restored: set[str] = set()

    def save(self) -> tuple[bytes, list[str]]:
        """Returns the state, and why any attribute is missing from it."""
        now, faults = self._digests()
        changed = [name for name in now if now[name] != self._first.get(name) or name in self._restored]
        values = self._values()
        return _dump({name: values[name] for name in changed}, self._owner), faults

    def restore(self, state: bytes) -> None:
        self._restored.update(_set_all(self._owner, state))

    def copy_owner(self) -> Any:
        """Unlike in a deepcopy, a lambda that refers to the owner then refers to the copy."""
        _set_all(twin := copy.copy(self._owner), _dump(self._values(), self._owner))
        return twin

    def _adopt_class_containers(self) -> None:
        """`seen = set()` in a class's body is state too, and every instance would share it."""
        for name in dir(kind := type(self._owner)) if hasattr(self._owner, "__dict__") else ():
            if not name.startswith("__") and isinstance(value := getattr(kind, name), dict | list | set):
                vars(self._owner).setdefault(name, copy.deepcopy(value))

    def _values(self) -> dict[str, Any]:
        state: Any = object.__getstate__(self._owner)  # a pair, if it has slots
        parts = state if isinstance(state, tuple) else [state]
        return {name: value for part in parts for name, value in (part or {}).items()}

    def _digests(self) -> tuple[dict[str, bytes], list[str]]:
        digests, faults = {}, []
        for name, value in self._values().items():
            try:
                _load(data := _dump(value, self._owner), self._owner)  # or only a resume would find out
                digests[name] = hashlib.blake2b(data).digest()
            except Exception as error:
                faults.append(f"its attribute {name} cannot be pickled ({one_line(error)})")
        return digests, faults


def the_owner() -> None:
    """Stands for the owner in a pickle, if a value refers back to it. Checkpoints hold this name."""


def _dump(value: object, owner: object) -> bytes:
    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, each: object) -> Any:
            return (the_owner, ()) if each is owner else super().reducer_override(each)

    Pickler(file := io.BytesIO(), protocol=5).dump(value)
    return file.getvalue()


def _load(data: bytes, owner: object) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            is_owner = (module, name) == (__name__, the_owner.__name__)
            return (lambda: owner) if is_owner else super().find_class(module, name)

    return Unpickler(io.BytesIO(data)).load()


def _set_all(owner: object, data: bytes) -> list[str]:
    values = _load(data, owner)
    for name, value in values.items():
        object.__setattr__(owner, name, value)
    return list(values)
