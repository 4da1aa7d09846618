"""Folders of the repository."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
STORED = ROOT / "tests/stored/format-1"
STORED_TRANSCRIPTS = ROOT / "tests/stored/transcripts-1"
STORED_SERVER = ROOT / "tests/stored/server-1"
