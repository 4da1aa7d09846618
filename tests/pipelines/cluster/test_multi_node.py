"""Clusters from `ray start`, in network namespaces that reach nothing but each other."""

import json
import sys
import time
from contextlib import ExitStack
from unittest import mock

import pytest
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider

from tests.helpers.commands import make_project
from tests.helpers.namespaces import CAPTURED, HEAD, WORKER, Namespaces, needs_root
from tests.helpers.paths import EXAMPLES
from tests.helpers.runs import audit, read

pytestmark = [pytest.mark.slow, needs_root]


@pytest.fixture
def cluster():
    with ExitStack() as cleanup:
        yield Namespaces(cleanup)


def test_a_late_node_joins_and_cutting_it_off_does_not_end_the_run(cluster, tmp_path):
    cluster.start_head("--num-gpus", "3", "--include-dashboard=false")
    command = [sys.executable, "tests/helpers/two_nodes.py", tmp_path, f"{HEAD}:6379", cluster.spaces[WORKER]]
    driver = cluster.start(HEAD, *command, **CAPTURED)
    said = ""
    for line in driver.stdout:
        said += line
        if "needs 4 GPUs" in line:
            cluster.start_ray(WORKER, "--address", f"{HEAD}:6379", "--num-gpus", "1")
    assert driver.wait() == 0, said
    assert f"the node {WORKER} (" in said
    assert "Replacing" not in said

    audit(tmp_path)
    groups = read(tmp_path, "groups")
    assert [line["outcome"] for line in groups] == ["trained"] * 60
    assert {line["generator"] for line in groups[:10]} == {0, 1}


def test_the_autoscaler_is_asked_for_the_first_nodes_and_then_for_more_engines(cluster, tmp_path):
    """Ray's fake provider starts its nodes as processes on the head."""

    def kind(market, most):
        resources, labels = (
            {"CPU": 1, "GPU": 1, "object_store_memory": 100 << 20},
            {"ray.io/market-type": market},
        )
        return {
            "resources": resources,
            "labels": labels,
            "node_config": {},
            "min_workers": 0,
            "max_workers": most,
        }

    head = {"resources": {"CPU": 1, "GPU": 1}, "node_config": {}, "max_workers": 0}
    provider = {
        "type": "external",  # since Ray's wheel lacks the defaults of the type "fake_multinode"
        "module": f"{FakeMultiNodeProvider.__module__}.{FakeMultiNodeProvider.__name__}",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
        "head_node_id": FAKE_HEAD_NODE_ID,
    }
    commands = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    config = {
        "cluster_name": "test",
        "max_workers": 8,
        "provider": provider,
        "available_node_types": {
            "ray.head.default": head,
            "lasting": kind("on-demand", 1),
            "cheap": kind("spot", 4),
        },
        "head_node_type": "ray.head.default",
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{when}_commands": [] for when in commands},
        "idle_timeout_minutes": 5,
    }
    (path := tmp_path / "autoscaler.json").write_text(json.dumps(config))
    cluster.env |= {
        "RAY_FAKE_CLUSTER": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_enable_autoscaler_v2": "1",
    }
    own = {"RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID}
    with mock.patch.dict(cluster.env, own):
        cluster.start_head("--num-gpus", "1", "--include-dashboard=false", "--autoscaling-config", path)
    code, said = cluster.call(
        HEAD, sys.executable, "-m", "tests.helpers.autoscaled_run", tmp_path / "run", f"{HEAD}:6379"
    )
    assert code == 0, said
    audit(tmp_path / "run")


@pytest.mark.parametrize(
    "variables",
    [
        {"RAY_AUTH_TOKEN": ""},
        {"RAY_AUTH_TOKEN": "another"},
        {"RAY_AUTH_MODE": "disabled"},
        {"RAY_AUTH_TOKEN": "", "RAY_AUTH_TOKEN_PATH": "missing"},
    ],
)
def test_a_missing_or_wrong_token_gives_one_line(cluster, variables):
    cluster.start_head("--num-gpus", "0", "--include-dashboard=false")
    code = f"""
from asyncrl.pipelines.cluster import ray_cluster
from asyncrl.pipelines.flag_parser import report_plainly
report_plainly()
ray_cluster.connect("{HEAD}:6379").__enter__()"""
    code, said = cluster.call(HEAD, sys.executable, "-c", code, env=cluster.env | variables)
    assert code == 1
    [line] = [each for each in said.splitlines() if " gcs_client.cc:" not in each]  # Ray logs a refusal too
    assert line.startswith(f"error: the Ray cluster at {HEAD}:6379 "), line
    assert "set RAY_AUTH_TOKEN" in line


def test_a_submitted_job_is_stopped_and_resumes_and_keeps_nothing_in_rays_copy(cluster, tiny, tmp_path):
    pytest.importorskip("aiohttp_cors", reason="it needs ray[default], which `make test-slow` installs")
    (project := tmp_path / "project").mkdir()
    out = tmp_path / "run"
    train = ["--", "asyncrl", "train", "--model", tiny(), "--checkpoint-every", "1", *make_project(project)]
    cluster.start_head("--num-gpus", "0")
    while cluster.job("list")[0]:
        time.sleep(1)

    def submit(*words):
        return cluster.job("submit", "--working-dir", ".", *words, cwd=project)

    code, said = submit(*train)
    assert code == 1, said
    assert "which Ray may delete" in said, said

    code, said = submit("--no-wait", "--submission-id", "first", *train, "--out", out, "--epochs", "1000")
    assert code == 0, said
    while not (out / "metrics.jsonl").exists() or len(read(out, "metrics")) < 3:
        assert "failed" not in cluster.job("status", "first")[1], cluster.job("logs", "first")[1]
        time.sleep(3)  # Ray's workers are niced, so constant polling would starve them
    assert cluster.job("stop", "first")[0] == 0
    before = read(out, "metrics")

    recipe = [EXAMPLES / "clusters/ray_job.sh", *train[3:], "--out", out, "--steps", str(len(before) + 2)]
    code, said = cluster.call(HEAD, *recipe, cwd=project, env=cluster.env | {"RAY_AUTH_TOKEN": "another"})
    assert code == 1, said
    assert "token" in said
    code, said = cluster.call(HEAD, *recipe, cwd=project)
    assert code == 0, said
    after = read(out, "metrics")
    assert after[:2] == before[:2]
    assert len(after) == len(before) + 2
    assert after[-1]["reward/length"] > 0
    audit(out)
