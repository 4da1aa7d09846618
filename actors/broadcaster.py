"""The broadcaster: it tells each generator which version to load, and from where. It touches no tensor."""

import asyncio
from contextlib import suppress
from functools import partial

from asyncrl.actors.base import Actor
from asyncrl.actors.peers import GeneratorPeer, PeerLost
from asyncrl.scheduling.evaluation import EvalPins
from asyncrl.scheduling.relay import RelayPlan
from asyncrl.scheduling.versions import VersionTracker
from asyncrl.utils.tasks import gather_or_cancel
from asyncrl.weights import Address, Layout, Sources, Weights
from asyncrl.weights.transport import Transport


class BroadcasterActor(Actor):
    def __init__(self, transport: Transport) -> None:
        super().__init__()
        self._transport = transport
        self._versions = VersionTracker()
        self._relay = RelayPlan()
        self._shards: list[Address] = []
        self._engines: dict[int, Address] = {}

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
        if self._uses_tcp(layout) and not self._shards:
            ranks = self._peers.learners[: layout.shards]
            self._shards = await gather_or_cancel(*(rank.address() for rank in ranks))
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
        with suppress(PeerLost):
            version = await generator.version()
            await self._pin(await self._peers.buffer.pins(-1))  # it may have been pinned as it joined
            while True:
                version = await self._changed.until(partial(self._versions.begin_load, index, version))
                await self._send(index, generator, version)
                self._versions.end_load(index)
                await self._free()
        self._versions.end_load(index)
        self._relay.remove(index)

    async def _send(self, index: int, generator: GeneratorPeer, version: int) -> None:
        layout, sources = self._versions.layouts[version], None
        if self._transport == "ipc":
            await generator.load(Weights(version, layout, await self._peers.learners[0].share(version)))
            return
        if self._uses_tcp(layout):
            if index not in self._engines:
                self._engines[index] = await generator.address()
            others = self._relay.begin(index, self._engines[index].host, version)
            sources = Sources(self._shards, [self._engines[each] for each in others])
        is_source = sources is not None and len(self._peers.generators) > 1
        await generator.fetch_and_load(version, layout, sources, is_source)

    def _uses_tcp(self, layout: Layout) -> bool:
        return self._transport == "tcp" and bool(layout.buckets)

    async def _free(self) -> None:
        if unused := self._versions.take_unused():
            await gather_or_cancel(*(rank.free(unused) for rank in self._peers.learners))
