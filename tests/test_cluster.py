"""Two Ray nodes, in network namespaces that are joined to each other and to nothing else."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.rig import audit, read

HEAD, WORKER = "10.77.0.1", "10.77.0.2"


def ip(*words):
    subprocess.run(["ip", *words], check=True)


def end(process):
    with suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="making network namespaces needs root"
)
def test_a_late_node_joins_and_cutting_it_off_does_not_end_the_run(tmp_path):
    spaces = {HEAD: f"asyncrl-head-{os.getpid()}", WORKER: f"asyncrl-worker-{os.getpid()}"}
    with ExitStack() as cleanup:
        home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # with it, Ray asks no metadata service
        env = os.environ | {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": str(Path.cwd())}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "only-for-this-test"}

        def start(node, *command, **options):
            process = psutil.Popen(["ip", "netns", "exec", spaces[node], *command], env=env, **options)
            cleanup.callback(end, process)
            return process

        def start_ray(node, *flags):
            ray = Path(sys.executable).with_name("ray")
            start(node, ray, "start", "--block", "--node-ip-address", node, "--num-cpus", "1", *flags)

        for space in spaces.values():
            ip("netns", "add", space)
            cleanup.callback(ip, "netns", "delete", space)
        ip("-n", spaces[HEAD], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", spaces[WORKER])
        for address, space in spaces.items():
            ip("-n", space, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", space, "link", "set", link, "up")

        start_ray(HEAD, "--head", "--num-gpus", "3", "--include-dashboard=false", "--temp-dir", home / "ray")
        while not list(home.glob("ray/session_latest/sockets/raylet*")):
            time.sleep(0.2)
        command = [sys.executable, "tests/two_nodes.py", tmp_path, f"{HEAD}:6379", spaces[WORKER]]
        driver = start(HEAD, *command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        said = ""
        for line in driver.stdout:
            said += line
            if "needs 4 GPUs" in line:
                start_ray(WORKER, "--address", f"{HEAD}:6379", "--num-gpus", "1")
        assert driver.wait() == 0, said
        assert "Replacing generator" in said

    audit(tmp_path)
    groups = read(tmp_path, "groups")
    assert [line["outcome"] for line in groups] == ["trained"] * 60
    assert {line["generator"] for line in groups[:10]} == {0, 1}
