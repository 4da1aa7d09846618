"""Weights that give no finite logits fail their own requests. The engine and all other requests go on."""

import asyncio
import copy
import math

import numpy as np
import pytest
import torch

from asyncrl import Lora, Sampling
from asyncrl.actors import Generator
from asyncrl.engines import EngineSettings, Request, build_engine
from asyncrl.models.lora import attach_lora, lora_tensors, write_adapter
from tests.engines.test_engines import PROMPT, SLOW, VLLM, running
from tests.helpers.tiny_models import GPU, load, plain_logprobs

WAYS = [{}, {"temperature": 0}, {"top_k": 5}, {"top_p": 0.5}, {"stop": ("never",)}]


def adapter(base, folder, scale):
    """Writes a random adapter, and gives the model with it."""
    model = copy.deepcopy(base)
    config = attach_lora(model, Lora(4, alpha=4), torch.float32)
    for weight in lora_tensors(model.requires_grad_(False)).values():
        weight.copy_(torch.randn_like(weight) * scale)
    write_adapter(folder, config, lora_tensors(model))
    return model


async def fails(call):
    with pytest.raises(FloatingPointError, match="logits are not finite"):
        await call


@pytest.mark.parametrize(
    ("kind", "fast"),
    [("transformers", True), ("transformers", False), pytest.param("vllm", True, marks=[VLLM, SLOW])],
)
async def test_a_diverged_adapter_spoils_neither_its_batch_nor_its_cache_nor_its_slot(
    tiny, tmp_path, kind, fast
):
    torch.manual_seed(0)
    gpu, base = GPU and kind == "vllm", load(tiny())
    settings = EngineSettings(
        spec=Generator(tiny(), engine=kind, options={"max_model_len": 256} if kind == "vllm" else {}),
        dtype="bfloat16" if gpu else "float32",
        gpu=gpu,
        cache_bytes=1 << 22,  # so small that vLLM soon uses each block again
        slots=2,
        slot_rank=4,
        fast_path=fast,
    )
    scales = {"healthy": 0.05, "huge": 1e30, "nan": math.nan}
    models = {name: adapter(base, tmp_path / name, scale) for name, scale in scales.items()}
    engine = build_engine(settings)
    loop = asyncio.create_task(engine.run())

    async def is_right(model, slot, length):
        prompt = tuple(range(10, 10 + length))
        sample = await engine.sample(Request(prompt, Sampling(max_new_tokens=6), length, slot=slot))
        tokens = [*prompt, *sample.tokens]
        expected, tolerance = plain_logprobs(model, tokens).detach(), 0.15 if gpu else 1e-4
        np.testing.assert_allclose(sample.logprobs, expected[length - 1 :], atol=tolerance)
        np.testing.assert_allclose(await engine.score(tokens, slot), expected, atol=tolerance)

    def healthy(slot=0):
        return [is_right(*pair, n) for pair in [(base, None), (models["healthy"], slot)] for n in (3, 40)]

    def diverged():
        requests = [
            Request(tuple(range(20 + n, 220 + n)), Sampling(max_new_tokens=40, **way), n, slot=1)
            for n, way in enumerate(WAYS)
        ]
        return map(fails, [*map(engine.sample, requests), engine.score(PROMPT, 1)])

    try:
        await engine.load_adapter(0, str(tmp_path / "healthy"))
        for name in ["huge", "nan"] * (2 if kind == "vllm" else 1):
            await engine.load_adapter(1, str(tmp_path / name))
            await asyncio.gather(*diverged(), *healthy())
            await asyncio.gather(*healthy())
        await engine.load_adapter(1, str(tmp_path / "healthy"))
        await asyncio.gather(*healthy(slot=1))
        assert not loop.done()
    finally:
        loop.cancel()
        engine.close()


@pytest.mark.parametrize("kind", ["transformers", pytest.param("vllm", marks=[VLLM, SLOW])])
async def test_an_engine_outlives_a_diverged_version_and_samples_the_next(tiny, tmp_path, kind):
    async with running(kind, tiny(), tmp_path) as harness:
        _, tasks = await harness.under_way()
        for weight in harness.changing().values():
            weight.fill_(math.nan)
        await harness.engine.load_weights(harness.weights())
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        assert {type(each) for each in outcomes if isinstance(each, Exception)} == {FloatingPointError}
        await asyncio.gather(*(fails(harness.sample(**way)) for way in WAYS))
        await harness.update()
        if GPU and kind == "vllm":  # there, only a server's engine zeroes its cache
            return
        prompts = [(7,), PROMPT, tuple(range(30, 90))]
        for prompt, sample in zip(prompts, await asyncio.gather(*map(harness.sample, prompts)), strict=True):
            assert harness.gaps(sample, prompt).max() < harness.tolerance
        assert not harness.loop.done()
