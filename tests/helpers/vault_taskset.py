"""A verifiers taskset with no end, whose answer only its shared tool knows."""

import itertools

import verifiers.v1 as vf

__all__ = ["Vaults"]


class Tools(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "vault"

    @vf.tool
    def code(self) -> str:
        """The vault's code."""
        return "4711"


class Vault(vf.Task[vf.TaskData]):
    @vf.reward
    async def opened(self, trace: vf.Trace) -> float:
        if trace.last_reply == "crash":
            raise KeyError("a bug")
        return float("4711" in trace.last_reply)

    @vf.metric
    async def turns(self, trace: vf.Trace) -> float:
        return trace.num_turns


class Config(vf.TasksetConfig):
    tools: vf.SharedToolsetConfig = vf.SharedToolsetConfig()


class Vaults(vf.Taskset[Vault, Config]):
    INFINITE = True

    def load(self):
        return (Vault(vf.TaskData(prompt=f"Open vault {n}."), self.config.task) for n in itertools.count())

    @classmethod
    def toolsets(cls, config):
        return [Tools(config.tools)]


if __name__ == "__main__":
    Tools.run()
