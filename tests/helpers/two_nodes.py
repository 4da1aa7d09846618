"""Run by test_multi_node.py inside the head's network namespace. The GPUs are only Ray's bookkeeping."""

import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import ray

from asyncrl.models.hub import ModelShape
from asyncrl.pipelines import preflight
from asyncrl.pipelines.cluster import ray_cluster
from asyncrl.pipelines.cluster.placement import Hardware
from asyncrl.testing.fakes import ScriptedEngine
from tests.helpers.runs import pipeline

out, address, worker = Path(sys.argv[1]), sys.argv[2], sys.argv[3]

preflight.check_model = lambda graph: ModelShape(2, 64, 128, 32, 320, 10**5)
ray_cluster.survey = lambda: Hardware(1, int(ray.cluster_resources().get("GPU", 0)), 80 << 30)


def seconds(prompt):
    """The worker's engine holds on to a row, so that the run cannot end without noticing the cut."""
    if int(prompt[4:]) >= 10 and ray.util.get_node_ip_address() != address.partition(":")[0]:
        (out / "held").touch()
        return 1000
    return 0.1


def cut_the_link():
    while not (out / "held").exists():
        time.sleep(0.1)
    subprocess.run(["ip", "-n", worker, "link", "set", "wire", "down"], check=True)


threading.Thread(target=cut_the_link, daemon=True).start()
generators = {"engine": partial(ScriptedEngine, seconds=seconds), "replicas": 2}
graph = pipeline(60, generator=generators, learner={"ranks": 2}, step_seconds=0.1)
graph.run(out=out, address=address, node_timeout=120, max_restarts=0, stall_timeout=150)
