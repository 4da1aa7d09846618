"""Warms up on a few worked answers, goes on with RL and a curriculum, and keeps the best model.

python examples/sft_then_rl.py [MODEL] [RL_STEPS]
"""

import re
import sys

from asyncrl import Evaluation, Sampling, SingleTurn
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.envs.arithmetic import word_problems
from asyncrl.pipelines import Pipeline

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 22
rows, held_out = word_problems(48), word_problems(100, seed=1)


def worked(row):
    first, second = re.findall(r"\d+", row["question"])
    sign = "+" if "gets" in row["question"] else "-"
    return {"prompt": row["question"], "completion": f"{first} {sign} {second} = {row['answer']}"}


warm_up = Pipeline()
examples = warm_up.add(Buffer([*map(worked, rows)], 8, evaluations=[Evaluation([*map(worked, held_out)])]))
warm_up.connect(examples, warm_up.add(Learner(model, lr=5e-5, checkpoint_every=0)))
start = str(warm_up.run().model)

graph = Pipeline()
generator = graph.add(Generator(start, SingleTurn("gsm8k")))
settings = {"sampling": Sampling(max_new_tokens=16), "evaluations": [Evaluation(held_out, every=8)]}
buffer = graph.add(Buffer(rows, groups_per_step=6, curriculum="signal", **settings))
learner = graph.add(Learner(start, lr=1e-5, keep_best=True, checkpoint_every=0))
graph.chain(buffer.leases, generator, buffer, learner, graph.add(Broadcaster()), generator.weights)
result = graph.run(steps=steps)
print(f"the best model is in {result.best}; accuracy:", *(f"{line['accuracy']:.2f}" for line in result.evals))
