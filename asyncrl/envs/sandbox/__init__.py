"""Runs the model's code in a sandbox: as a tool, or against a row's tests."""

from asyncrl.envs.sandbox.bubblewrap import Bubblewrap
from asyncrl.envs.sandbox.local import NoSandbox
from asyncrl.envs.sandbox.protocol import Execution, Sandbox
from asyncrl.envs.sandbox.reward import CodeReward
from asyncrl.envs.sandbox.tool import python_tool

__all__ = ["Bubblewrap", "CodeReward", "Execution", "NoSandbox", "Sandbox", "python_tool"]
