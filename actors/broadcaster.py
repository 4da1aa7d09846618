"""The broadcaster: it knows which generator holds which version. No tensor passes through it."""

import asyncio
from contextlib import suppress
from functools import partial

from asyncrl.actors.base import Actor
from asyncrl.actors.peers import PeerLost, Peers
from asyncrl.config.broadcaster import Broadcaster
from asyncrl.scheduling.evaluation import EvalPins
from asyncrl.utils.queues import Signal
from asyncrl.utils.tasks import gather_or_cancel
from asyncrl.weights import Collective, Layout, Weights, choose_transport


class BroadcasterActor(Actor):
    """Its queue holds one version, the newest, so a slow generator skips those between."""

    def __init__(self, spec: Broadcaster) -> None:
        self._spec = spec
        self._newest = 0
        self._layouts: dict[int, Layout] = {}  # of the snapshots that the learner keeps
        self._reading: dict[int, int] = {}  # a version, by generator
        self._pins = EvalPins()
        self._changed = Signal()

    async def run(self) -> None:
        """Serves each generator, and waits for one that takes another's place."""
        served: set[int] = set()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_pins())
            while True:
                for index in await self._changed.until(lambda: self._peers.generators.keys() - served):
                    served.add(index)
                    tasks.create_task(self._serve_for_life(index))

    async def rewire(self, peers: Peers) -> None:
        self._peers = peers
        self._changed.fire()

    def describe(self) -> str:
        loads = [f"generator {index} to load version {version}" for index, version in self._reading.items()]
        return f"waits for {', '.join(loads) or f'version {self._newest + 1}'}"

    async def publish(self, version: int, layout: Layout, pins: EvalPins) -> None:
        self._newest = max(self._newest, version)
        self._layouts[version] = layout
        await self._note(pins)

    async def _follow_pins(self) -> None:
        """Waits for an evaluation to end, or to move to another generator."""
        with suppress(PeerLost):
            while True:
                await self._note(await self._peers.buffer.pins(self._pins.serial))

    async def _note(self, pins: EvalPins) -> None:
        self._pins = max(self._pins, pins, key=lambda each: each.serial)
        self._changed.fire()
        await self._free()

    def _due(self, index: int, held: int) -> list[int]:
        """The version that this generator should load, if there is one."""
        version = self._pins.version if index in self._pins.generators else self._newest
        return [version] if version in self._layouts and version > held else []

    async def _serve_for_life(self, index: int) -> None:
        with suppress(PeerLost):
            await self._serve(index)
        self._reading.pop(index, None)

    async def _serve(self, index: int) -> None:
        """Waits for a step's end, and then for this generator to load. It never waits for another."""
        learner, generator = self._peers.learners[0], self._peers.generators.get(index)
        if generator is None:  # it has been replaced already
            return
        device, meeting = await generator.device(), await learner.rendezvous()
        group = Collective(meeting.host, meeting.port, f"generator-{index}", device.workers)
        transport = self._spec.transport
        if transport == "auto":
            transport = choose_transport(await learner.device(), device)

        version = await generator.version()
        await self._note(await self._peers.buffer.pins(-1))  # it may have been pinned as it joined
        while True:
            [version] = await self._changed.until(partial(self._due, index, version))
            self._reading[index] = version
            layout = self._layouts[version]
            if transport == "ipc":
                await generator.load(Weights(version, layout, await learner.share(version)))
            elif transport == "collective":
                await gather_or_cancel(
                    learner.send(version, group), generator.load(Weights(version, layout, group))
                )
            else:
                await generator.fetch_and_load(version, layout)
            del self._reading[index]
            await self._free()

    async def _free(self) -> None:
        """A snapshot goes when there is a newer one, and no reader or evaluation needs it."""
        unused = list(self._layouts.keys() - {self._newest, self._pins.version, *self._reading.values()})
        for version in unused:
            del self._layouts[version]
        if unused:
            await self._peers.learners[0].free(unused)
