"""Run by test_multi_node.py on a head with one GPU, whose autoscaler may add more."""

import sys
from pathlib import Path

import ray

from asyncrl.pipelines.cluster import nodes
from tests.helpers.elastic_run import Watched


def script():
    run.until_engines(3)
    assert (nodes.count_gpus(), nodes.count_gpus(with_spot=False)) == (5, 2), ray.nodes()


run = Watched(Path(sys.argv[1]))
run.run(script, {"replicas": 1, "max_replicas": 3}, {"ranks": 2}, address=sys.argv[2], node_timeout=120)
assert "needs 3 GPUs, and Ray has 1" in run.warnings[0], run.warnings
