"""A skyrl-gym environment, on rows in SkyRL's format. The model has two tries at each problem.

pip install skyrl-gym
python examples/skyrl_env.py [MODEL] [STEPS]
"""

import sys

import skyrl_gym

from asyncrl import Sampling, Stepwise
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.envs.arithmetic import word_problems
from asyncrl.pipelines import Pipeline

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 6


class Episode:
    def __init__(self, row):
        self.prompt = row["prompt"]
        self.env = skyrl_gym.make(row["env_class"], extras=row)

    def reset(self):
        return self.env.init(self.prompt)[0]

    def step(self, text):
        result = self.env.step(text)
        return result["observations"], result["reward"], result["done"]

    def close(self):
        self.env.close()


# The environment wants answers after "####", so the prompt has an example. load_rows reads SkyRL's files.
SHOWN = [{"role": "user", "content": "What is 1 + 2?"}, {"role": "assistant", "content": "#### 3"}]
rows = [
    {
        "prompt": [*SHOWN, {"role": "user", "content": row["question"]}],
        "env_class": "gsm8k_multi_turn",
        "reward_spec": {"method": "rule", "ground_truth": str(row["answer"])},
        "extra_info": {"max_turns": 2},
    }
    for row in word_problems(1000)
]

graph = Pipeline()
generator = graph.add(Generator(model, Stepwise(Episode)))
buffer = graph.add(Buffer(rows, groups_per_step=2, sampling=Sampling(max_new_tokens=16)))
learner = graph.add(Learner(model, lr=2e-5, checkpoint_every=0))
graph.chain(buffer.leases, generator, buffer, learner, graph.add(Broadcaster()), generator.weights)
graph.run(steps=steps)
