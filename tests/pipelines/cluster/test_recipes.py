"""The files in examples/clusters. test_multi_node.py runs the one for Ray jobs."""

import os
import shlex
import shutil
import sys
import time
from contextlib import ExitStack

import pytest
import ray
import yaml
from ray._private.label_utils import validate_node_label_syntax

from asyncrl.actors import Generator
from asyncrl.pipelines import parse_flags
from asyncrl.pipelines.cluster.nodes import MARKET_TYPE
from tests.helpers.commands import make_project
from tests.helpers.namespaces import HEAD, WORKER, Namespaces, needs_root
from tests.helpers.paths import EXAMPLES
from tests.helpers.runs import audit, read


def test_the_kuberay_jobs_flags_fit_its_workers(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    job = yaml.safe_load((EXAMPLES / "clusters/kuberay.yaml").read_text())["spec"]
    cluster, (program, command, *words) = job["rayClusterSpec"], shlex.split(job["entrypoint"])
    assert (program, command) == ("asyncrl", "train")
    flags = parse_flags(words)
    generator = Generator(flags.model, **flags.settings(Generator))
    assert cluster["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]

    gpus = {}
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        [container] = group["template"]["spec"]["containers"]
        assert flags.out.startswith(container["volumeMounts"][0]["mountPath"] + "/")
        if labels := group.get("labels"):
            validate_node_label_syntax(labels)
            gpus[labels[MARKET_TYPE]] = (
                group["maxReplicas"] * container["resources"]["limits"]["nvidia.com/gpu"]
            )
    assert gpus == {"on-demand": flags.learners, "spot": generator.max_replicas}


class Slurm(Namespaces):
    """A node in each namespace, with a host name of its own."""

    def start_daemons(self):
        home, names = self.home, {HEAD: "node1", WORKER: "node2"}
        (home / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{a} {n}\n" for a, n in names.items()))
        (home / "munge.key").write_bytes(os.urandom(128))
        (home / "munge.key").chmod(0o600)
        (home / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost=node1({HEAD})
SlurmUser=root
AuthInfo=socket={home}/munge
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName=node1 NodeAddr={HEAD} CPUs=1
NodeName=node2 NodeAddr={WORKER} CPUs=1
PartitionName=all Nodes=ALL Default=YES
""")
        # None is used, but slurmd fails to detect the version, since `ip netns exec` hides their mounts.
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        self.env |= {"SLURM_CONF": str(home / "slurm.conf"), "RAY_TMPDIR": str(home)}
        del self.env["RAY_AUTH_TOKEN"], self.env["RAY_AUTH_MODE"]  # the recipe must bring its own
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self.start(HEAD, "munged", "--foreground", "--force", f"--socket={home}/munge", *files)
        while not (home / "munge").exists():
            time.sleep(0.1)
        self.daemons = []
        for node, daemon in ((HEAD, "slurmctld"), (HEAD, "slurmd"), (WORKER, "slurmd")):
            steps = f"hostname {names[node]} && mount --bind {home}/hosts /etc/hosts && exec {daemon} -D"
            self.daemons.append(self.start(node, "unshare", "--uts", "--mount", "sh", "-c", steps))


@pytest.mark.slow
@needs_root
@pytest.mark.skipif(not shutil.which("slurmctld"), reason="Slurm and munge are not installed")
def test_a_slurm_job_saves_at_its_signal_and_the_next_one_resumes(tiny, tmp_path):
    flags, out, log = ["--model", tiny(), *make_project(tmp_path)], tmp_path / "run", tmp_path / "slurm.log"
    with ExitStack() as cleanup:
        slurm = Slurm(cleanup)
        slurm.start_daemons()

        def has_job():
            return slurm.call(HEAD, "squeue", "--noheader")[1]

        def submit(*more):
            sbatch = ["sbatch", "--parsable", "--nodes=2", "--time=60", f"--output={log}"]
            code, said = slurm.call(
                HEAD, *sbatch, EXAMPLES / "clusters/slurm.sh", *flags, *more, cwd=tmp_path
            )
            assert code == 0, said
            cleanup.callback(slurm.call, HEAD, "scancel", "--full", "--signal=KILL", said.strip())
            return said.strip()

        def wait(until):
            deadline = time.monotonic() + 400
            while not until():
                assert all(daemon.poll() is None for daemon in slurm.daemons)
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(1)

        job = submit("--epochs", "1000")
        wait(lambda: not has_job() or (log.exists() and "step 2" in log.read_text()))
        slurm.call(HEAD, "scancel", "--batch", "--signal=TERM", job)  # as the script's --signal does
        wait(lambda: not has_job())
        assert "stopped; to go on" in log.read_text(), log.read_text()
        steps = len(read(out, "metrics"))

        submit("--steps", str(steps + 2))
        wait(lambda: not has_job())
        assert f"resuming from step {steps}" in log.read_text(), log.read_text()
        assert "done; the model is in" in log.read_text(), log.read_text()
    assert len(read(out, "metrics")) == steps + 2
    audit(out)
