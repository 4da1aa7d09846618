"""A judge as its own stage, with a route that discards groups of identical answers before it.

python examples/judge.py [MODEL]
"""

import asyncio
import sys

from asyncrl import Sampling, SingleTurn
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner, Map
from asyncrl.envs.arithmetic import word_problems
from asyncrl.pipelines import Pipeline

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"


async def ask_judge(question, answer):
    """This stand-in prefers short answers. A real one would call a model or a web service."""
    return {"brevity": -len(answer.split()) / 10}


async def judge(group):
    verdicts = (ask_judge(group.row["question"], trajectory.text) for trajectory in group.trajectories)
    return group.scored(await asyncio.gather(*verdicts))


def all_alike(group):
    return len({trajectory.text for trajectory in group.trajectories}) == 1


graph = Pipeline()
generator = graph.add(Generator(model, SingleTurn()))  # no reward here: the judge gives it
judging = graph.add(Map(judge, concurrency=16, retries=2, rate_limit=20))
discard = graph.add(Map(lambda group: None, name="discard"))  # returning None filters the group out
buffer = graph.add(Buffer(word_problems(100), groups_per_step=4, sampling=Sampling(max_new_tokens=24)))
learner = graph.add(Learner(model, lr=2e-5))
broadcaster = graph.add(Broadcaster())

graph.chain(buffer.leases, generator, judging, buffer, learner, broadcaster, generator.weights)
graph.connect(generator, discard, when=all_alike)
graph.connect(discard, buffer)

graph.run(steps=8)
