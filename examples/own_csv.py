"""Your own CSV file and rewards: name a country's capital, in as few words as possible.

python examples/own_csv.py [MODEL] [STEPS]
"""

import sys
from pathlib import Path

from asyncrl import Prompt, Reward, Sampling, SingleTurn, load_rows
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.pipelines import Pipeline

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 12


def correct(completion, row):
    return float(row["capital"].casefold() in completion.casefold())


def brief(completion, row):
    return -len(completion.split())


env = SingleTurn(
    [correct, Reward(brief, weight=0.05)],  # summed, and also logged separately
    prompt=Prompt(template="What is the capital of {country}?"),
)
rows = load_rows(Path(__file__).with_name("capitals.csv"))

graph = Pipeline()
generator = graph.add(Generator(model, env))
buffer = graph.add(Buffer(rows, groups_per_step=4, sampling=Sampling(max_new_tokens=16)))
learner = graph.add(Learner(model, lr=2e-5, checkpoint_every=0))
graph.chain(buffer.leases, generator, buffer, learner, graph.add(Broadcaster()), generator.weights)
graph.run(steps=steps)
