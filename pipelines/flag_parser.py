"""A command line, read into a struct whose fields are annotated with a section of --help and a text."""

import argparse
import sys
from collections.abc import Collection
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

from msgspec import Struct, structs

from asyncrl.errors import ConfigError, RunError


class Parser(argparse.ArgumentParser):
    """It gives only the flags that were passed."""

    def __init__(self, prog: str | None, usage: str, description: str) -> None:
        super().__init__(
            prog, f"%(prog)s {usage}", description, allow_abbrev=False, argument_default=argparse.SUPPRESS
        )

    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)

    def add_fields(self, kind: type[Struct], only: Collection[str] | None = None) -> None:
        sections: dict[str, Any] = {}
        hints = get_type_hints(kind, include_extras=True)
        for field in structs.fields(kind):
            if only is None or field.name in only:
                hint, section, text = get_args(hints[field.name])
                if section not in sections:
                    sections[section] = self.add_argument_group(section)
                default = ", ".join(field.default) if isinstance(field.default, tuple) else field.default
                text += f" (default: {default})" if default else ""
                sections[section].add_argument(
                    f"--{field.name.replace('_', '-')}", help=text, **_parsing(hint)
                )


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


def _parsing(hint: Any) -> dict[str, Any]:
    if hint is bool:
        return {"action": "store_true"}
    first = (get_args(hint) or [hint])[0]
    if isinstance(first, str) or get_origin(first) is Literal:
        return {"choices": get_args(first) or get_args(hint)}
    repeats = {"action": "append"} if get_origin(hint) is tuple else {}
    return {"type": first, "metavar": {int: "N", float: "X", str: "TEXT"}[first], **repeats}
