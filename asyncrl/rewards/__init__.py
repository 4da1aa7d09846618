"""Reward functions, isolated so that one that fails or hangs cannot stop the run."""

from asyncrl.rewards.combined import RewardError, Rewards, RewardSpec
from asyncrl.rewards.reward import Reward

__all__ = ["Reward", "RewardError", "RewardSpec", "Rewards"]
