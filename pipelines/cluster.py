"""Reaching Ray: a quiet one of our own, or the user's."""

import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

import ray
from ray._private import ray_constants
from ray._private.node import Node

from asyncrl.errors import ConfigError
from asyncrl.pipelines.placement import Hardware

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

# For every process of an embedded Ray.
_ON_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes 127.0.0.1 the node's address
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "VLLM_HOST_IP": "127.0.0.1",
}


@contextmanager
def connect(address: str | None = None) -> Iterator[None]:
    """Use the Ray that this process has joined, or the one at `address` or RAY_ADDRESS, or start one."""
    if ray.is_initialized():
        yield
        return
    address = address or os.environ.get("RAY_ADDRESS")
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        if address and address != "local":
            try:
                ray.init(address, logging_level=logging.WARNING)
            except (ConnectionError, ValueError) as error:
                raise ConfigError(
                    f"cannot reach a Ray cluster at {address}: {error}".splitlines()[0]
                ) from error
        else:
            with (
                mock.patch.dict(os.environ, _ON_LOOPBACK),
                mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # read when Ray was imported
                # Ray's API server asks cloud metadata addresses where it is, whatever the settings say.
                mock.patch.object(Node, "start_api_server"),
            ):
                ray.init("local", include_dashboard=False, logging_level=logging.WARNING)
        yield


def survey() -> Hardware:
    """What the cluster has. Its GPUs are taken to be alike."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cores = min(int(node.get("CPU", 1)) or 1 for node in nodes if not gpus or node.get("GPU"))
    if not gpus:
        return Hardware(cores=cores)
    free = ray.get(ray.remote(_free_gpu_bytes).options(num_cpus=0, num_gpus=0.01).remote())
    return Hardware(cores=cores, gpus=gpus, gpu_bytes=free)


def _free_gpu_bytes() -> int:
    """By nvidia-smi, since importing torch to ask would cost seconds."""
    query = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    answer = subprocess.run(
        [*query, f"--id={ray.get_gpu_ids()[0]}"], capture_output=True, text=True, check=True
    )
    return int(answer.stdout) << 20
