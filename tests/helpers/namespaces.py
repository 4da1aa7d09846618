"""Two network namespaces that reach nothing but each other, in which clusters are started."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

HEAD, WORKER = "10.77.0.1", "10.77.0.2"
DASHBOARD = "http://127.0.0.1:8265"
CAPTURED = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}

needs_root = pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="making network namespaces needs root"
)


def ip(*words):
    subprocess.run(["ip", *words], check=True)


def end(process):
    with suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class Namespaces:
    def __init__(self, cleanup):
        self.cleanup = cleanup
        self.spaces = {HEAD: f"asyncrl-head-{os.getpid()}", WORKER: f"asyncrl-worker-{os.getpid()}"}
        self.home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # with it, Ray asks no metadata service
        self.env = os.environ | {
            "HOME": str(self.home),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(Path.cwd()), os.environ.get("PYTHONPATH")])),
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

    def start(self, node, *command, env=None, **options):
        command = ["ip", "netns", "exec", self.spaces[node], *command]
        process = psutil.Popen(command, env=env or self.env, **options)
        self.cleanup.callback(end, process)
        return process

    def call(self, node, *command, **options):
        process = self.start(node, *command, **CAPTURED, **options)
        said, _ = process.communicate(timeout=500)
        return process.returncode, said

    def start_ray(self, node, *flags):
        self.start(node, "ray", "start", "--block", "--node-ip-address", node, "--num-cpus", "1", *flags)

    def start_head(self, *flags):
        self.start_ray(HEAD, "--head", "--temp-dir", self.home / "ray", *flags)
        while not list(self.home.glob("ray/session_latest/sockets/raylet*")):
            time.sleep(0.2)

    def job(self, verb, *words, cwd=None):
        return self.call(HEAD, "ray", "job", verb, "--address", DASHBOARD, *words, cwd=cwd)
