"""Pipelines: compose a graph of nodes, and run it."""

from asyncrl.monitoring.loggers import Logger
from asyncrl.monitoring.wandb import Wandb
from asyncrl.pipelines.flags import Flags, parse_flags
from asyncrl.pipelines.pipeline import Pipeline, Result

__all__ = ["Flags", "Logger", "Pipeline", "Result", "Wandb", "parse_flags"]
