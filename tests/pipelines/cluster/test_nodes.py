"""Nodes that join and leave a real Ray, on loopback."""

import math
import os
import re
from unittest import mock

import pytest
import ray

from asyncrl import ConfigError
from asyncrl.pipelines.cluster import nodes, ray_cluster
from asyncrl.testing.fakes import ScriptedEngine, ScriptedTrainer
from tests.helpers.cluster import local_cluster
from tests.helpers.elastic_run import Watched
from tests.helpers.runs import audit

SPOT = {"labels": {nodes.MARKET_TYPE: "spot"}}


@pytest.fixture
def add_node():
    only_numbers = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "4,5"}
    with mock.patch("tests.helpers.cluster.CARDS", 0), local_cluster(**only_numbers) as cluster:
        yield cluster.add_node


@pytest.mark.slow
def test_engines_follow_spot_nodes_and_the_learner_avoids_them(add_node, tmp_path):
    def trainer(settings):
        assert ray.get_runtime_context().get_node_labels().get("ray.io/market-type") != "spot"
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "4"
        return ScriptedTrainer(settings, seconds=0.1)

    def engine(settings):
        node = ray.get_runtime_context().get_node_id()
        (tmp_path / f"gpu-{os.environ['CUDA_VISIBLE_DEVICES']}-of-{node}").touch()
        return ScriptedEngine(settings, seconds=lambda _: 0.1)

    def script():
        run.until_engines(1)
        add_node(2, **SPOT)
        run.until_engines(3)
        remove_first()
        run.until_engines(2)
        run.until(lambda: run.warnings)

    remove_first = add_node(1, **SPOT)
    with pytest.raises(
        ConfigError, match="needs 1 GPU on nodes that are not labelled spot, and those have 0"
    ):
        ray_cluster.host(1, 0.1).__enter__()
    add_node(1)
    nodes.wait_for_gpus([1], [1], seen=1, deadline=math.inf)  # a node has joined since the caller looked
    run = Watched(tmp_path / "run")
    run.run(script, {"max_replicas": 4, "engine": engine}, {"ranks": 1, "trainer": trainer})
    audit(run.out)
    assert sorted(path.name.split("-")[1] for path in tmp_path.glob("gpu-*")) == ["4", "4", "5"]
    [warning] = run.warnings
    assert re.fullmatch(
        r"the node \S+ \(\w+\) was lost, with generator\[\d\]; the run has 2 of 4 engines", warning
    )
