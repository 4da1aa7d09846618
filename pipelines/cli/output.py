"""Printing a model's text, whatever the terminal's encoding."""

import sys


def print_text(text: str) -> None:
    """Escapes the characters that the encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
