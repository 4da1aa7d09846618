"""A disk that is full, or too small."""

import errno
import os
import re
import shutil
import subprocess
import sys

import pytest
from msgspec import structs

from asyncrl import RunError
from asyncrl.storage.disk import DiskNeeds
from asyncrl.storage.run_folder import RunFolder
from asyncrl.testing.fakes import ScriptedTrainer
from tests.helpers.runs import Run, pipeline

FULL = OSError(errno.ENOSPC, "No space left on device")


def needing(run, checkpoint, export):
    run.supervisor._plan = structs.replace(run.supervisor._plan, disk=DiskNeeds(checkpoint, export))
    return run


@pytest.mark.parametrize("method", ["save", "export"])
async def test_a_full_disk_is_one_line_and_leaves_no_draft(tmp_path, method):
    def half_way(self, folder):
        ScriptedTrainer.save(self, folder)
        raise FULL

    graph = pipeline(8, learner={"trainer": type("Failing", (ScriptedTrainer,), {method: half_way})})
    with pytest.raises(RunError, match=r"^the disk is full .*a checkpoint needs 3\.0 MB.* free; [^\n]*$"):
        await needing(Run(graph, tmp_path), 3_000_000, 1_000_000)
    assert not list(tmp_path.rglob("*draft"))


async def test_no_checkpoint_follows_a_log_line_that_could_not_be_written(tmp_path, monkeypatch):
    append = RunFolder.append

    def fail_once(self, log, lines):
        if log == "metrics" and lines[-1]["step"] >= 3:
            monkeypatch.undo()
            raise FULL
        append(self, log, lines)

    monkeypatch.setattr(RunFolder, "append", fail_once)
    with pytest.raises(RunError, match=r"^the disk is full"):
        await Run(pipeline(20, learner={"checkpoint_every": 1}), tmp_path)
    assert (await Run(pipeline(20), tmp_path)).outcomes == {"trained": 20}


@pytest.mark.parametrize(("every", "warns"), [(1, True), (25, False), (0, False)])
async def test_checkpoints_that_will_not_fit_are_warned_of_at_the_start(tmp_path, every, warns):
    graph = pipeline(8, learner={"checkpoint_every": every})
    run = await needing(Run(graph, tmp_path), shutil.disk_usage(tmp_path).free // 2, 1)
    assert ["the run needs" in warning and "(3 x" in warning for warning in run.warnings] == [True] * warns


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it mounts a tmpfs in a namespace")
@pytest.mark.parametrize(("size", "every", "ranks"), [("2400k", 1, 1), ("2400k", 1, 2), ("400k", 0, 1)])
def test_a_real_disk_fills_under_torch_and_safetensors(tiny, tmp_path, size, every, ranks):
    flags = f"--model {tiny()} --data word-problems --steps 3 --groups-per-step 2 --max-new-tokens 4"
    flags += f" --checkpoint-every {every} --learners {ranks} --out {tmp_path}/run"
    mount = f"mount -t tmpfs -o size={size} tmpfs {tmp_path}"
    script = f"{mount} && {sys.executable} -m asyncrl train {flags}; echo exit $?; find {tmp_path}"
    unshare = ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid())]
    done = subprocess.run([*unshare, "sh", "-c", script], capture_output=True, text=True, timeout=500)
    assert "and the run needs" in done.stderr
    assert re.match(r"error: the disk is full .* a checkpoint needs 1\.\d MB", done.stderr.splitlines()[-1])
    assert "Traceback" not in done.stderr
    assert "exit 1" in done.stdout
    assert "draft" not in done.stdout
    assert ("step-000001/manifest.json" in done.stdout) == bool(every)
