"""Trains an unmodified agent that uses the OpenAI client, by giving it another base URL.

pip install openai
python examples/openai_agent.py [MODEL] [STEPS]
"""

import sys

from openai import OpenAI

from asyncrl import Sampling
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.envs import gsm8k
from asyncrl.envs.arithmetic import word_problems
from asyncrl.pipelines import Pipeline

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 6


def agent(client, question):
    """Drafts an answer, and then starts a new conversation to shorten it."""
    messages = [{"role": "user", "content": question}]
    draft = client.chat.completions.create(model="any", messages=messages).choices[0].message.content

    messages = [{"role": "user", "content": f"{question}\nA draft: {draft}\nGive only the number."}]
    chunks = client.chat.completions.create(model="any", messages=messages, max_tokens=8, stream=True)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def rollout(row, policy):
    """Both conversations are recorded, and trained under this one reward. It could be async as well."""
    with OpenAI(base_url=policy.base_url, api_key="unused") as client:
        return gsm8k.score(agent(client, row["question"]), row["answer"])


graph = Pipeline()
generator = graph.add(Generator(model, rollout))
buffer = graph.add(Buffer(word_problems(1000), groups_per_step=2, sampling=Sampling(max_new_tokens=20)))
learner = graph.add(Learner(model, lr=2e-5, checkpoint_every=0))
graph.chain(buffer.leases, generator, buffer, learner, graph.add(Broadcaster()), generator.weights)
graph.run(steps=steps)
