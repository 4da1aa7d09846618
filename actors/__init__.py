"""The nodes of a pipeline. Each holds settings, and runs as one or more Ray actors."""

from asyncrl.actors.model_node import Model
from asyncrl.config.broadcaster import Broadcaster
from asyncrl.config.buffer import Buffer
from asyncrl.config.generator import Generator
from asyncrl.config.learner import Learner
from asyncrl.config.stage import Filter, Map

__all__ = ["Broadcaster", "Buffer", "Filter", "Generator", "Learner", "Map", "Model"]
