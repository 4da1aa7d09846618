"""Families in bf16 with vLLM: all of them on a GPU, and on a CPU those that vLLM serves only in bf16."""

import inspect

import numpy as np
import pytest
from msgspec.structs import replace
from transformers.models.qwen3_5 import modeling_qwen3_5

from asyncrl.losses import ppo
from asyncrl.training.packing import pack_for_ranks
from tests.helpers import parity
from tests.helpers.families import CASES, LORAS, MIXTURES, NO_TORCHVISION, WIDE_HEADS, save_family
from tests.helpers.tiny_models import GPU
from tests.helpers.trainers import packs_for, trainer_for

pytestmark = pytest.mark.slow

BF16 = {"gpu": GPU, "dtype": "bfloat16"}
ON_CPU = [("qwen3_5", "full", "auto"), ("qwen3_5", "lora", "auto"), ("qwen3_5_moe", "full", "auto")]
ON_GPU = [(*case, "auto") for case in CASES] + [("llama", "full", "transformers")]
FAST_ON_GPU = ("llama", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "glm4_moe")


def mean_gap(trainer, data):
    [packs] = pack_for_ranks(data, 200, 1, padded=bool(trainer.path.why_plain))
    engine = np.concatenate([pack.columns["engine"] for pack in packs])
    return np.abs(np.concatenate(trainer.forward(packs)) - engine).mean()


@pytest.mark.vllm
@pytest.mark.skipif(NO_TORCHVISION, reason="vLLM imports torchvision for Qwen3.5")
@pytest.mark.parametrize(("family", "kind", "backend"), ON_GPU if GPU else ON_CPU)
async def test_vllm_and_the_learner_agree_after_large_updates(tmp_path, family, kind, backend):
    source, lora = save_family(tmp_path / "source", family, **{} if GPU else WIDE_HEADS), LORAS[kind]
    options = {"enforce_eager": True, "max_model_len": 512, "max_num_seqs": 8, "model_impl": backend}
    with trainer_for(source, lora=lora, compile=False, **BF16) as trainer:
        async with parity.engine_for(
            source, "vllm", options, lora=lora, reports_experts=True, **BF16
        ) as engine:
            old = await parity.sample(engine)
            before = mean_gap(trainer, old)
            for _ in range(2):
                parity.step(trainer, 1e-2)
                await parity.send(trainer, engine, tmp_path)
            data = await parity.sample(engine)
        gap, stale = mean_gap(trainer, data), mean_gap(trainer, old)
        unreplayed = mean_gap(trainer, [replace(datum, experts=None) for datum in data])
    print(f"{family} {kind}: {gap=:.4f} {before=:.4f} {unreplayed=:.4f} {stale=:.4f}")
    assert max(before, gap) < min(0.05, stale / 5)
    assert (trainer.path.why_plain is None) == (GPU and family in FAST_ON_GPU), trainer.path.why_plain
    assert all((datum.experts is not None) == (GPU and family in MIXTURES) for datum in data)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_the_delta_rule_kernel_gives_a_gradient_as_exact_as_bf16_allows(tmp_path, monkeypatch, compiled):
    pytest.importorskip("fla")
    source = save_family(tmp_path, "qwen3_5")

    def gradient(**settings):
        with trainer_for(source, **settings) as trainer:
            assert (trainer.path.why_plain is None) == ("gpu" in settings), trainer.path.why_plain
            trainer.forward_backward(packs_for("uneven") + packs_for("odd count"), ppo())
            return {name: each.grad.full_tensor().cpu() for name, each in trainer._masters.items()}

    packed = gradient(compile=compiled, **BF16)
    # Some releases of transformers take the GPU's kernel even on a CPU.
    in_torch = inspect.unwrap(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", in_torch)
    exact, plain = gradient(), gradient(dtype="bfloat16")
    packed_errors, plain_errors = (
        [float((each[name] - exact[name]).norm() / exact[name].norm()) for name in exact]
        for each in (packed, plain)
    )
    print(f"relative gradient gap={max(packed_errors):.3f}, and on the plain path {max(plain_errors):.3f}")
    assert max(packed_errors) < 2 * max(plain_errors)
