"""The generator: it owns an engine, the episodes in flight, and the version that it has loaded."""

import asyncio
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import NamedTemporaryFile, TemporaryFile
from typing import IO, Any, ClassVar

from asyncrl.actors.base import Actor, Cargo, Node, PeerLost, Peers, Port, calm_the_collector, together
from asyncrl.actors.outlet import Outlet
from asyncrl.engines import EngineFactory, EngineSettings, build_engine
from asyncrl.envs import Env, Rollout
from asyncrl.errors import require, require_choice, require_count, require_positive
from asyncrl.queues import Queue
from asyncrl.rollout import GroupRollout
from asyncrl.usercode import is_async
from asyncrl.weights import Device, Layout, Spool, Weights

# Options on which the learner's logprobs and the weight updates depend.
_RESERVED = ("model", "dtype", "generation_config", "logprobs_mode", "worker_extension_cls")


class Generator(Node, frozen=True, eq=False):
    """Rolls leases out in `env`. See docs/reference.md for the settings of every node."""

    takes: ClassVar[Cargo] = "leases"
    gives: ClassVar[Cargo] = "groups"

    model: str
    env: Env | Rollout
    replicas: int | None = None
    engine: str | EngineFactory = "auto"
    timeout: float = 1800.0
    options: dict[str, Any] = {}  # noqa: RUF012
    template_options: dict[str, Any] = {}  # noqa: RUF012

    def __post_init__(self) -> None:
        require_count(1, replicas=self.replicas)
        require_positive(timeout=self.timeout)
        if not callable(self.engine):
            require_choice(("auto", "vllm", "transformers"), engine=self.engine)
        require(not isinstance(self.env, type), f"env must be an instance, not the class {self.env!r}")
        require(is_async(_rollout(self.env)), "env must be, or have, `async def rollout(row, policy)`")
        for name in _RESERVED:
            require(name not in self.options, f"asyncrl sets the engine option {name!r} itself")

    @property
    def weights(self) -> Port:
        return Port(self, "weights", inward=True)


def _rollout(env: Any) -> Rollout:
    rollout: Rollout = getattr(env, "rollout", env)
    return rollout


@contextmanager
def _spool_file() -> Iterator[tuple[IO[bytes], str]]:
    """A file that other processes can open. On Linux it has no name, so a kill cannot leave it behind."""
    linux = sys.platform == "linux"
    with TemporaryFile() if linux else NamedTemporaryFile() as file:
        yield file, f"/proc/{os.getpid()}/fd/{file.fileno()}" if linux else file.name


class GeneratorActor(Actor):
    def __init__(self, index: int, spec: Generator, settings: EngineSettings) -> None:
        self._index = index
        self._spec = spec
        self._settings = settings
        self._rollouts: dict[int, GroupRollout] = {}
        self._failures = Queue[Exception](1)

    async def start(self, peers: Peers) -> None:
        await super().start(peers)
        self._outlet = Outlet(peers)
        self._engine = await asyncio.to_thread(build_engine, self._spec.engine, self._settings)
        calm_the_collector()

    async def run(self) -> None:
        await together(self._engine.run(), self._outlet.run(), self._take_leases(), self._await_failure())

    async def close(self) -> None:
        if hasattr(self, "_engine"):
            await asyncio.to_thread(self._engine.close)

    async def rewire(self, peers: Peers) -> None:
        self._outlet.rewire(peers)

    def describe(self) -> str:
        if not hasattr(self, "_engine"):
            return "is loading its engine"
        waits = f"the episodes of {len(self._rollouts)} groups" if self._rollouts else "a lease"
        return f"holds version {self._engine.version} and waits for {waits}; {self._outlet.describe()}"

    async def in_hand(self) -> list[int]:
        """The leases whose episodes are still running here."""
        return list(self._rollouts)

    async def device(self) -> Device:
        return self._engine.device

    async def load(self, weights: Weights) -> None:
        """It waits for the engine alone, never for room in a queue."""
        try:
            paused = await self._engine.load_weights(weights)
        except Exception as error:  # it is this actor's failure, not its caller's
            await self._failures.put([error])
            raise PeerLost(f"could not load version {weights.version}") from error
        await self._peers.buffer.announce(self._index, weights.version, paused)

    async def fetch_and_load(self, version: int, layout: Layout) -> None:
        """Take a bucket at a time from the object store. Sampling goes on until all are here."""
        with _spool_file() as (spool, path):
            for number in range(len(layout.buckets)):
                bucket = await self._peers.learners[0].bucket(version, number)
                await asyncio.to_thread(spool.write, bucket.data)
            await asyncio.to_thread(spool.flush)
            await self.load(Weights(version, layout, Spool(path)))

    async def _await_failure(self) -> None:
        raise (await self._failures.take(1))[0]

    async def _take_leases(self) -> None:
        """Waits for a lease. A step's end, a lost group or new weights make room for one."""
        rollout = _rollout(self._spec.env)
        async with asyncio.TaskGroup() as groups:
            while True:
                grant = await self._peers.buffer.lease(self._index)
                for lease in grant.leases:
                    self._rollouts[lease.id] = GroupRollout(lease, self._engine, rollout, self._spec.timeout)
                    groups.create_task(self._deliver(lease.id))
                for lease_id in self._rollouts.keys() & grant.cancelled:
                    self._rollouts[lease_id].cancel()

    async def _deliver(self, lease_id: int) -> None:
        parcel, group = await self._rollouts[lease_id].result()
        del self._rollouts[lease_id]
        await self._outlet.send(parcel, group)
