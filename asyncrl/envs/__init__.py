"""Environments, which run an episode and compute its reward."""

from asyncrl.envs.base import Env, Rollout, SingleTurn
from asyncrl.envs.mcp_tools import Mcp
from asyncrl.envs.prompts import Prompt
from asyncrl.envs.stepwise import Stepwise
from asyncrl.envs.tools import ToolUse

__all__ = ["Env", "Mcp", "Prompt", "Rollout", "SingleTurn", "Stepwise", "ToolUse"]
