"""A random model of Qwen2.5's shape, trained on long sequences. The last line is JSON.

By default it is 1.5B, trained in full on 4,096 tokens. `--size 7b` takes LoRA steps on 16,384.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from workload import BLOCK, speed

from asyncrl import Lora, Policy, Sampling
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.pipelines import Pipeline
from asyncrl.types import Row

SHAPE = {
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
}
LARGE = {
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
}
COMPLETION = 2048


def make_model(folder: Path, tokenizer: str, shape: dict[str, Any]) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(Qwen2Config(**shape), dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)


async def rollout(row: Row, policy: Policy) -> float:
    """The reward always varies, so the learner computes every sequence."""
    reply = await policy.sample(
        random.Random(row["seed"]).choices(range(SHAPE["vocab_size"]), k=row["length"])
    )
    return reply.tokens[-1] / SHAPE["vocab_size"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=["1.5b", "7b"], default="1.5b")
    parser.add_argument("--model", type=Path, help="made if it is missing (default: runs/random-SIZE)")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="any will do")
    parser.add_argument("--steps", type=int, default=2 * BLOCK)
    parser.add_argument("--make-only", action="store_true")
    flags = parser.parse_args()
    large = flags.size == "7b"
    flags.model = flags.model or Path(f"runs/random-{flags.size}")
    if flags.make_only:
        make_model(flags.model, flags.tokenizer, SHAPE | LARGE if large else SHAPE)
        return
    if not flags.model.exists():  # in a subprocess, so that its GPU memory is freed
        subprocess.run([sys.executable, *sys.argv, "--make-only"], check=True)

    graph, model = Pipeline(), str(flags.model)
    generator = graph.add(Generator(model, rollout))
    prompt, groups, size = (16384 - COMPLETION, 2, 2) if large else (2048, 4, 8)
    rows = [{"seed": seed, "length": prompt} for seed in range(1000)]
    sampling = Sampling(max_new_tokens=COMPLETION)
    buffer = graph.add(Buffer(rows, groups, size, sampling, max_prompt_tokens=prompt))
    graph.chain(
        buffer.leases,
        generator,
        buffer,
        graph.add(Learner(model, lora=Lora() if large else None, checkpoint_every=0)),
        graph.add(Broadcaster()),
        generator.weights,
    )
    with tempfile.TemporaryDirectory() as out:
        steps = graph.run(steps=flags.steps, out=out).metrics
    print(
        json.dumps(speed(steps, BLOCK) | {"learner_peak_gib": (steps[-1]["learner_peak_bytes"] or 0) / 2**30})
    )


if __name__ == "__main__":
    main()
