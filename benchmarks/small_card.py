"""Trains a random Qwen2.5-1.5B, colocated with its engine on a GPU with 24 GB free. The last line is JSON.

A ballast process holds the rest of the GPU's memory. The reported peak is the GPU's total minus that.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from long_context import rollout

from asyncrl import Lora, Sampling
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.pipelines import Pipeline

BALLAST = """
import sys, torch
held = torch.empty(torch.cuda.mem_get_info()[0] - int(float(sys.argv[1]) * 1e9), dtype=torch.uint8, device=0)
print(flush=True)
sys.stdin.read()
"""
WATCH = "nvidia-smi --id=0 --query-gpu=memory.used --format=csv,noheader,nounits --loop-ms=50"


def train(model: str, *, lora: bool) -> list[dict]:
    """Full fine-tuning makes the engine and learner alternate. With LoRA both would fit, so force it."""
    learner = Learner(
        model,
        lora=Lora() if lora else None,
        lr=1e-3 if lora else 1e-4,  # high, so that stale engine weights would show in the logprob gap
        offload_optimizer=not lora,
        take_turns=lora or None,
        checkpoint_every=0,
    )
    graph = Pipeline()
    generator = graph.add(Generator(model, rollout))
    rows = [{"seed": seed, "length": 512} for seed in range(100)]
    buffer = graph.add(Buffer(rows, 4, 8, Sampling(max_new_tokens=512), max_prompt_tokens=512))
    graph.chain(
        buffer.leases, generator, buffer, graph.add(learner), graph.add(Broadcaster()), generator.weights
    )
    with tempfile.TemporaryDirectory() as out:
        return graph.run(steps=5, out=out).metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="runs/random-1.5b", help="from random_qwen.py")
    parser.add_argument("--free-gb", default="24")
    parser.add_argument("--lora", action="store_true")
    flags = parser.parse_args()
    if not Path(flags.model).is_dir():
        parser.error(f"there is no {flags.model}; run benchmarks/random_qwen.py 1.5b {flags.model} first")

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", BALLAST, flags.free_gb], **pipes) as ballast:
        ballast.stdout.readline()
        with subprocess.Popen(WATCH.split(), **pipes) as watch:
            used = [int(watch.stdout.readline())]
            (reader := threading.Thread(target=lambda: used.extend(map(int, watch.stdout)))).start()
            try:
                steps = train(flags.model, lora=flags.lora)
            finally:
                watch.terminate()
                reader.join()
    result = {name: [round(step[name], 4) for step in steps] for name in ("logprob_gap_mean", "seconds")}
    result["learner_peak_gb"] = steps[-1]["learner_peak_bytes"] / 1e9
    print(json.dumps(result | {"peak_gb": (max(used) - used[0]) * 2**20 / 1e9}))


if __name__ == "__main__":
    main()
