"""Reward functions, called so that none can hurt the run."""

from asyncrl.rewards.combined import RewardError, Rewards, RewardSpec
from asyncrl.rewards.reward import Reward

__all__ = ["Reward", "RewardError", "RewardSpec", "Rewards"]
