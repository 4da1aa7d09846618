"""Going on from an adapter that peft wrote, or from a run's folder."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from asyncrl import ConfigError, Lora, losses
from asyncrl.actors import Generator, Learner
from asyncrl.models.adapters import stored_lora
from asyncrl.pipelines import cli, parse_flags
from asyncrl.pipelines.starting_model import resolve_model
from tests.helpers import parity
from tests.helpers.adapters import UNEVEN, save_adapter
from tests.helpers.runs import Run, crash_at, pipeline, record_of
from tests.helpers.tiny_models import GPU, load, make_tokenizer, plain_logprobs
from tests.helpers.trainers import WITH_KL, new_rendezvous, on_ranks, packs_for, trainer_for

TOKENS = range(5, 40)
CONFIGS = {
    "uneven": UNEVEN,
    "defaults, pickled": {"safe_serialization": False},
    "all linear": {"r": 1, "lora_alpha": 0.5, "target_modules": "all-linear"},
    "a pattern": {"r": 20, "target_modules": r".*\.0\.mlp\.(up|gate)_proj", "init_lora_weights": "gaussian"},
}


@pytest.fixture
def adapter(tiny, tmp_path):
    return save_adapter(tmp_path / "adapter", tiny(), **UNEVEN)


def graph(model, **learner):
    usual = {"lr": 1e-2, "warmup_steps": 0, "dtype": "float32"}
    built = pipeline(40, model=str(model), learner=usual | learner, max_staleness=0)
    built._graph = resolve_model(built._graph)
    return built


def check(model, out, **learner):
    pipeline(4, model=str(model), learner=learner).run(out=out, dry_run=True, quiet=True)


def edit_config(folder, **changes):
    path = Path(folder, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("kind", "config"),
    [*(("transformers", name) for name in CONFIGS), pytest.param("vllm", "uneven", marks=pytest.mark.vllm)],
)
async def test_the_engine_and_the_learner_agree_with_peft_before_and_after(tiny, tmp_path, kind, config):
    adapter = save_adapter(tmp_path / "adapter", tiny(), **CONFIGS[config])
    lora, gpu = stored_lora(adapter), GPU and kind == "vllm"
    where = {"gpu": True, "dtype": "bfloat16", "options": {"enforce_eager": True}} if gpu else {}
    with trainer_for(tiny(), lora=lora) as trainer:
        async with parity.engine_for(adapter, kind, lora=lora, **where) as engine:
            given, before = parity.load_own(adapter), await parity.sample(engine)
            assert max(parity.gaps(trainer, given, before)) < (0.3 if gpu else 1e-4)
            assert min(parity.gaps(trainer, load(tiny()), before)) > 0.02
            parity.step(trainer, 3e-2)
            await parity.send(trainer, engine, tmp_path)
            after = await parity.sample(engine)
        trainer.export(str(tmp_path / "export"))
        assert max(parity.gaps(trainer, parity.load_own(tmp_path / "export"), after)) < (0.3 if gpu else 1e-4)
        assert min(parity.gaps(trainer, given, after)) > 0.1


@pytest.mark.parametrize(
    "kind", ["transformers", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.slow])]
)
async def test_an_engine_that_does_not_train_takes_an_adapter_as_its_model(adapter, kind):
    async with parity.engine_for(adapter, kind, trains=False) as engine:
        found = await engine.score(list(TOKENS))
    np.testing.assert_allclose(found, plain_logprobs(parity.load_own(adapter), TOKENS).detach(), atol=1e-4)


def test_adapted_experts_go_on_and_merge(tiny, tmp_path):
    base = tiny("qwen3_moe")
    with trainer_for(base, lora=Lora(4, experts=True)) as trainer:
        parity.step(trainer, 1e-2)
        trainer.export(str(tmp_path / "first"))
    with trainer_for(
        base, lora=stored_lora(str(tmp_path / "first"), Lora(merge=True)), loss=WITH_KL
    ) as again:
        assert again.forward_backward(packs_for("one pack"), WITH_KL).metrics["kl"] == 0
        again.export(str(tmp_path / "merged"))
    first, merged = (plain_logprobs(parity.load_own(tmp_path / name), TOKENS) for name in ("first", "merged"))
    torch.testing.assert_close(merged, first, atol=1e-4, rtol=0)


def reference_and_weights(rank, places, base, adapter, ranks, **more):
    """Returns the logprobs at first, the reference's after an update and an offload, and the new weights."""
    seen = []

    def spy(logprobs, batch):
        seen.append(batch.reference_logprobs.numpy())
        return WITH_KL.function(logprobs, batch)

    settings = {"lora": stored_lora(adapter), "loss": WITH_KL, "ranks": ranks, "rank": rank}
    with trainer_for(base, rendezvous=next(places), **settings, **more) as trainer:
        packs = packs_for("odd count", 120, rank, ranks)
        first = [each for each, pack in zip(trainer.forward(packs), packs, strict=True) if not pack.filler]
        for loss in (WITH_KL, losses.Loss(spy, WITH_KL.needs)):
            trainer.forward_backward(packs, loss)
            trainer.optim_step(1e-3, None)
            trainer.offload()
            trainer.restore()
        return first, seen, {name: each.detach().numpy() for name, each in trainer._masters.items()}


def test_the_reference_is_the_adapter_as_given_on_one_rank_and_two(tiny, adapter):
    alone = reference_and_weights(0, iter([new_rendezvous()]), tiny(), adapter, 1)
    for first, reference, weights in [alone, *on_ranks(2, reference_and_weights, tiny(), adapter, 2)]:
        np.testing.assert_allclose(np.concatenate(reference), np.concatenate(first), atol=1e-5)
        torch.testing.assert_close(weights, alone[2], atol=1e-4, rtol=0)
    given = load_file(f"{adapter}/adapter_model.safetensors")
    assert all(np.abs(each - given[name].numpy()).max() > 1e-3 for name, each in alone[2].items())


@pytest.mark.slow
def test_compiled_and_recomputed_layers_see_the_reference_too(tiny, adapter):
    plain, tuned = (
        reference_and_weights(0, iter([new_rendezvous()]), tiny(), adapter, 1, **more)
        for more in ({}, {"compile": True, "activation_checkpointing": True})
    )
    torch.testing.assert_close(tuned, plain, atol=1e-4, rtol=0)


async def test_a_run_goes_on_from_a_run_and_keeps_its_reference_through_a_kill(adapter, tmp_path):
    def run(out):
        built = graph(tmp_path / "first", loss=WITH_KL, checkpoint_every=2)
        return Run(built, tmp_path / out, steps=5, record=record_of(built))

    first = await Run(graph(adapter), tmp_path / "first", steps=2)
    straight = await run("straight")
    await crash_at(run("resumed"), 3)
    torch.distributed.destroy_process_group()
    resumed = await run("resumed")
    kl = [line["loss/kl"] for line in straight.metrics]
    assert kl[0] == 0 < min(kl[1:])
    assert [line["loss/kl"] for line in resumed.metrics] == kl
    assert max(line["logprob_gap_max"] for line in first.metrics + resumed.metrics) < 1e-4
    config = json.loads((resumed.folder.model / "adapter_config.json").read_text())
    assert (config["r"], config["rank_pattern"], config["use_rslora"]) == (3, {"v_proj": 10}, True)

    shutil.move(tmp_path / "first", tmp_path / "moved")
    again = {"lr": 1e-2, "warmup_steps": 0, "dtype": "float32", "loss": WITH_KL}
    moved = pipeline(40, model=str(tmp_path / "moved"), learner=again, max_staleness=0)
    assert len(moved.run(out=tmp_path / "straight", steps=1, epochs=1, quiet=True).metrics) == 5
    with pytest.raises(ConfigError, match=r"its model was .* an adapter with checksum .* and is now"):
        check(adapter, tmp_path / "straight")


async def test_the_adapters_own_chat_template_is_used_and_exported(adapter, tmp_path):
    make_tokenizer("{{ messages[0].content }}!").save_pretrained(adapter)
    async with parity.engine_for(adapter) as engine:
        assert engine.chat.render([{"role": "user", "content": "hi"}]) == "hi!"
    run = await Run(graph(adapter, lora=Lora(merge=True)), tmp_path / "run", steps=1)
    assert (run.folder.model / "chat_template.jinja").read_text() == "{{ messages[0].content }}!"
    assert graph(run.folder.path)._graph.the(Learner).model == str(run.folder.model)
    assert graph(run.folder.path)._graph.the(Learner).lora is None


def test_the_rate_is_loras_unless_given_and_the_users_nodes_do_not_change(tiny, adapter):
    edit_config(adapter, revision="v2")
    for given, expected in [({}, 3e-5), ({"lr": 3e-6}, 3e-6)]:
        own = pipeline(4, model=adapter, learner=given)._graph
        resolved = resolve_model(own)
        resolved.check()
        assert resolved.the(Learner).lr == pytest.approx(expected)
        assert resolved.the(Learner).model == tiny()
        assert resolved.the(Learner).options == resolved.the(Generator).options == {"revision": "v2"}
        assert (own.the(Learner).model, own.the(Learner).lora) == (adapter, None)


def test_the_flags_take_an_adapter(adapter, monkeypatch, capsys):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    assert parse_flags(["--preset", "laptop", "--model", adapter]).lr == pytest.approx(2e-4)
    cli.main(
        [
            "train",
            "--model",
            adapter,
            "--data",
            "word-problems",
            "--max-new-tokens=8",
            "--lora-merge",
            "--dry-run",
        ]
    )
    lora = json.loads(capsys.readouterr().out)["nodes"]["learner"]["lora"]
    assert (lora["rank"], lora["alpha"], lora["merge"], lora["folder"]) == (3, 5, True, adapter)
    cli.main(["plan", "--model", adapter, "--gpus", "0"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["fits"]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "it has use_dora=True; merge it"),
        ({"modules_to_save": ["norm"]}, r"it has modules_to_save=\['norm'\]"),
        ({"bias": "all"}, "it has bias='all'"),
        ({"init_lora_weights": "pissa"}, "it has init_lora_weights='pissa'"),
        ({"target_modules": ["q_proj", "lm_head"]}, "it adapts lm_head"),
        ({"target_modules": ["embed_tokens"]}, r"it adapts model\.embed_tokens"),
        ({"rank_pattern": {"q_proj": 600}}, "rank may be at most 512, not 600"),
    ],
)
def test_what_cannot_be_continued_is_refused_by_name(tiny, tmp_path, config, cause):
    adapter = save_adapter(tmp_path / "adapter", tiny("qwen2"), **config)
    with pytest.raises(ConfigError, match=f"cannot be trained further.*{cause}"):
        check(adapter, tmp_path / "out")


def with_another_tensor(folder):
    path = Path(folder, "adapter_model.safetensors")
    save_file({name: each.clone() for name, each in load_file(path).items()} | {"head": torch.ones(1)}, path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: edit_config(folder, peft_type="IA3"), "its peft_type is IA3"),
        (lambda folder: edit_config(folder, r=4), r"lacks .*q_proj\.lora_A\.weight.* another shape"),
        (lambda folder: edit_config(folder, target_modules=["query"]), "does not fit"),
        (lambda folder: edit_config(folder, base_model_name_or_path="/gone"), "base model /gone is gone"),
        (lambda folder: edit_config(folder, base_model_name_or_path=None), "does not name"),
        (lambda folder: edit_config(folder, base_model_name_or_path=folder), "is itself an adapter"),
        (lambda folder: Path(folder, "adapter_config.json").write_text("{"), r"config\.json cannot be read"),
        (lambda folder: Path(folder, "adapter_model.safetensors").write_text("x"), "tensors cannot be read"),
        (lambda folder: Path(folder, "adapter_model.safetensors").unlink(), "has no weights"),
        (with_another_tensor, "also holds head, which would be lost"),
    ],
)
def test_a_broken_adapter_is_refused_with_the_cause(adapter, tmp_path, damage, cause):
    damage(adapter)
    with pytest.raises(ConfigError, match=cause):
        check(adapter, tmp_path / "out")


def test_lora_settings_must_be_the_adapters(adapter, tmp_path):
    check(adapter, tmp_path / "out", lora=Lora(3, 5, ("v_proj", "q_proj", "down_proj")))
    for lora, cause in [
        (Lora(), "rank=3, not 16"),
        (Lora(3, 6), "alpha=5, not 6"),
        (Lora(3, experts=True), "experts"),
    ]:
        with pytest.raises(ConfigError, match=f"has {cause}.*leave LoRA's settings out"):
            check(adapter, tmp_path / "out", lora=lora)


async def test_a_run_without_a_final_model_says_what_it_has(tmp_path):
    learner = {"checkpoint_every": 2, "export_every": 2}
    await crash_at(Run(pipeline(40, learner=learner, step_seconds=0.05), tmp_path / "run"), 3)
    with pytest.raises(
        ConfigError, match=r"no final model.*exports/step-0.*--branch-from .*checkpoints/step-0"
    ):
        check(tmp_path / "run", tmp_path / "out")
    with pytest.raises(ConfigError, match="is a checkpoint, not a model"):
        check(next(tmp_path.glob("run/checkpoints/step-*")), tmp_path / "out")
