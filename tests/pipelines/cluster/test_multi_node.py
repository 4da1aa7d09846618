"""Clusters from `ray start`, in network namespaces that reach nothing but each other."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.helpers.commands import make_project
from tests.helpers.runs import audit, read

HEAD, WORKER = "10.77.0.1", "10.77.0.2"
DASHBOARD = "http://127.0.0.1:8265"
CAPTURED = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        sys.platform != "linux" or os.geteuid() != 0, reason="making network namespaces needs root"
    ),
]


def ip(*words):
    subprocess.run(["ip", *words], check=True)


def end(process):
    with suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class Cluster:
    def __init__(self, cleanup):
        self.cleanup = cleanup
        self.spaces = {HEAD: f"asyncrl-head-{os.getpid()}", WORKER: f"asyncrl-worker-{os.getpid()}"}
        self.home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # with it, Ray asks no metadata service
        self.env = os.environ | {
            "HOME": str(self.home),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(Path.cwd()),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "only-for-this-test",
        }
        for space in self.spaces.values():
            ip("netns", "add", space)
            cleanup.callback(ip, "netns", "delete", space)
        head, worker = self.spaces.values()
        ip("-n", head, "link", "add", "wire", "type", "veth", "peer", "wire", "netns", worker)
        for address, space in self.spaces.items():
            ip("-n", space, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", space, "link", "set", link, "up")

    def start(self, node, *command, **options):
        process = psutil.Popen(["ip", "netns", "exec", self.spaces[node], *command], env=self.env, **options)
        self.cleanup.callback(end, process)
        return process

    def start_ray(self, node, *flags):
        self.start(node, "ray", "start", "--block", "--node-ip-address", node, "--num-cpus", "1", *flags)

    def start_head(self, *flags):
        self.start_ray(HEAD, "--head", "--temp-dir", self.home / "ray", *flags)
        while not list(self.home.glob("ray/session_latest/sockets/raylet*")):
            time.sleep(0.2)

    def job(self, verb, *words, cwd=None):
        process = self.start(HEAD, "ray", "job", verb, "--address", DASHBOARD, *words, cwd=cwd, **CAPTURED)
        said, _ = process.communicate()
        return process.returncode, said


@pytest.fixture
def cluster():
    with ExitStack() as cleanup:
        yield Cluster(cleanup)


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
    assert "Replacing generator" in said

    audit(tmp_path)
    groups = read(tmp_path, "groups")
    assert [line["outcome"] for line in groups] == ["trained"] * 60
    assert {line["generator"] for line in groups[:10]} == {0, 1}


def test_a_submitted_job_is_stopped_and_resumes_and_keeps_nothing_in_rays_copy(cluster, tiny, tmp_path):
    """It needs ray[default], which `make test-slow` installs."""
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
    assert cluster.job("stop", "first")[0] == 0
    before = read(out, "metrics")

    code, said = submit(*train, "--out", out, "--steps", str(len(before) + 2))
    assert code == 0, said
    after = read(out, "metrics")
    assert after[:2] == before[:2]
    assert len(after) == len(before) + 2
    assert after[-1]["reward/length"] > 0
    audit(out)
