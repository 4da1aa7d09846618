"""Counts the bytes of weights that each process sends, and its peak CPU memory. The last line is JSON.

Real FSDP ranks on gloo and transformers engines train a random model, save it and export it. Linux only.
"""

import argparse
import itertools
import json
import os
import socket
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

from asyncrl import Sampling
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.actors.generator import GeneratorActor
from asyncrl.actors.learner import LearnerActor
from asyncrl.pipelines import Pipeline
from asyncrl.pipelines.cluster import ray_cluster
from asyncrl.pipelines.runtime import actor_set

STEPS = 3
SHAPE = {"vocab_size": 2048, "hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 12}


def make_model(folder: Path) -> int:
    """Returns its size in bytes."""
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    model = LlamaForCausalLM(LlamaConfig(num_attention_heads=8, **SHAPE))
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1}, "<unk>"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)
    return 4 * model.num_parameters()


def own_memory() -> int:
    """Leaves out mapped files, such as libraries, which the kernel can take back."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return sum(int(fields[name].split()[0]) << 10 for name in ("RssAnon", "RssShmem"))


def measured(kind: type, folder: Path) -> type:
    class Measured(kind):
        async def start(self, peers):
            import asyncrl.training.fsdp  # noqa: F401  so that the imports are not counted

            self.sent, self.idle, self.peak, send = [], own_memory(), 0, socket.socket.sendall
            # Weights are all that goes through Python's sockets: Ray and gloo have their own.
            socket.socket.sendall = lambda peer, data: self.sent.append(len(data)) or send(peer, data)
            threading.Thread(target=self.watch_memory, daemon=True).start()
            return await super().start(peers)

        def watch_memory(self) -> None:
            while True:
                self.peak = max(self.peak, own_memory() - self.idle)
                time.sleep(0.01)

        async def close(self) -> None:
            figures = {"sent": sum(self.sent) / STEPS, "peak": self.peak}
            (folder / f"{kind.__name__}-{os.getpid()}.json").write_text(json.dumps(figures))
            await super().close()

    return type(kind.__name__, (Measured,), {})  # Ray tells classes apart by name


async def rollout(row, policy) -> float:
    return float((await policy.sample([2 + row["n"], 3])).tokens[0] % 7)


def run(model: str, size: int, ranks: int, engines: int) -> dict[str, float]:
    """Gives the most that any rank and any engine sent for an update, and their peaks, in model sizes."""
    graph = Pipeline()
    generator = graph.add(Generator(model, rollout, engine="transformers", replicas=engines))
    rows = [{"n": number} for number in range(100)]
    buffer = graph.add(Buffer(rows, 8, 2, Sampling(max_new_tokens=2), max_staleness=0))
    learner = graph.add(Learner(model, ranks=ranks, dtype="float32", checkpoint_every=2))
    graph.chain(buffer.leases, generator, buffer, learner, graph.add(Broadcaster()), generator.weights)
    with tempfile.TemporaryDirectory() as folder:
        kinds = {kind.__name__: measured(kind, Path(folder)) for kind in (LearnerActor, GeneratorActor)}
        with mock.patch.multiple(actor_set, **kinds):
            graph.run(steps=STEPS, out=Path(folder, "run"), max_restarts=0, quiet=True)
        result = {"ranks": ranks, "engines": engines}
        for who, kind, count in (("rank", "LearnerActor", ranks), ("engine", "GeneratorActor", engines)):
            processes = [json.loads(path.read_text()) for path in Path(folder).glob(f"{kind}-*")]
            assert len(processes) == count
            for name in ("sent", "peak"):
                result[f"{who}_{name}"] = round(max(each[name] for each in processes) / size, 2)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--engines", type=int, nargs="+", default=[1, 2, 4, 8])
    flags, results = parser.parse_args(), []
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or glibc would keep what has been freed
    with tempfile.TemporaryDirectory() as model, ray_cluster.connect():
        size = make_model(Path(model))
        for ranks, engines in itertools.product(flags.ranks, flags.engines):
            results.append(run(model, size, ranks, engines))
            print(results[-1], flush=True)
    print(json.dumps({"model_bytes": size, "runs": results}))


if __name__ == "__main__":
    main()
