"""Environments: what happens in an episode, and what it is worth."""

from asyncrl.envs.base import Env, Rollout, SingleTurn

__all__ = ["Env", "Rollout", "SingleTurn"]
