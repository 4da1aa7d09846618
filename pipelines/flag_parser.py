"""Builds a command line from declared settings."""

import argparse
import sys
from collections.abc import Collection, Mapping, Sequence
from functools import cache, wraps
from typing import Annotated, Any, NoReturn, get_args, get_origin

import msgspec

from asyncrl.config.automatic import AUTOMATIC
from asyncrl.errors import ConfigError, RunError
from asyncrl.pipelines.config_file import NONE, read_config
from asyncrl.utils.schema import Field, declared

_SECTIONS = """hardware server limits task data images training sampling episodes LoRA algorithm staleness
evaluation""".split()


def flags_of(*kinds: type[msgspec.Struct], only: Collection[str] | None = None) -> Any:
    """A base class with a field for each setting of these classes, under the name of its flag."""
    fields = [
        (field.setting.flag or name, Annotated[field.data_hint, field.setting], field.default)
        for kind in kinds
        for name, field in declared(kind).items()
        if only is None or name in only
    ]
    return msgspec.defstruct("Declared", fields, frozen=True, kw_only=True)


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str | None, usage: str, description: str) -> None:
        usage = f"%(prog)s {usage}"
        super().__init__(prog, usage, description, allow_abbrev=False, argument_default=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)

    def parse(
        self, argv: Sequence[str] | None, fields: Mapping[str, Field], only: Collection[str] | None = None
    ) -> dict[str, Any]:
        """Returns the settings that were given, by a flag or else by --config. `only` limits the flags."""
        self.add_argument("--config", metavar="FILE", help="TOML with flags as keys; a flag overrides it")
        section = cache(self.add_argument_group)
        for title in _SECTIONS:
            section(title)
        for name in only or fields:
            field, flag = fields[name], name.replace("_", "-")
            add, text = section(field.setting.section).add_argument, field.setting.help
            if bool in field.types:
                add(f"--{flag}", action="store_true", help=text)
                off = argparse.SUPPRESS if field.default is False else "the opposite"
                add(f"--no-{flag}", action="store_false", dest=name, help=off)
            else:
                default = " ".join(map(str, field.default)) if type(field.default) is tuple else field.default
                text += "" if default in (None, "", {}) or default is AUTOMATIC else f" (default: {default})"
                add(f"--{flag}", help=text, **_parsing(field))
        given = vars(self.parse_args(argv))
        from_file = read_config(given.pop("config"), fields) if "config" in given else {}
        return from_file | {name: tuple(each) if type(each) is list else each for name, each in given.items()}


def report_plainly() -> None:
    """From here on, a ConfigError or RunError is printed without a traceback."""
    previous = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        if isinstance(error, ConfigError | RunError):
            print(f"error: {error}", file=sys.stderr)
        elif isinstance(error, KeyboardInterrupt):
            print("interrupted", file=sys.stderr)
        else:
            previous(kind, error, traceback)

    sys.excepthook = report


def _parsing(field: Field) -> dict[str, Any]:
    if field.choices:
        return {"choices": field.choices}
    kind, several = field.types[0], dict[str, Any]()
    if get_origin(kind) is dict:
        return {"type": json_object, "metavar": "JSON"}
    if get_origin(kind) is tuple:
        kind, *rest = get_args(kind)
        several = {"action": "append"} if rest == [...] else {"nargs": 1 + len(rest)}
    optional = kind is not str and type(None) in field.types
    convert = wraps(kind, updated=())(lambda text: None if optional and text == NONE else kind(text))
    return {"type": convert, "metavar": {int: "N", float: "X", str: "TEXT"}[kind], **several}


def json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError as error:  # the text may hold a secret, so it is not shown
        raise argparse.ArgumentTypeError(f"needs a JSON object: {error}") from None
