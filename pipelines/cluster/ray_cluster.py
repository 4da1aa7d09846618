"""Connects to the user's Ray cluster, or starts a private one."""

import asyncio
import ipaddress
import logging
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from asyncrl.actors import Broadcaster, Buffer, Generator, Learner, remote
from asyncrl.config.node import Node
from asyncrl.errors import ConfigError, require
from asyncrl.pipelines.cluster import nodes, reaper
from asyncrl.pipelines.cluster.host import ActorSpec
from asyncrl.pipelines.cluster.loopback import LOOPBACK_ONLY
from asyncrl.pipelines.cluster.placement import Hardware, Share
from asyncrl.pipelines.cluster.ray_compat import find_node, find_process, start_private_ray
from asyncrl.utils import processes, signals

_QUIET_SECONDS = 10  # of waiting for GPUs, before the user is told
_TOKEN_ADVICE = (
    "needs a token that this process lacks: set RAY_AUTH_TOKEN to what `ray get-auth-token` prints on its "
    "head node, and RAY_AUTH_MODE as it is set there"
)

# For every process of an embedded Ray.
_EMBEDDED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes 127.0.0.1 the node's address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",  # nothing reads them, and each actor would spend time on them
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
            except ray.exceptions.AuthenticationError as error:
                raise ConfigError(f"the Ray cluster at {address} {_TOKEN_ADVICE}") from error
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
    def __init__(
        self, learner_group: Any = None, own_groups: Mapping[Node, Any] = {}, shared_group: Any = None
    ) -> None:
        self._learner_group, self._own_groups, self._shared_group = learner_group, own_groups, shared_group
        self._not_spot = nodes.not_spot()
        self._colocated_learner: Any = None

    def spawn(self, spec: ActorSpec) -> Any:
        where: Any = "DEFAULT"
        labels = {}
        group = self._learner_group if isinstance(spec.node, Learner) else self._own_groups.get(spec.node)
        # On the driver's node: the buffer reads its files, and neither should be lost with an engine's node.
        if isinstance(spec.node, Buffer | Broadcaster):
            where = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        elif group:
            where = PlacementGroupSchedulingStrategy(group)
        elif spec.shared_gpu is not None:
            where = PlacementGroupSchedulingStrategy(self._shared_group, spec.shared_gpu)
        elif not isinstance(spec.node, Generator) and not (spec.gpus and spec.replaceable):
            labels = self._not_spot
        elif self._colocated_learner and (node := find_node(self._colocated_learner._handle)):
            where = NodeAffinitySchedulingStrategy(node, soft=False)  # not on a GPU that has joined since
        actor = remote.spawn(
            spec.kind,
            spec.arguments,
            gpus=spec.gpus,
            where=where,
            has_children=spec.replaceable,
            labels=labels,
        )
        if isinstance(spec.node, Learner) and 0 < spec.gpus < 1:
            self._colocated_learner = actor
        return actor

    def kill(self, actor: Any) -> None:
        remote.kill(actor)

    async def is_stopped(self, actor: Any) -> bool:
        return bool(await _on_its_process(actor, processes.is_stopped))

    async def lost_node(self, actor: Any) -> str | None:
        node = await asyncio.to_thread(find_node, actor._handle)
        return node and await nodes.name_if_lost(node)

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
def host(
    learner_gpus: int,
    seconds: float,
    shares: Mapping[Any, Share] = {},
    warn: Callable[[str], None] | None = None,
) -> Iterator[RayHost]:
    """Reserves the learner's GPUs, on as few nodes as possible, and the `shares`, before an engine can."""
    with ExitStack() as stack:

        def reserve(bundles: list[int], who: str) -> Any:
            group = stack.enter_context(nodes.reserved(bundles))
            deadline = time.monotonic() + seconds
            if not group.wait(min(seconds, _QUIET_SECONDS)) and warn:
                warn(f"waiting up to {seconds:g} s: {_why_not_free(sum(bundles), who)}")
            is_ready = group.wait(max(0.1, deadline - time.monotonic()))
            require(is_ready, f"waited {seconds:g} s: {_why_not_free(sum(bundles), who)}")
            return group

        learner = reserve([1] * learner_gpus, "the learner") if learner_gpus else None
        groups: dict[Node, Any] = {
            node: reserve([int(share.gpus)] * node.replicas, node.label)
            for node, share in shares.items()
            if share.gpus >= 1
        }
        shared = {index for share in shares.values() for index in share.shared_gpus} - {None}
        shared_group = reserve([1] * len(shared), "what has a fraction of a GPU") if shared else None
        yield RayHost(learner, groups, shared_group)


def _why_not_free(gpus: int, who: str) -> str:
    needs = f"{who} needs {gpus} GPU{'s' * (gpus > 1)}"
    if nodes.not_spot() and (lasting := nodes.count_gpus(with_spot=False)) < min(gpus, nodes.count_gpus()):
        return f"{needs} on nodes that are not labelled spot, and those have {lasting}"
    return f"{needs}, which other jobs hold or no node has"


def survey() -> Hardware:
    """Returns the cluster's hardware, assuming that its GPUs are all alike."""
    found = [node for node in ray.nodes() if node["Alive"]]
    alive = [node["Resources"] for node in found]
    node_gpus = tuple(int(node.get("GPU", 0)) for node in alive)
    gpus = sum(node_gpus)
    cores = min(int(node.get("CPU", 1)) or 1 for node in alive if not gpus or node.get("GPU"))
    if not gpus:
        return Hardware(cores=cores)
    spot = tuple(count for node, count in zip(found, node_gpus, strict=True) if nodes.is_avoided(node))
    free = ray.get(ray.remote(_free_gpu_bytes).options(num_cpus=0, num_gpus=0.01).remote())
    return Hardware(cores, gpus, free, max(node_gpus), node_gpus, spot)


def _free_gpu_bytes() -> int:
    """Asks nvidia-smi, since importing torch would take seconds."""
    query = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output([*query, f"--id={ray.get_gpu_ids()[0]}"])) << 20
