import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch  # noqa: F401  so that shapes are read in this process

from asyncrl import ConfigError
from asyncrl.actors import Buffer, Generator, Learner
from asyncrl.models.hub import read_shape
from asyncrl.pipelines import Pipeline, cli, launch, parse_flags
from asyncrl.pipelines.cluster.placement import Hardware
from tests.helpers.commands import call
from tests.helpers.paths import ROOT
from tests.helpers.published_shapes import write_config

GIB = 1 << 30


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    """plan(name, flags) gives the lines that the command prints."""
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.chdir(tmp_path)

    def run(name, flags):
        write_config(Path(), name)
        cli.main(["plan", "--model", name, *flags.split()])
        return capsys.readouterr().out.splitlines()

    return run


def test_it_needs_no_weights_data_or_reward(plan):
    folder = Path(write_config(Path(), "7B"))
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "absent.safetensors"}}')
    flags = "--data absent.csv --reward absent.py:f --engine vllm --out run --gpus 8 --gpu-memory 80"
    assert json.loads(plan("7B", flags)[-1])["fits"]
    assert list(Path().iterdir()) == [folder]


@pytest.mark.slow
def test_it_needs_no_ray_and_exits_1_if_nothing_fits(tmp_path):
    write_config(tmp_path, "7B")
    code = "import sys; sys.modules['ray'] = None; from asyncrl.pipelines.cli import main; main()"
    flags = "--model 7B --gpus 2 --gpu-memory 80 --lora-rank 8 --token-budget 999999"
    done = call([sys.executable, "-c", code, "plan", *flags.split()], tmp_path)
    assert done.returncode == 1
    assert done.stderr.startswith("error: the model does not fit")
    assert len(done.stderr.splitlines()) == 1
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["learners"] is None
    assert result["would_fit"] == ["leaving out --token-budget"]


@pytest.mark.parametrize(
    ("name", "gpus", "flags"),
    [
        ("7B", 8, ""),
        ("32B", 64, "--max-new-tokens 8192 --group-size 16"),
        ("1.5B", 4, "--learners 1 --tensor-parallel 1 --max-prompt-tokens 4096"),
        ("1.5B", 1, "--lora-rank 8"),
        ("1.5B", 0, "--shards 2"),
    ],
)
def test_it_gives_what_a_run_chooses(plan, monkeypatch, name, gpus, flags):
    result = json.loads(plan(name, f"--gpus {gpus} --gpu-memory 79 {flags}")[-1])
    parsed, graph = parse_flags(flags.split()), Pipeline()
    graph.add(Generator(name, **parsed.settings(Generator)))
    graph.add(Buffer([{}], **parsed.settings(Buffer)))
    learner = graph.add(Learner(name, **parsed.settings(Learner)))
    monkeypatch.setattr(launch.ray_cluster, "survey", lambda: Hardware(16, gpus, 79 * GIB, min(gpus, 8) or 8))
    monkeypatch.setattr(launch, "require_installed", lambda engine: None)
    shape, progress = read_shape(name, {}, learner.lora), SimpleNamespace(warn=pytest.fail)
    placement = launch._wait_for_placement(graph._graph, shape, 0, progress)
    for key in ("learners", "generators", "tensor_parallel", "token_budget", "activation_checkpointing"):
        assert result[key] == getattr(placement, key)
    for process in result["bytes"].values():
        assert sum(process["gpu"].values()) <= 79 * GIB
        assert bool(process["gpu"]) == bool(gpus)


def test_each_remedy_fits(plan, capsys):
    with pytest.raises(ConfigError, match="does not fit on 2 GPUs"):
        plan("7B", "--gpus 2 --gpu-memory 80")
    remedies = json.loads(capsys.readouterr().out.splitlines()[-1])["would_fit"]
    flags = [each.split()[0] for each in remedies]
    assert flags == ["--gpus", "--gpu-memory", "--offload-optimizer", "--lora-rank"]
    for remedy in remedies:
        assert json.loads(plan("7B", f"--gpus 2 --gpu-memory 80 {remedy}")[-1])["fits"]


def test_an_engines_own_options_set_its_cache(plan):
    def engine(options):
        lines = plan("1.5B", f"--gpus 2 --gpu-memory 80 --engine-options {options}")
        return json.loads(lines[-1])["bytes"]["engine"]["gpu"]

    assert engine('{"kv_cache_memory_bytes":1000000000}')["KV cache"] == 10**9
    assert engine('{"gpu_memory_utilization":0.75}')["left for activations and NCCL"] == 20 * GIB


def test_the_docs_show_what_it_prints(plan):
    shown = (ROOT / "docs/planning.md").read_text().partition("```text\n")[2].partition("```")[0].splitlines()
    assert plan("32B", "--gpus 32 --gpu-memory 80")[1:-2] == shown[1:]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "--gpus is needed"),
        ("--gpus 8", "--gpu-memory is needed"),
        ("--gpus -1", "--gpus must be a whole number"),
        ("--gpus 8 --gpu-memory nan", "--gpu-memory must be a positive number"),
        ("--gpus 8 --gpu-memory 80 --gpus-per-node 0", "--gpus-per-node must be"),
        ("--gpus 8 --gpu-memory 80 --transport ipc", "needs all models on one GPU"),
    ],
)
def test_a_wrong_flag_is_named(plan, flags, cause):
    with pytest.raises(ConfigError, match=cause):
        plan("1.5B", flags)
