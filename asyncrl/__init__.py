"""Fully asynchronous reinforcement learning for language models.

These are the core types. A graph's nodes are in `asyncrl.actors`, and the graph in `asyncrl.pipelines`.
"""

from asyncrl.advantages import Advantage
from asyncrl.config.evaluation import Evaluation
from asyncrl.config.generator import Limits
from asyncrl.config.lora import Lora
from asyncrl.curricula import Candidate, Observation, SignalCurriculum
from asyncrl.data import Source, load_rows
from asyncrl.envs import Env, Prompt, SingleTurn, Stepwise, ToolUse
from asyncrl.errors import ConfigError, RunError
from asyncrl.losses import Loss, MicroBatch
from asyncrl.rewards import Reward
from asyncrl.rollout.conversation import Reply
from asyncrl.rollout.policy import LimitReached, Policy
from asyncrl.types import Group, Lease, Sampling, TokenSequence, Trajectory

__all__ = [
    "Advantage",
    "Candidate",
    "ConfigError",
    "Env",
    "Evaluation",
    "Group",
    "Lease",
    "LimitReached",
    "Limits",
    "Lora",
    "Loss",
    "MicroBatch",
    "Observation",
    "Policy",
    "Prompt",
    "Reply",
    "Reward",
    "RunError",
    "Sampling",
    "SignalCurriculum",
    "SingleTurn",
    "Source",
    "Stepwise",
    "TokenSequence",
    "ToolUse",
    "Trajectory",
    "load_rows",
]
