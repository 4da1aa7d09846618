"""Loads the row sampler that `--curriculum FILE.py:CLASS` names."""

from asyncrl.rewards.files import FileFunction


class SamplerFile(FileFunction):
    """Builds the sampler when called. Like a reward's file, it travels to a node that lacks it."""

    _role, _kind, _forms = "curriculum", "class", "FILE.py:CLASS or MODULE:CLASS"

    @property
    def _settings_(self) -> dict[str, str]:
        return {"sampler": str(self)}
