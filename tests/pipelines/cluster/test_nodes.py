"""Nodes that join and leave a real Ray, on loopback."""

import math
import os
import re
from unittest import mock

import pytest
import ray

from asyncrl import ConfigError, Sampling
from asyncrl.actors import Map, Model
from asyncrl.pipelines.cluster import nodes, ray_cluster
from asyncrl.testing.fakes import ScriptedEngine, ScriptedTrainer
from tests.helpers.cluster import local_cluster, small_gpus
from tests.helpers.elastic_run import Watched
from tests.helpers.runs import audit, pipeline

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


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [1, 2])
def test_fractions_share_one_gpu_and_a_killed_model_is_replaced_there(add_node, tiny, tmp_path, gpus):
    def note(who):
        (tmp_path / f"{who}-{os.environ['CUDA_VISIBLE_DEVICES']}-{os.getpid()}").touch()

    class DiesOnce(ScriptedEngine):
        def __init__(self, settings):
            super().__init__(settings)
            note("judge")

        async def sample(self, request):
            if len(list(tmp_path.glob("judge-*"))) == 1:
                os.kill(os.getpid(), 9)
            return await super().sample(request)

    judge = Model("judge", gpus=0.2, engine=DiesOnce, sampling=Sampling(max_new_tokens=3))

    async def stage(group):
        note("stage")
        with pytest.raises(ValueError, match=r"^the Model judge: token 999 is outside its vocabulary"):
            await judge.score([1, 999])
        return group.scored([int((await judge.chat(each.text)).text) for each in group.trajectories])

    def trainer(settings):
        note("learner")
        return ScriptedTrainer(settings)

    add_node(gpus)
    fakes = {"generator": {"engine": "transformers", "replicas": 1}, "learner": {"trainer": trainer}}
    graph = pipeline(4, Map(stage, gpus=0.1), model=tiny(), transport="object_store", retries=0, **fakes)
    graph.add(judge)
    with small_gpus():
        result = graph.run(out=tmp_path / "run")
    assert [line["groups_trained"] for line in result.metrics] == [2, 4]
    seen = [path.name.split("-")[:2] for path in sorted(tmp_path.glob("*-*"))]
    [(_, first), (_, second), (_, learner), (_, own)] = seen
    assert first == second == own
    assert (learner == own) == (gpus == 1)
