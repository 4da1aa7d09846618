"""From an adapter to a best model and a branch, with the commands, on a real Ray."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers.adapters import UNEVEN, save_adapter
from tests.helpers.commands import TRAIN, call, make_project
from tests.helpers.runs import audit, read
from tests.helpers.tiny_models import GPU


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="two ranks need two GPUs")
def test_an_adapter_is_trained_until_it_stops_early_and_is_then_branched(tiny, tmp_path):
    def succeeds(*command):
        done = call(command, tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    save_adapter(tmp_path / "sft", tiny(), **UNEVEN)
    flags = """--model sft --learners 2 --dtype float32 --kl 0.1 --lr 1e-2 --max-staleness 0 --steps 50
    --eval-data data.jsonl --eval-every 1 --keep-best --early-stopping 2 --export-every 1 --keep-exports 3
    --export-dtype bfloat16 --checkpoint-every 1""".split()
    said = succeeds(*TRAIN, *make_project(tmp_path), *flags)
    run, branch = tmp_path / "run", tmp_path / "branch"
    metrics, best = read(run, "metrics"), max(read(run, "evals"), key=lambda line: line["reward_mean"])
    assert "stopped early, since 2 evaluations in a row did not improve" in said
    assert len(metrics) == best["version"] + 2
    assert metrics[0]["loss/kl"] == 0 < metrics[1]["loss/kl"]
    assert max(line["logprob_gap_max"] for line in metrics) < 1e-4
    same = run / f"exports/step-{best['version']:06}" if best["version"] else tmp_path / "sft"
    kept, expected = (load_file(each / "adapter_model.safetensors") for each in (run / "best", same))
    torch.testing.assert_close(
        kept, {name: each.bfloat16() for name, each in expected.items()}, atol=0, rtol=0
    )

    step = len(metrics)
    command = [
        *TRAIN,
        "--config=run/config.toml",
        f"--branch-from=run/checkpoints/step-{step:06}",
        "--out=branch",
    ]
    succeeds(*command, "--learners=1", "--lr=1e-3", "--seed=1", f"--steps={step + 1}")
    shutil.rmtree(run)
    succeeds(*TRAIN, "--config=branch/config.toml", "--out=branch", f"--steps={step + 2}")
    audit(branch)
    assert read(branch, "metrics")[:step] == metrics
    assert json.loads((branch / "best/best.json").read_text())["version"] >= step
    succeeds(sys.executable, "-m", "asyncrl", "report", "branch")
    assert f"run at step {step}" in (branch / "report.html").read_text()
