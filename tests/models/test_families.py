"""Each family, in full and with LoRA: the engine, the learner and the model's own `forward` agree."""

import pytest
import torch
from msgspec.structs import replace

from tests.helpers import parity
from tests.helpers.families import CASES, LORAS, MIXTURES, NO_TORCHVISION, VISION_TOWERS, save_family
from tests.helpers.trainers import trainer_for

FAST = ("llama", "qwen3", "qwen3_moe", "gemma3", "gemma4", "glm4_moe")  # on a CPU
QUICK = ("qwen3_5", "gemma2", "gemma4", "deepseek_v3")
ONLY_IN_BF16 = ("qwen3_5", "qwen3_5_moe")  # on vLLM; test_bf16.py has them


def cases():
    for family, kind in CASES:
        yield pytest.param(family, kind, "transformers", marks=[pytest.mark.slow] * (family not in QUICK))
        if family not in ONLY_IN_BF16 and (kind == "full" or family not in MIXTURES):
            yield pytest.param(family, kind, "vllm", marks=[pytest.mark.slow, pytest.mark.vllm])


@pytest.mark.parametrize(("family", "kind", "engine_kind"), list(cases()))
async def test_all_agree_after_large_updates_and_the_export_is_whole(tmp_path, family, kind, engine_kind):
    text_only = engine_kind == "vllm" and NO_TORCHVISION
    source, lora = save_family(tmp_path / "source", family, text_only=text_only), LORAS[kind]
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
                replace(lora, merge=False), trainer._collect(), tmp_path / "adapter"
            )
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
