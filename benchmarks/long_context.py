"""A random model of Qwen2.5's shape, trained on long sequences. The last line is JSON.

By default it is 1.5B, trained in full on 4,096 tokens. `--size 7b` takes LoRA steps on 16,384.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from random_qwen import VOCABULARY, ensure
from workload import BLOCK, speed

from asyncrl import Lora, Policy, Sampling
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.pipelines import Pipeline
from asyncrl.types import Row

COMPLETION = 2048


async def rollout(row: Row, policy: Policy) -> float:
    """The reward always varies, so the learner computes every sequence."""
    reply = await policy.sample(random.Random(row["seed"]).choices(range(VOCABULARY), k=row["length"]))
    return reply.tokens[-1] / VOCABULARY


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=["1.5b", "7b"], default="1.5b")
    parser.add_argument("--model", type=Path, help="made if it is missing (default: runs/random-SIZE)")
    parser.add_argument("--steps", type=int, default=2 * BLOCK)
    flags = parser.parse_args()
    large = flags.size == "7b"
    graph, model = Pipeline(), ensure(flags.size, flags.model)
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
