"""A setting is a struct's field annotated with `Setting`. Its check, flag and TOML key follow from that."""

import operator
from collections.abc import Callable
from functools import cache, partial, reduce
from types import UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from msgspec import Struct, structs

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
    hint: Any
    default: Any
    types: tuple[Any, ...]  # the members of the hint that are plain data
    choices: tuple[str, ...]
    takes_function: bool

    @property
    def data_hint(self) -> Any:
        return reduce(operator.or_, self.types)


@cache
def declared(kind: type[Struct]) -> dict[str, Field]:
    """The struct's settings, by name, with its own before those that it inherits."""
    hints, found = get_type_hints(kind, include_extras=True), dict[str, Field]()
    for field in sorted(structs.fields(kind), key=lambda field: field.name not in kind.__annotations__):
        hint, setting, *_ = *get_args(hints[field.name]), None, None
        if isinstance(setting, Setting):
            members = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
            types = tuple(each for each in members if get_origin(each) is not Callable)
            choices = tuple(word for each in types if get_origin(each) is Literal for word in get_args(each))
            default = field.default_factory() if callable(field.default_factory) else field.default
            found[field.name] = Field(setting, hint, default, types, choices, types != members)
    return found


def check(name: str, field: Field, value: Any) -> None:
    """Raises ConfigError, which names the setting."""
    if field.setting.check:
        field.setting.check(**{name: value})
    elif field.choices and type(value) not in field.types and not (field.takes_function and callable(value)):
        require_choice(field.choices, **{name: value})


class Settings(Struct, frozen=True):
    """Checks its settings when it is made."""

    def __post_init__(self) -> None:
        for name, field in declared(type(self)).items():
            check(name, field, getattr(self, name))
