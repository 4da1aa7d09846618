"""Loads the row sampler that `--curriculum FILE.py:CLASS` names."""

from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.rewards.files import FileFunction


class SamplerFile:
    """Builds the sampler when called. Like a reward's file, it travels to a node that lacks it."""

    def __init__(self, source: str) -> None:
        try:
            self._build = FileFunction(source)
        except ConfigError as error:
            cause = str(error).replace("the reward ", "the ", 1)
            cause = cause.replace("no function named", "no class named")
            if cause.startswith("a reward is given"):
                cause = "give it as FILE.py:CLASS or MODULE:CLASS"
            raise ConfigError(f"the curriculum {source} cannot be loaded: {cause}") from error
        self._settings_ = {"sampler": str(self._build)}

    def __call__(self) -> Any:
        return self._build()
