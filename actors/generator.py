"""The generator: it owns an engine, the episodes in flight, and the version that it has loaded."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, cast

from asyncrl.actors.address import node_address
from asyncrl.actors.base import describe_path
from asyncrl.actors.engine_base import EngineActor
from asyncrl.actors.model_client import ModelClient
from asyncrl.actors.peers import PeerLost, Peers
from asyncrl.actors.router import Router
from asyncrl.actors.weight_receiver import WeightReceiver
from asyncrl.engines import Engine, EngineSettings
from asyncrl.rollout.endpoint import Endpoints
from asyncrl.rollout.group import GroupRollout, RolloutContext
from asyncrl.utils.queues import Depths, Queue
from asyncrl.utils.tasks import gather_or_cancel
from asyncrl.weights import Address, Layout, Sources, Weights

MAX_THREADS = 4096  # made as needed: every episode may be waiting in `asyncio.to_thread`


class GeneratorActor(EngineActor):
    def __init__(self, settings: EngineSettings, index: int, envs: Mapping[str, Any]) -> None:
        """`envs` has the environment of each source and evaluation."""
        super().__init__(settings)
        self._index, self._envs = index, envs
        self._rollouts: dict[int, GroupRollout] = {}
        self._failures = Queue[Exception](1)

    async def start(self, peers: Peers) -> str | None:
        await super().start(peers)
        self._router, self._models = Router(peers), ModelClient(peers)
        self._endpoints = Endpoints()
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(MAX_THREADS))
        if self._settings.sleeps:
            await peers.learners[0].wait_until_offloaded()
        await self._build()
        gpus = self._engine.workers if self._settings.receives_on_gpu else 0
        self._receiver = WeightReceiver(peers.learners, gpus)
        why_plain = getattr(self._engine, "why_plain", None)
        return describe_path("engine", why_plain) if why_plain and not self._index else None

    async def run(self) -> None:
        loops = self._engine.run(), self._router.run(), self._endpoints.run()
        with self._models.serving():
            await gather_or_cancel(*loops, self._take_leases(), self._await_failure())

    async def close(self) -> None:
        for rollout in self._rollouts.values():
            rollout.cancel()
        if hasattr(self, "_receiver"):
            self._receiver.close()
        try:
            for env in {id(env): env for env in self._envs.values()}.values():  # tasks may share one
                if aclose := getattr(env, "aclose", None):
                    await aclose()
        finally:
            await super().close()

    async def rewire(self, peers: Peers) -> None:
        self._router.rewire(peers)
        self._models.rewire(peers)

    def describe(self) -> str:
        if not hasattr(self, "_engine"):
            return "is loading its engine"
        waits = f"the episodes of {len(self._rollouts)} groups" if self._rollouts else "a lease"
        queues = self._router.describe() + self._models.describe()
        return f"holds version {self._engine.version} and waits for {waits}; {queues}"

    async def depths(self) -> Depths:
        return {"outbox": self._router.depth}

    async def running_leases(self) -> list[int]:
        """The leases whose episodes are still running here."""
        return list(self._rollouts)

    async def check_work(self, interval: float, limit: float) -> str | None:
        receiving = self._receiver.why_frozen(interval, limit) if hasattr(self, "_receiver") else None
        return await super().check_work(interval, limit) or receiving

    async def address(self) -> Address:
        """Where other engines read the version that this one is receiving, or has received."""
        return self._receiver.serve(node_address())

    async def version(self) -> int:
        return self._engine.version

    async def load(self, weights: Weights) -> None:
        """It waits for the engine alone, never for room in a queue."""
        async with self._own_failure(f"could not load version {weights.version}"):
            if self._settings.sleeps:
                await self.move(onto_gpu=True)
            paused = await self._watched.load_weights(weights)
        self._changed.fire()
        await self._peers.buffer.announce(self._index, weights.version, paused)

    async def sleep_at(self, version: int) -> None:
        """Waits for this version first, since loading it would wake the engine. The next one does that."""
        await self._changed.until(lambda: self._engine.version >= version)
        async with self._own_failure("could not sleep"):
            await self.move(onto_gpu=False)

    async def fetch_and_load(self, version: int, layout: Layout, sources: Sources | None, keep: bool) -> None:
        """Sampling goes on until all is here. With `keep`, other engines can still read it afterwards."""
        async with self._own_failure(f"could not receive version {version}"):
            weights = await self._receiver.receive(version, layout, sources)
        await self.load(weights)
        if not keep:
            self._receiver.drop(version)

    @asynccontextmanager
    async def _own_failure(self, what: str) -> AsyncIterator[None]:
        """Makes an error inside fail this actor, and not its caller."""
        try:
            yield
        except Exception as error:
            await self._failures.put([error])
            raise PeerLost(what) from error

    async def _await_failure(self) -> None:
        raise (await self._failures.take(1))[0]

    async def _take_leases(self) -> None:
        """Waits for a lease. A step's end, a lost group or new weights make room for one."""
        spec = self._settings.spec
        context = RolloutContext.of(spec, cast(Engine, self._watched), self._endpoints)
        await self._peers.buffer.announce(self._index, self._engine.version, 0.0)
        async with asyncio.TaskGroup() as groups:
            while True:
                grant = await self._peers.buffer.lease(self._index)
                for lease in grant.leases:
                    env, transcribe = self._envs[lease.source], grant.transcribe.get(lease.id)
                    self._rollouts[lease.id] = GroupRollout(lease, env, context, transcribe)
                    groups.create_task(self._deliver(lease.id))
                for lease_id in self._rollouts.keys() & grant.cancelled:
                    self._rollouts[lease_id].cancel()

    async def _deliver(self, lease_id: int) -> None:
        result, group = await self._rollouts[lease_id].result()
        del self._rollouts[lease_id]
        await self._router.send(result, group)
