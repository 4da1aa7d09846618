"""Flags in a TOML file: reading --config, and writing a run's config.toml."""

import json
import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args, get_origin

import msgspec
import tomli_w

from asyncrl.config.automatic import AUTOMATIC
from asyncrl.config.serialize import without_secrets
from asyncrl.errors import ConfigError, require
from asyncrl.utils.schema import Field, check

NONE = "none"  # for a number that is optional: TOML has no null


def read_config(path: str, fields: Mapping[str, Field]) -> dict[str, Any]:
    try:
        table = tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not TOML in UTF-8: {error}") from None
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        [nearest] = get_close_matches(name.lower(), fields, 1, cutoff=0)
        require(name in fields, f"{path}: unknown key {key!r}; the nearest is {nearest}")
        require(name not in values, f"{path}: {name} is given twice")
        try:
            values[name] = msgspec.convert(_expand(value, fields[name]), fields[name].data_hint)
        except msgspec.DecodeError as error:
            advice = f"it takes {', '.join(fields[name].choices)}" if fields[name].choices else error
            raise ConfigError(f"{path}: {name} has a wrong value: {advice}") from None  # it may be a secret
        check(f"{path}: {name}", fields[name], values[name])
    return values


def _expand(value: Any, field: Field) -> Any:
    """Text may stand for None, for a list of one, or for a table as JSON."""
    kind = field.types[0]
    if not isinstance(value, str):
        return msgspec.to_builtins(value)  # which turns dates into text
    if get_origin(kind) is dict:
        return msgspec.json.decode(value)
    return [value] if str in get_args(kind) else None if value == NONE and kind in (int, float) else value


def format_config(values: Mapping[str, Any], fields: Mapping[str, Field]) -> str:
    given = {name: value for name, value in values.items() if value is not None or fields[name].default}
    given = {name: value for name, value in given.items() if value is not AUTOMATIC}  # a 1 would be explicit
    plain = json.loads(json.dumps(given, default=str))
    table = without_secrets({name: plain[name] for name in sorted(given) if not callable(given[name])})
    notes = [f"# Secrets or code were left out of {n}.\n" for n in plain if table.get(n) != plain[n]]
    for name, value in table.items():
        if value is None or (isinstance(value, dict) and "null" in json.dumps(value)):
            table[name] = NONE if value is None else json.dumps(value)
        elif fields[name].types[0] is float:
            table[name] = float(value)
    return "".join(notes) + tomli_w.dumps(table)
