"""The nodes of a pipeline. Each holds settings, and runs as one or more Ray actors."""

from asyncrl.actors.broadcaster import Broadcaster
from asyncrl.actors.buffer import Buffer
from asyncrl.actors.generator import Generator
from asyncrl.actors.learner import Learner
from asyncrl.actors.stage import Filter, Map

__all__ = ["Broadcaster", "Buffer", "Filter", "Generator", "Learner", "Map"]
