"""Trains a family's random model for five synchronous steps, or times its learner. The last line is JSON.

With `--learner`, a step is 16 groups of 8 samples on prompts of 100 tokens, of 400 to 1,200 tokens each.
"""

import argparse
import json
import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from asyncrl import Sampling
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.losses import ppo
from asyncrl.pipelines import Pipeline
from asyncrl.training import Rendezvous, TrainerSettings
from asyncrl.training.fsdp import FsdpTrainer
from asyncrl.training.packing import Datum, pack_for_ranks

BUDGETS = (4096, 6144, 8192, 14336)  # at which the learner is timed, as far as they fit the GPU
TIED = {"tie_word_embeddings": True}
QWEN_3_5_2B = TIED | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
QWEN_TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048}
SMALL = {"vocab_size": 32000, "hidden_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 8}
SMALL |= {"num_key_value_heads": 4, "head_dim": 128, "intermediate_size": 4096, "initializer_range": 0.04}
CONFIGS = {
    "qwen3_5": TIED | {"text_config": QWEN_3_5_2B, "vision_config": QWEN_TOWER},
    "qwen3_moe": SMALL
    | {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256, "norm_topk_prob": True},
    # Caps so low, and a window so short, that leaving one out would show.
    "gemma2": SMALL | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0, "sliding_window": 128},
}


def make_model(family: str, folder: Path) -> None:
    torch.manual_seed(0)
    kind = AutoModelForImageTextToText if "vision_config" in CONFIGS[family] else AutoModelForCausalLM
    with torch.device("cuda"):
        model = kind.from_config(AutoConfig.for_model(family, **CONFIGS[family]), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1}, "<unk>"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)


async def rollout(row, policy) -> float:
    reply = await policy.sample(np.random.default_rng(row["seed"]).integers(2, 30_000, 100))
    return float(np.mean(np.array(reply.tokens) % 2))


def train(learner: Learner, engine_options: dict) -> dict:
    graph, rows = Pipeline(), [{"seed": seed} for seed in range(100)]
    generator = graph.add(Generator(learner.model, rollout, replicas=1, options=engine_options))
    buffer = graph.add(Buffer(rows, 4, 8, Sampling(max_new_tokens=256), max_staleness=0))
    graph.chain(
        buffer.leases, generator, buffer, graph.add(learner), graph.add(Broadcaster()), generator.weights
    )
    with tempfile.TemporaryDirectory() as out:
        result = graph.run(steps=5, out=out, max_restarts=0)
        before, after = (score(folder) for folder in (learner.model, result.model))
    figures = {
        name: [round(step[name], 4) for step in result.metrics] for name in ("logprob_gap_mean", "seconds")
    }
    peak = result.metrics[-1]["learner_peak_bytes"] / 2**30
    return figures | {"moved": float((after - before).abs().mean()), "learner_peak_gib": peak}


@torch.no_grad()
def score(folder: str | Path) -> torch.Tensor:
    """The gap between two models' scores is what an engine that took no update would show."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
    tokens = torch.tensor(np.random.default_rng(0).integers(2, 30_000, (1, 256))).cuda()
    return model(tokens).logits.float().log_softmax(-1).cpu()


def time_learner(learner: Learner) -> dict:
    listener, rng, data = socket.create_server(("127.0.0.1", 0)), np.random.default_rng(0), []
    place = Rendezvous("127.0.0.1", listener.getsockname()[1], listener.detach())
    trainer = FsdpTrainer(TrainerSettings(spec=learner, gpu=True, token_budget=BUDGETS[0], rendezvous=place))
    for prompt in rng.integers(2, 30_000, (16, 100)):
        for length in rng.integers(400, 1200, 8):
            tokens, ones = np.int32([*prompt, *rng.integers(2, 30_000, length)]), np.ones(length, np.float32)
            columns = {"temperature": ones, "weights": ones / 1e5, "advantages": ones}
            columns |= {"sampler_logprobs": -12 * ones, "lags": np.zeros(length, np.int32)}
            data.append(Datum(tokens, np.arange(len(tokens)) >= 100, columns))
    result = {"why_plain": trainer.path.why_plain}
    with suppress(torch.OutOfMemoryError):
        for budget in BUDGETS:
            [packs] = pack_for_ranks(data, budget, 1, padded=bool(trainer.path.why_plain))
            rates = [time_step(trainer, packs) for _ in range(3)]
            result[budget] = {"tokens_per_second": rates, "peak_gib": round(trainer.peak_memory() / 2**30, 1)}
            print(json.dumps(result), flush=True)
    trainer.close()
    return result


def time_step(trainer: FsdpTrainer, packs: list) -> int:
    began = time.monotonic()
    tokens = trainer.forward_backward(packs, ppo()).tokens
    trainer.optim_step(1e-6, 1.0)
    trainer.snapshot()
    return round(tokens / (time.monotonic() - began))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=CONFIGS)
    parser.add_argument(
        "--model", help="its folder, which is made if it is missing (default: runs/random-FAMILY)"
    )
    parser.add_argument("--learner", action="store_true", help="time the learner alone")
    parser.add_argument("--plain", action="store_true", help="take the plain path")
    parser.add_argument("--no-router-replay", action="store_true")
    parser.add_argument("--token-budget", type=int, default=None)
    parser.add_argument("--engine-options", type=json.loads, default={})
    flags = parser.parse_args()
    if not (folder := Path(flags.model or f"runs/random-{flags.family}")).is_dir():
        make_model(flags.family, folder)
        torch.cuda.empty_cache()
    learner = Learner(
        str(folder),
        lr=2e-4 if flags.family == "gemma2" else 3e-5,  # its soft cap damps every change
        warmup_steps=0,
        checkpoint_every=0,
        token_budget=flags.token_budget,
        fast_path=not flags.plain,
        router_replay=not flags.no_router_replay,
    )
    print(json.dumps(time_learner(learner) if flags.learner else train(learner, flags.engine_options)))


if __name__ == "__main__":
    main()
