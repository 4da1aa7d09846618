"""Text that is safe to print."""

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_ACTIVE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_chars(text: str) -> str:
    """With control characters spelled out, so that a terminal shows them and does not obey them."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text)


def uncoloured(text: str) -> str:
    """Ray and vLLM colour their messages wherever they go."""
    return _COLOUR.sub("", text)
