"""The broadcaster: it tells each generator which version to load. No tensor passes through it."""

import asyncio
from contextlib import suppress
from functools import partial

from asyncrl.actors.base import Actor
from asyncrl.actors.peers import GeneratorPeer, PeerLost
from asyncrl.scheduling.evaluation import EvalPins
from asyncrl.scheduling.versions import VersionTracker
from asyncrl.utils.tasks import gather_or_cancel
from asyncrl.weights import Collective, Layout, Weights
from asyncrl.weights.transport import choose_transport


class BroadcasterActor(Actor):
    def __init__(self, transport: str) -> None:
        super().__init__()
        self._transport = transport
        self._versions = VersionTracker()

    async def run(self) -> None:
        """Serves each generator, and waits for replacements."""
        served: set[int] = set()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_pins())
            while True:
                for index in await self._changed.until(lambda: self._peers.generators.keys() - served):
                    served.add(index)
                    tasks.create_task(self._serve(index, self._peers.generators[index]))

    def describe(self) -> str:
        loads = [f"generator {n} to load version {version}" for n, version in self._versions.loading.items()]
        return f"waits for {', '.join(loads) or f'version {self._versions.newest + 1}'}"

    async def publish(self, version: int, layout: Layout, pins: EvalPins) -> None:
        self._versions.publish(version, layout)
        await self._pin(pins)

    async def _follow_pins(self) -> None:
        """Waits for an evaluation to end, or to move to another generator."""
        with suppress(PeerLost):
            while True:
                await self._pin(await self._peers.buffer.pins(self._versions.pins.serial))

    async def _pin(self, pins: EvalPins) -> None:
        self._versions.pin(pins)
        self._changed.fire()
        await self._free()

    async def _serve(self, index: int, generator: GeneratorPeer) -> None:
        """Waits for a step's end, and then for this generator to load. It never waits for another."""
        learner, transport = self._peers.learners[0], self._transport
        with suppress(PeerLost):
            device, meeting = await generator.device(), await learner.rendezvous()
            group = Collective(meeting.host, meeting.port, f"generator-{index}", device.workers)
            if transport == "auto":
                transport = choose_transport(await learner.device(), device)
            version = await generator.version()
            await self._pin(await self._peers.buffer.pins(-1))  # it may have been pinned as it joined
            while True:
                version = await self._changed.until(partial(self._versions.begin_load, index, version))
                layout = self._versions.layouts[version]
                if transport == "ipc":
                    await generator.load(Weights(version, layout, await learner.share(version)))
                elif transport == "collective":
                    weights = Weights(version, layout, group)
                    await gather_or_cancel(learner.send(version, group), generator.load(weights))
                else:
                    await generator.fetch_and_load(version, layout)
                self._versions.end_load(index)
                await self._free()
        self._versions.end_load(index)

    async def _free(self) -> None:
        if unused := self._versions.take_unused():
            await self._peers.learners[0].free(unused)
