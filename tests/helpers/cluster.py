"""A Ray cluster on this machine, with one GPU on each node, for real FSDP ranks and real engines.

With enough cards, each node has its own. With fewer, nodes share a card: NCCL accepts that if each has its
own NCCL_HOSTID, and then goes through sockets. With none, the GPUs are only Ray's bookkeeping, and the
models run on the CPU, over gloo.
"""

import itertools
import os
import subprocess
from contextlib import ExitStack, contextmanager
from unittest import mock

import ray
from msgspec import structs
from ray._private import ray_constants
from ray._private.node import Node
from ray.cluster_utils import Cluster

from asyncrl.pipelines.cluster import ray_cluster
from asyncrl.pipelines.cluster.loopback import LOOPBACK_ONLY
from asyncrl.pipelines.cluster.placement import Placement
from tests.helpers.tiny_models import GPU

CARDS = len(subprocess.check_output(["nvidia-smi", "--list-gpus"]).splitlines()) if GPU else 0
NODE_GPU_BYTES = 10 << 30  # so that five nodes fit on one card
ENVIRONMENT = LOOPBACK_ONLY | {
    "RAY_AUTH_TOKEN": "only-for-this-test",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


class LocalCluster:
    def __init__(self):
        self._cluster, self._gpus = Cluster(), itertools.count()

    def add_node(self, gpus=1, **options):
        """Returns a function that takes the node away without warning."""
        numbers = [next(self._gpus) for _ in range(gpus)]
        own = {}
        if CARDS and numbers:
            first = numbers[0] % CARDS
            own["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(first, first + gpus)))
            own |= {"NCCL_HOSTID": f"node-{numbers[0]}"} if numbers[-1] >= CARDS else {}
        small = {"num_cpus": 0, "include_dashboard": False, "object_store_memory": 100 << 20}
        with mock.patch.dict(os.environ, own):
            node = self._cluster.add_node(num_gpus=gpus, **small | options)
        return lambda: self._cluster.remove_node(node, allow_graceful=False)


@contextmanager
def local_cluster(**environment):
    """Yields a LocalCluster that this process has joined. Its head node has no GPU."""
    with (
        mock.patch.dict(os.environ, ENVIRONMENT | environment),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(Node, "start_api_server"),  # it would ask cloud metadata addresses
        mock.patch.object(Node, "_register_shutdown_hooks"),  # which only the main thread may do
    ):
        cluster = LocalCluster()
        try:
            cluster.add_node(0)
            ray.init(cluster._cluster.address)
            yield cluster
        finally:
            ray.shutdown()
            cluster._cluster.shutdown()


@contextmanager
def small_gpus():
    """Placement sees a part of a card on each node. Without a card, what it places stays on the CPU."""

    def on_cpu(method, **changes):
        own = getattr(Placement, method)
        changes |= {"gpu": False, "threads": 1}
        return mock.patch.object(Placement, method, lambda *given: structs.replace(own(*given), **changes))

    with ExitStack() as patches:
        size = NODE_GPU_BYTES
        patches.enter_context(mock.patch.object(ray_cluster, "_free_gpu_bytes", lambda: size))
        if not GPU:
            patches.enter_context(on_cpu("engine_settings", receives_on_gpu=False, cache_bytes=None))
            patches.enter_context(on_cpu("trainer_settings"))
        yield
