"""Pipelines: compose a graph of nodes, and run it."""

from asyncrl.pipelines.flags import Flags, parse_flags
from asyncrl.pipelines.pipeline import Pipeline, Result

__all__ = ["Flags", "Pipeline", "Result", "parse_flags"]
