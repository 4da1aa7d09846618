"""Loading data sets, and the sources that a buffer reads rows from."""

from asyncrl.data.files import load_rows
from asyncrl.data.sources import Source

__all__ = ["Source", "load_rows"]
