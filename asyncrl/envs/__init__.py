"""Environments: what happens in an episode, and what it is worth."""

from asyncrl.envs.base import Env, Rollout, SingleTurn
from asyncrl.envs.prompts import Prompt
from asyncrl.envs.stepwise import Stepwise
from asyncrl.envs.tools import ToolUse

__all__ = ["Env", "Prompt", "Rollout", "SingleTurn", "Stepwise", "ToolUse"]
