"""Environments, which run an episode and compute its reward."""

from asyncrl.envs.base import Env, Rollout, SingleTurn
from asyncrl.envs.conversations import Conversations
from asyncrl.envs.mcp_tools import Mcp
from asyncrl.envs.openenv import OpenEnv
from asyncrl.envs.prompts import Prompt
from asyncrl.envs.stepwise import Stepwise
from asyncrl.envs.tools import ToolUse
from asyncrl.envs.verifiers import Verifiers

__all__ = [
    "Conversations",
    "Env",
    "Mcp",
    "OpenEnv",
    "Prompt",
    "Rollout",
    "SingleTurn",
    "Stepwise",
    "ToolUse",
    "Verifiers",
]
