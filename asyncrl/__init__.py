"""Fully asynchronous reinforcement learning for language models.

This is the vocabulary. A graph's nodes are in `asyncrl.actors`, and the graph in `asyncrl.pipelines`.
"""

from asyncrl.advantages import Advantage
from asyncrl.data import load_rows
from asyncrl.envs import Env, SingleTurn
from asyncrl.errors import ConfigError, RunError
from asyncrl.evaluation import Evaluation
from asyncrl.losses import Loss, MicroBatch
from asyncrl.messages import Group, Lease, Sampling, TokenSequence, Trajectory
from asyncrl.policy import Policy, Reply

__all__ = [
    "Advantage",
    "ConfigError",
    "Env",
    "Evaluation",
    "Group",
    "Lease",
    "Loss",
    "MicroBatch",
    "Policy",
    "Reply",
    "RunError",
    "Sampling",
    "SingleTurn",
    "TokenSequence",
    "Trajectory",
    "load_rows",
]
