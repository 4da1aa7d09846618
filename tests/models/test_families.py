"""Each family, in full and with LoRA: the engine, the learner and the model's own `forward` agree."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from asyncrl import Advantage, Lora
from asyncrl.advantages import group_relative
from asyncrl.losses import ppo
from asyncrl.training.batching import prepare
from asyncrl.training.packing import pack_for_ranks
from tests.helpers import parity
from tests.helpers.families import (
    CASES,
    FAMILIES,
    LORAS,
    MIXTURES,
    NO_TORCHVISION,
    VISION_TOWERS,
    save_family,
)
from tests.helpers.trainers import BATCHES, new_rendezvous, on_ranks, trainer_for

FAST = ("llama", "qwen3", "qwen3_moe", "gemma3", "gemma4", "glm4_moe")  # on a CPU
QUICK = ("qwen3_5", "gemma2", "gemma4", "deepseek_v3")
ONLY_IN_BF16 = ("qwen3_5", "qwen3_5_moe")  # on vLLM; test_bf16.py has them
ON_CPU_VLLM = {"nemotron_h": {"hybrid_override_pattern": "M-*-"}}  # it has no kernel for these experts


def cases():
    for family, kind in CASES:
        yield pytest.param(family, kind, "transformers", marks=[pytest.mark.slow] * (family not in QUICK))
        if family not in ONLY_IN_BF16 and (kind == "full" or family not in MIXTURES):
            yield pytest.param(family, kind, "vllm", marks=[pytest.mark.slow, pytest.mark.vllm])


@pytest.mark.parametrize(("family", "kind", "engine_kind"), list(cases()))
async def test_all_agree_after_large_updates_and_the_export_is_whole(tmp_path, family, kind, engine_kind):
    text_only = engine_kind == "vllm" and NO_TORCHVISION
    config = ON_CPU_VLLM.get(family, {}) if engine_kind == "vllm" else {}
    source, lora = save_family(tmp_path / "source", family, text_only=text_only, **config), LORAS[kind]
    with trainer_for(source, lora=lora) as trainer:
        assert (trainer.path.why_plain is None) == (family in FAST), trainer.path.why_plain
        parity.step(trainer, 1e-12)
        trainer.export(str(tmp_path / "unchanged"))
        parity.assert_same_tensors(tmp_path / "unchanged", source)

        async with parity.engine_for(source, engine_kind, lora=lora) as engine:
            for _ in range(2):
                parity.step(trainer, 1e-2)
                await parity.send(trainer, engine, tmp_path)
            data = await parity.sample(engine)
            assert "recomputes" not in (getattr(engine, "why_plain", None) or "")
        trainer.export(str(tmp_path / "trained"))
        models = [parity.load_own(tmp_path / "trained")]
        if lora:
            trainer._exporter.write_adapter(
                replace(lora, merge=False), trainer._readers(), tmp_path / "adapter"
            )
            async with parity.engine_for(source, adapter=str(tmp_path / "adapter")) as evaluated:
                assert parity.gaps(trainer, models[0], await parity.sample(evaluated))[0] < 1e-4
            models += [
                parity.load_own(tmp_path / "adapter"),
                parity.load_adapter(tmp_path / "adapter", source),
            ]
        for model in models:
            assert max(parity.gaps(trainer, model, data)) < 1e-4
        assert min(parity.gaps(trainer, parity.load_own(source), data)) > 0.05

    before, after = parity.stored_tensors(source), parity.stored_tensors(tmp_path / "trained")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert any("vis" in name for name in before) == (family in VISION_TOWERS and not text_only)
    assert not [name for name in changed if "vis" in name or "mtp" in name]
    assert any(".experts." in name for name in changed) == (
        kind != "lora" and any(".experts." in n for n in before)
    )


@pytest.mark.slow
@pytest.mark.vllm
async def test_weights_reach_vllms_transformers_backend(tmp_path):
    source = save_family(tmp_path / "source", "llama")
    with trainer_for(source) as trainer:
        async with parity.engine_for(source, "vllm", {"model_impl": "transformers"}) as engine:
            parity.step(trainer, 1e-2)
            await parity.send(trainer, engine, tmp_path)
            data = await parity.sample(engine)
        trainer.export(str(tmp_path / "trained"))
        assert max(parity.gaps(trainer, parity.load_own(tmp_path / "trained"), data)) < 1e-4


def steps_on_ranks(rank, places, ranks, folders):
    """Gives each model's gradient norms: in full in fp32, and with LoRA in bf16."""
    norms = []
    for folder in folders:
        for settings in ({}, {"lora": Lora(4), "dtype": "bfloat16"}):
            with trainer_for(
                folder, rendezvous=next(places), rank=rank, ranks=ranks, threads=1, **settings
            ) as trainer:
                for batch in ("uneven", "one pack"):
                    data = prepare(BATCHES[batch], Advantage(group_relative), ppo())
                    packs = pack_for_ranks(data, 70, ranks, padded=bool(trainer.path.why_plain))[rank]
                    trainer.forward_backward(packs, ppo())
                    norms.append(trainer.optim_step(1e-4, None))
    return np.reshape(norms, (len(folders), 2, 2))


@pytest.mark.slow
def test_two_ranks_compute_what_one_does(tmp_path):
    folders = [save_family(tmp_path / family, family) for family in FAMILIES]
    two, _ = on_ranks(2, steps_on_ranks, 2, folders)
    one = steps_on_ranks(0, iter(new_rendezvous, None), 1, folders)
    np.testing.assert_allclose(two[:, 0], one[:, 0], rtol=1e-3)
    np.testing.assert_allclose(two[:, 1], one[:, 1], rtol=0.05)
