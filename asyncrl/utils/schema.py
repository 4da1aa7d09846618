"""A setting is a struct's field annotated with `Setting`. Its check, flag and TOML key follow from that."""

import operator
from collections.abc import Callable
from functools import cache, partial, reduce
from inspect import get_annotations
from types import UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

from msgspec import Struct

from asyncrl.errors import require_choice, require_count, require_positive

COUNT, COUNT_OR_ZERO = partial(require_count, 1), partial(require_count, 0)
POSITIVE, POSITIVE_OR_ZERO = require_positive, partial(require_positive, or_zero=True)


class Setting(NamedTuple):
    section: str  # of --help
    help: str
    check: Callable[..., None] | None = None  # called with name=value; a Literal needs none
    flag: str | None = None  # if it is not the field's name


class Field(NamedTuple):
    setting: Setting
    default: Any
    types: tuple[Any, ...]  # the members of its type that are plain data
    choices: tuple[str, ...]
    takes_function: bool

    @property
    def data_hint(self) -> Any:
        return reduce(operator.or_, self.types)


@cache
def declared(kind: type[Struct]) -> dict[str, Field]:
    """The struct's settings, by name, with its own before those that it inherits."""
    defaults = dict(zip(kind.__struct_fields__[::-1], kind.__struct_defaults__[::-1], strict=False))
    found: dict[str, Field] = {}
    # The annotations are not evaluated: in a user's subclass, they may name types that are not imported.
    for name, annotation in (item for base in kind.__mro__ for item in get_annotations(base).items()):
        hint, setting, *_ = *get_args(annotation), None, None
        if isinstance(setting, Setting) and name not in found:
            members = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
            types = tuple(each for each in members if get_origin(each) is not Callable)
            choices = tuple(word for each in types if get_origin(each) is Literal for word in get_args(each))
            default = defaults[name].factory() if hasattr(defaults[name], "factory") else defaults[name]
            found[name] = Field(setting, default, types, choices, types != members)
    return found


def check(name: str, field: Field, value: Any) -> None:
    """Raises ConfigError, which names the setting."""
    if field.setting.check:
        field.setting.check(**{name: value})
    elif field.choices and type(value) not in field.types and not (field.takes_function and callable(value)):
        require_choice(field.choices, **{name: value})


def check_all(settings: Struct) -> None:
    for name, field in declared(type(settings)).items():
        check(name, field, getattr(settings, name))


class Settings(Struct, frozen=True):
    def __post_init__(self) -> None:
        check_all(self)
