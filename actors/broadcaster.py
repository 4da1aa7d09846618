"""The broadcaster: it knows which generator holds which version. No tensor passes through it."""

from typing import ClassVar, get_args

from asyncrl.actors.base import Actor, Cargo, Node, together
from asyncrl.errors import require_choice
from asyncrl.queues import Signal
from asyncrl.weights import Collective, Layout, Transport, Weights, choose_transport


class Broadcaster(Node, frozen=True, eq=False):
    """Brings each generator the newest weights, by the `transport` that suits where it runs."""

    takes: ClassVar[Cargo] = "weights"
    gives: ClassVar[Cargo] = "weights"

    transport: Transport | str = "auto"

    def __post_init__(self) -> None:
        require_choice(("auto", *get_args(Transport)), transport=self.transport)


class BroadcasterActor(Actor):
    """Its queue holds one version, the newest, so a slow generator skips those between."""

    def __init__(self, spec: Broadcaster) -> None:
        self._spec = spec
        self._newest = 0
        self._layouts: dict[int, Layout] = {}  # of the snapshots that the learner keeps
        self._reading: dict[int, int] = {}  # a version, by generator
        self._published = Signal()

    async def run(self) -> None:
        await together(*(self._serve(index) for index in range(len(self._peers.generators))))

    async def publish(self, version: int, layout: Layout) -> None:
        self._newest = max(self._newest, version)
        self._layouts[version] = layout
        self._published.fire()
        await self._free()

    async def _serve(self, index: int) -> None:
        """Waits for a step's end, and then for this generator to load. It never waits for another."""
        learner, generator = self._peers.learners[0], self._peers.generators[index]
        device, meeting = await generator.device(), await learner.rendezvous()
        group = Collective(meeting.host, meeting.port, f"generator-{index}", device.workers)
        transport = self._spec.transport
        if transport == "auto":
            transport = choose_transport(await learner.device(), device)

        version = 0
        while True:
            await self._published.until(lambda held=version: self._newest > held)  # type: ignore[misc]
            version = self._reading[index] = self._newest
            layout = self._layouts[version]
            if transport == "ipc":
                await generator.load(Weights(version, layout, await learner.share(version)))
            elif transport == "collective":
                await together(learner.send(version, group), generator.load(Weights(version, layout, group)))
            else:
                await generator.fetch_and_load(version, layout)
            del self._reading[index]
            await self._free()

    async def _free(self) -> None:
        """A snapshot goes when there is a newer one and its last reader has finished."""
        unused = list(self._layouts.keys() - {self._newest, *self._reading.values()})
        for version in unused:
            del self._layouts[version]
        if unused:
            await self._peers.learners[0].free(unused)
