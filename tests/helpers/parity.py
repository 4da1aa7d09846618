"""Trains a model with a real learner and engine, and compares both with the export's own `forward`."""

import asyncio
from contextlib import asynccontextmanager
from pathlib import Path

import numpy as np
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING

from asyncrl import Sampling
from asyncrl.actors import Generator
from asyncrl.engines import EngineSettings, Request, build_engine
from asyncrl.losses import ppo
from asyncrl.models import loading
from asyncrl.training.packing import Datum, pack_for_ranks
from asyncrl.weights import Spool, Weights
from tests.helpers.tiny_models import plain_logprobs
from tests.helpers.trainers import packs_for

PROMPTS = [tuple(range(10, 20))] * 3 + [(7,), tuple(range(30, 100))]


@asynccontextmanager
async def engine_for(folder, kind="transformers", options=None, images=None, **settings):
    registered = dict(CONFIG_MAPPING._extra_content)
    spec = Generator(folder, engine=kind, options=options or {}, images=images)
    try:
        engine = build_engine(
            EngineSettings(spec=spec, **{"dtype": "float32", "cache_bytes": 1 << 28} | settings)
        )
    finally:
        CONFIG_MAPPING._extra_content = registered  # vLLM puts its own config classes there
    try:
        async with asyncio.TaskGroup() as tasks:  # if the engine dies, some calls are never answered
            loop = tasks.create_task(engine.run())
            yield engine
            loop.cancel()
    finally:
        engine.close()


def step(trainer, lr):
    trainer.forward_backward(packs_for("uneven"), ppo())
    assert trainer.optim_step(lr, None) > 0


async def send(trainer, engine, folder):
    snapshot, path = trainer.snapshot(), folder / f"version-{engine.version + 1}"
    path.write_bytes(b"".join(snapshot.bucket(n).tobytes() for n in range(len(snapshot.layout.buckets))))
    return await engine.load_weights(Weights(engine.version + 1, snapshot.layout, Spool(str(path))))


async def sample(engine):
    """Returns the data to score, with the engine's logprobs as a column."""
    requests = [Request(prompt, Sampling(max_new_tokens=8 + 5 * n), n) for n, prompt in enumerate(PROMPTS)]
    data = []
    for prompt, each in zip(PROMPTS, await asyncio.gather(*map(engine.sample, requests)), strict=True):
        tokens, count = np.int32([*prompt, *each.tokens]), len(each.tokens)
        columns = {"temperature": np.ones(count, np.float32), "engine": np.float32(each.logprobs)}
        data.append(Datum(tokens, np.arange(len(tokens)) >= len(prompt), columns, experts=each.experts))
    return data


def own_logprobs(model, datum):
    with torch.no_grad():
        return plain_logprobs(model, datum.tokens)[datum.mask[1:]].numpy()


def load_own(folder):
    """With eager attention, which leaves nothing out."""
    if not Path(folder, "adapter_config.json").exists():
        model, info = loading._auto_class(loading.read_config(folder, {})).from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not info["missing_keys"]
        return model.eval()
    return AutoPeftModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


def load_adapter(folder, base):
    return PeftModel.from_pretrained(load_own(base), folder).eval()


def gaps(trainer, model, data):
    """Returns the largest gap of the engine and of the learner, each to `model`."""
    for datum in data:
        datum.columns["own"] = own_logprobs(model, datum)
    [packs] = pack_for_ranks(data, 200, 1, padded=bool(trainer.path.why_plain))
    own, engine = (np.concatenate([pack.columns[name] for pack in packs]) for name in ("own", "engine"))
    return np.abs(engine - own).max(), np.abs(np.concatenate(trainer.forward(packs)) - own).max()


def stored_tensors(folder):
    return {name: t for path in Path(folder).glob("*.safetensors") for name, t in load_file(path).items()}


def assert_same_tensors(folder, source):
    torch.testing.assert_close(
        stored_tensors(folder), stored_tensors(source), atol=1e-7, rtol=0, check_dtype=False
    )
