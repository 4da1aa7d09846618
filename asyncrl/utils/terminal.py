"""Text that is safe to print."""

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_ACTIVE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_chars(text: str) -> str:
    """Escapes control characters, so that a terminal displays them instead of acting on them."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text)


def uncoloured(text: str) -> str:
    """Strips ANSI colours, which Ray and vLLM add even when not writing to a terminal."""
    return _COLOUR.sub("", text)
