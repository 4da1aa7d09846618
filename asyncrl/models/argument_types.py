"""Gives a call's arguments the types that the tool's JSON schema declares."""

import ast
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec

_TYPES = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
_MAX_NESTING = 8  # of unions and references, which may form a cycle


def typed(arguments: Mapping[str, Any], parameters: Any, *, has_types: bool) -> dict[str, Any]:
    """Without `has_types`, every argument is text, even one that the model meant as a number or a list."""
    properties = parameters.get("properties") or {} if isinstance(parameters, Mapping) else {}
    result = dict(arguments)
    for name, text in arguments.items():
        allowed = set(_allowed(properties.get(name), parameters))
        if isinstance(text, str) and (not has_types or (allowed and str not in allowed)):
            value = _literal(text)
            result[name] = value if type(value) in (allowed or {type(value)}) - {str} else text
    return result


def _allowed(schema: Any, root: Any, depth: int = 0) -> Iterator[type]:
    if not isinstance(schema, Mapping) or depth > _MAX_NESTING:
        return
    declared = schema.get("type") or []
    for name in [declared] if isinstance(declared, str) else declared:
        yield from _TYPES.get(name, ())
    yield from map(type, schema.get("enum") or [])
    yield from [type(schema["const"])] if "const" in schema else []
    yield from [type(None)] if schema.get("nullable") else []
    inner = [each for union in ("anyOf", "oneOf", "allOf") for each in schema.get(union) or []]
    match schema.get("$ref", "").split("/"):
        case ["#", definitions, name]:
            inner.append(root.get(definitions, {}).get(name))
    for each in inner:
        yield from _allowed(each, root, depth + 1)


def _literal(text: str) -> Any:
    """Templates write a value as JSON or as Python would. Any other text is returned as it is."""
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(text)
    if text.strip() in ("True", "False", "None") or text.lstrip().startswith(("[", "{")):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(text.strip())))
    return text
