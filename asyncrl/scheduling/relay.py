"""Chooses the engines from which an engine reads a version, so that the learner sends it only once."""

from msgspec import Struct


class _Holder(Struct):
    """An engine that has a version, or is receiving it."""

    version: int
    host: str
    sources: list[int]


class RelayPlan:
    """The first engine of each host joins a chain from the learner, and the host's others a chain from it.

    Blocks are passed on as they arrive, so a chain is little slower than one transfer. A version crosses
    the network once for each host, and no engine sends it more than twice.
    """

    def __init__(self) -> None:
        self._holders: dict[int, _Holder] = {}  # by generator, in the order in which they began

    def begin(self, generator: int, host: str, version: int) -> list[int]:
        """Returns the generator to read from, and the one to try if that fails. The learner comes last."""
        self.remove(generator)
        holders = {number: each for number, each in self._holders.items() if each.version == version}
        near = [number for number, each in holders.items() if each.host == host]
        firsts = {each.host: number for number, each in reversed(holders.items())}
        last = (near or [number for number in holders if number in firsts.values()])[-1:]
        sources = last + [each for number in last for each in holders[number].sources[:1] if each in holders]
        self._holders[generator] = _Holder(version, host, sources)
        return sources

    def remove(self, generator: int) -> None:
        self._holders.pop(generator, None)
