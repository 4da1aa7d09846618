"""Connects to the user's Ray cluster, or starts a private one."""

import asyncio
import ipaddress
import logging
import os
import secrets
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from asyncrl.actors import Broadcaster, Buffer, Learner, remote
from asyncrl.errors import ConfigError, require
from asyncrl.pipelines.cluster import reaper
from asyncrl.pipelines.cluster.host import ActorSpec
from asyncrl.pipelines.cluster.loopback import LOOPBACK_ONLY
from asyncrl.pipelines.cluster.placement import Hardware
from asyncrl.pipelines.cluster.ray_compat import find_process, start_private_ray
from asyncrl.utils import processes, signals

# For every process of an embedded Ray.
_EMBEDDED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes 127.0.0.1 the node's address
    "RAY_USAGE_STATS_ENABLED": "0",
    "SPT_NOENV": "1",  # or setting a process's title would wipe the reaper's mark
    **LOOPBACK_ONLY,
}


@contextmanager
def connect(address: str | None = None) -> Iterator[bool]:
    """Use the Ray that this process has joined, or the one at `address` or RAY_ADDRESS, or start one.

    It yields whether more nodes could join.
    """
    if ray.is_initialized():
        yield not ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback
        return
    address = address or os.environ.get("RAY_ADDRESS")
    with ExitStack() as stack:
        if address and address != "local":
            stack.callback(ray.shutdown)
            try:
                ray.init(address, logging_level=logging.WARNING)
            except (ConnectionError, ValueError) as error:
                message = f"cannot reach a Ray cluster at {address}: {error}"
                raise ConfigError(message.splitlines()[0]) from error
        else:
            mark = secrets.token_hex(16)
            command = [sys.executable, "-P", reaper.__file__, mark]
            with signals.blocked_in_children():
                stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
                stack.callback(ray.shutdown)
                with _environment(_EMBEDDED | {reaper.MARK: mark}):
                    start_private_ray()
        yield address not in (None, "", "local")


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = os.environ.copy()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


class RayHost:
    def __init__(self, learner_group: Any = None) -> None:
        self._learner_group = learner_group

    def spawn(self, spec: ActorSpec) -> Any:
        where: Any = "DEFAULT"
        # On the driver's node: the buffer reads its files, and neither should be lost with an engine's node.
        if isinstance(spec.node, Buffer | Broadcaster):
            where = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        elif isinstance(spec.node, Learner) and self._learner_group:
            where = PlacementGroupSchedulingStrategy(self._learner_group)
        return remote.spawn(
            spec.kind, spec.arguments, gpus=spec.gpus, where=where, has_children=spec.replaceable
        )

    def kill(self, actor: Any) -> None:
        remote.kill(actor)

    async def is_stopped(self, actor: Any) -> bool:
        return bool(await _on_its_process(actor, processes.is_stopped))

    async def kill_processes(self, actor: Any) -> None:
        await _on_its_process(actor, processes.kill_with_descendants)


async def _on_its_process(actor: Any, function: Callable[[psutil.Process], Any]) -> Any:
    """Calls the function from another process on the actor's node, if the actor has a process."""
    if not (found := await asyncio.to_thread(find_process, actor._handle)):
        return None
    node, pid = found
    if node == ray.get_runtime_context().get_node_id():  # a task would have to start a worker
        return function(psutil.Process(pid))
    where = NodeAffinitySchedulingStrategy(node, soft=False)
    task = ray.remote(lambda: function(psutil.Process(pid)))
    return await task.options(num_cpus=0, scheduling_strategy=where).remote()


@contextmanager
def host(learner_gpus: int, seconds: float) -> Iterator[RayHost]:
    """Reserves the learner's GPUs on as few nodes as possible, before an engine can take one of them."""
    if not learner_gpus:
        yield RayHost()
        return
    group = ray.util.placement_group([{"GPU": 1}] * learner_gpus, strategy="PACK")
    try:
        fault = f"other jobs hold the GPUs: {learner_gpus} did not come free in {seconds:g} s"
        require(group.wait(seconds), fault)
        yield RayHost(group)
    finally:
        ray.util.remove_placement_group(group)


def survey() -> Hardware:
    """Returns the cluster's hardware, assuming that its GPUs are all alike."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    node_gpus = tuple(int(node.get("GPU", 0)) for node in nodes)
    gpus = sum(node_gpus)
    cores = min(int(node.get("CPU", 1)) or 1 for node in nodes if not gpus or node.get("GPU"))
    if not gpus:
        return Hardware(cores=cores)
    free = ray.get(ray.remote(_free_gpu_bytes).options(num_cpus=0, num_gpus=0.01).remote())
    return Hardware(cores=cores, gpus=gpus, gpu_bytes=free, gpus_per_node=max(node_gpus), node_gpus=node_gpus)


def _free_gpu_bytes() -> int:
    """Asks nvidia-smi, since importing torch would take seconds."""
    query = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output([*query, f"--id={ray.get_gpu_ids()[0]}"])) << 20
