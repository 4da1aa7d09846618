"""Limits the nesting of JSON from a client, which parsers and encoders would follow until the stack ends."""

import numpy as np

from asyncrl.errors import require

MAX_DEPTH = 100  # protobuf's limit too
_OTHER_BYTES = bytes(set(range(256)) - set(b'"[]{}'))


def check_depth(text: bytes, what: str) -> None:
    """Raises ConfigError. It does not parse the text, which may be malformed."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _OTHER_BYTES), "S1")
    quotes = marks == b'"'
    brackets = marks[~(quotes | np.logical_xor.accumulate(quotes))]  # those outside strings
    steps = np.where((brackets == b"[") | (brackets == b"{"), np.int8(1), np.int8(-1))
    depth = steps.cumsum(dtype=np.int32).max(initial=0)
    require(depth <= MAX_DEPTH, f"{what} is nested {depth} levels deep, and the limit is {MAX_DEPTH}")
