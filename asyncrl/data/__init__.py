"""Rows: reading them, mixing sources, and the order in which they are leased."""

from asyncrl.data.files import load_rows
from asyncrl.data.sources import Source

__all__ = ["Source", "load_rows"]
