"""LoRA, and the other settings of the learner, on whole pipelines with a real tiny model."""

import json
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader

from asyncrl import ConfigError, Evaluation, Lora, RunError, Sampling, SingleTurn, losses
from asyncrl.testing.fakes import ScriptedEngine
from tests.helpers.commands import call
from tests.helpers.runs import Run, crash_at, pipeline, read
from tests.helpers.tiny_models import load, plain_logprobs
from tests.helpers.trainers import packs_for, trainer_for

TOKENS = range(5, 40)


def graph(model, learner=None, **settings):
    usual = {"lr": 1e-2, "warmup_steps": 0, "dtype": "float32", "lora": Lora(4)}
    return pipeline(40, model=model, learner=usual | (learner or {}), **{"max_staleness": 0} | settings)


async def test_the_engine_samples_from_the_adapter_and_only_that_is_kept(tiny, tmp_path):
    run = await Run(graph(tiny(), {"export_every": 2}), tmp_path / "adapter", steps=4)
    assert max(line["logprob_gap_max"] for line in run.metrics) < 1e-4
    [checkpoint] = run.folder.path.glob("checkpoints/step-*")
    assert all(
        ".lora_" in name
        for name in FileSystemReader(checkpoint / "trainer").read_metadata().state_dict_metadata
    )
    assert len(load_file(run.folder.model / "adapter_model.safetensors")) == 2 * 7 * 2

    merged = await Run(graph(tiny(), {"lora": Lora(4, merge=True)}), tmp_path / "merged", steps=4)
    folders = run.folder.model, run.folder.exports / "step-000004", run.folder.exports / "step-000002"
    final, last, earlier = (
        plain_logprobs(AutoPeftModelForCausalLM.from_pretrained(f).eval(), TOKENS) for f in folders
    )
    torch.testing.assert_close(plain_logprobs(load(merged.folder.model), TOKENS), final, atol=1e-4, rtol=0)
    assert torch.equal(final, last)
    assert min((final - other).abs().max() for other in (earlier, plain_logprobs(load(tiny()), TOKENS))) > 0.1


def test_a_bf16_base_stays_bit_identical_through_updates_syncs_and_merges(tiny, tmp_path):
    folder = tiny(dtype=torch.bfloat16)
    with trainer_for(folder, dtype="bfloat16", lora=Lora(4, merge=True)) as trainer:
        trainer.forward_backward(packs_for("one pack"), losses.ppo())
        trainer.optim_step(1e-2, None)
        for _ in range(200):
            assert all(".lora_" in name for name in trainer.snapshot().layout.buckets[0])
        trainer.export(str(tmp_path / "model"))
        held = dict(trainer._logprob_model.model.named_parameters())
        assert {each.dtype for each in trainer._masters.values()} == {torch.float32}
        for name, stored in load_file(f"{folder}/model.safetensors").items():
            name = name if name in held else name.replace(".weight", ".base_layer.weight")
            assert held[name].dtype == torch.bfloat16
            assert held[name].requires_grad is False
            assert torch.equal(held[name].to_local(), stored)


async def test_lora_and_its_reference_survive_a_kill(tiny, tmp_path):
    def run(out):
        learner = {"checkpoint_every": 3, "loss": losses.with_kl(losses.ppo(), 0.1), "schedule": "cosine"}
        return Run(graph(tiny(), learner), tmp_path / out, steps=6)

    straight = await run("straight")
    await crash_at(run("resumed"), 4)
    torch.distributed.destroy_process_group()
    resumed = await run("resumed")
    assert [g["trajectories"] for g in resumed.groups] == [g["trajectories"] for g in straight.groups]
    for name in ("lr", "loss/kl", "grad_norm"):
        assert [line[name] for line in resumed.metrics] == [line[name] for line in straight.metrics]
    assert resumed.metrics[0]["loss/kl"] == 0 < resumed.metrics[3]["loss/kl"]
    first, second = (
        load_file(each.folder.model / "adapter_model.safetensors") for each in (straight, resumed)
    )
    torch.testing.assert_close(first, second, atol=0, rtol=0)


async def test_what_lora_cannot_do_is_said(tiny, tmp_path):
    def plain_engine(settings):
        engine = ScriptedEngine(settings)
        engine.supports_lora = False
        return engine

    with pytest.raises(RunError, match="ScriptedEngine does not support LoRA"):
        await Run(pipeline(4, generator={"engine": plain_engine}, learner={"lora": Lora()}), tmp_path / "a")
    with pytest.raises(ConfigError, match="an adapter travels through CPU memory"):
        graph(tiny(), transport="ipc").run(out=tmp_path / "b")
    with pytest.raises(ConfigError, match=r"cannot adapt 'query'.*it can adapt down_proj, gate_proj"):
        trainer_for(tiny(), lora=Lora(targets=("query",)))
    torch.distributed.destroy_process_group()


async def test_several_updates_compare_with_the_steps_start(tiny, tmp_path):
    seen = []

    def spy(logprobs, batch):
        seen.append(
            ((logprobs - batch.start_logprobs).abs().max(), batch.start_logprobs - batch.sampler_logprobs)
        )
        return losses.decoupled_ppo().function(logprobs, batch)

    learner = {"lora": None, "updates_per_batch": 3, "loss": losses.Loss(spy, ("rewards", "start_logprobs"))}
    run = await Run(graph(tiny(), learner, groups_per_step=3), tmp_path, steps=2)
    assert [bool(moved > 0.01) for moved, _ in seen] == [False, True, True] * 2
    assert all(gaps.abs().max() < 1e-4 for _, gaps in seen)
    for line in run.metrics:
        assert line["logprob_gap_max"] < 1e-4 < line["clip_fraction"]
        assert line["effective_sample_size"] == pytest.approx(1, abs=1e-4)
        assert 4 < line["entropy"] < 5.8  # of at most log(320)


async def test_the_gap_is_logged_by_lag(tiny, tmp_path):
    run = await Run(graph(tiny(), {"lora": None}, max_staleness=2, run_ahead=2), tmp_path, steps=3)
    assert list(run.metrics[0]["logprob_gap_by_lag"]) == ["0"]
    for line in (line for line in run.metrics if line["lag_max"]):
        assert line["logprob_gap_by_lag"][str(line["lag_max"])] > 0.01
        assert 0 < line["effective_sample_size"] < 0.999
    assert max(line["lag_max"] for line in run.metrics) > 0


@pytest.mark.parametrize(
    "engine", ["transformers", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.slow])]
)
async def test_the_eval_command_scores_an_adapter_as_the_run_did(tiny, tmp_path, engine):
    (tmp_path / "rows.csv").write_text("prompt\n" + "".join(f"row {n}\n" for n in range(5)))
    (tmp_path / "reward.py").write_text("async def score(completion, row): return sum(completion.encode())")
    evaluation = Evaluation(
        [{"prompt": f"row {n}"} for n in range(5)], env=SingleTurn(f"{tmp_path}/reward.py:score")
    )
    await Run(
        graph(tiny(), evaluations=[evaluation], sampling=Sampling(max_new_tokens=8)),
        tmp_path / "run",
        steps=3,
    )
    before, after = read(tmp_path / "run", "evals")

    flags = (
        f"eval --model run --eval-data rows.csv --reward reward.py:score --max-new-tokens 8 --engine {engine}"
    )
    done = call([sys.executable, "-m", "asyncrl", *flags.split(), "--dtype", "float32"], tmp_path)
    assert done.returncode == 0, done.stderr
    [result] = json.loads(done.stdout.splitlines()[-1])
    assert result["rows"] == 5
    assert result["reward_mean"] == after["reward_mean"]
    assert after["reward_mean"] != before["reward_mean"]
