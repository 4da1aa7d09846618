"""Pipelines: compose a graph of nodes, and run it."""

from asyncrl.pipelines.flags import Flags, parse_flags
from asyncrl.pipelines.loggers import Logger
from asyncrl.pipelines.pipeline import Pipeline, Result
from asyncrl.pipelines.wandb_logger import Wandb

__all__ = ["Flags", "Logger", "Pipeline", "Result", "Wandb", "parse_flags"]
