"""Builds and checks the row sampler that `Buffer(curriculum=)` names."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from asyncrl.curricula import SignalCurriculum
from asyncrl.errors import ConfigError, one_line, require
from asyncrl.utils.attributes import Attributes
from asyncrl.utils.user_code import is_async

if TYPE_CHECKING:
    OwnSampler = object  # an instance, or what builds one
else:
    OwnSampler = Callable[..., Any]  # which tells the schema that it is code, and has no flag

_METHODS = {"choose": ["candidate"], "rank": ["candidate"], "observe": ["observation"], "metrics": []}


def build_sampler(setting: Any) -> Any:
    """Returns a sampler that no other run or attempt shares, or None. Raises ConfigError if it is unfit."""
    if setting is None or isinstance(setting, str):
        valid = setting in (None, "none", "signal")
        require(valid, f"curriculum must be none, signal or a row sampler of your own, not {setting!r}")
        return SignalCurriculum() if setting == "signal" else None

    is_factory = isinstance(setting, type) or (callable(setting) and not _is_sampler(setting))
    try:
        sampler = setting() if is_factory else setting
    except Exception as error:
        raise ConfigError(f"the curriculum could not be built: {one_line(error)}") from error
    name = f"the curriculum {type(sampler).__name__}"
    require(_is_sampler(sampler), f"{name} needs a method choose(candidate) or rank(candidate)")
    container = isinstance(sampler, dict | list | set)
    require(not container, f"{name} cannot be saved: keep its state in attributes, not in its own items")
    for method, arguments in _METHODS.items():
        if hasattr(sampler, method):
            valid = _takes(getattr(sampler, method), arguments)
            signature = f"{method}({', '.join(['self', *arguments])})"
            require(valid, f"{name} must have {method} as a plain def {signature}")
    try:
        return Attributes(sampler).copy_owner()
    except Exception as error:
        raise ConfigError(f"{name} cannot be saved: {error}") from None


def _is_sampler(value: object) -> bool:
    return hasattr(value, "choose") or hasattr(value, "rank")


def _takes(function: Any, arguments: list[str]) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return not is_async(function)
