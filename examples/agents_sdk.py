"""Trains an agent of the openai-agents package. Only its client's base URL belongs to asyncrl.

pip install openai-agents
python examples/agents_sdk.py [MODEL] [STEPS]
"""

import sys

from agents import Agent, ModelBehaviorError, OpenAIProvider, RunConfig, Runner, function_tool
from openai import AsyncOpenAI

from asyncrl import Limits, Sampling
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.envs import gsm8k
from asyncrl.envs.arithmetic import word_problems
from asyncrl.pipelines import Pipeline

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 6


@function_tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


agent = Agent("Solver", instructions="Answer briefly.", tools=[add])


async def rollout(row, policy):
    async with AsyncOpenAI(base_url=policy.base_url, api_key="unused") as client:
        config = RunConfig(model_provider=OpenAIProvider(openai_client=client), tracing_disabled=True)
        try:
            result = await Runner.run(agent, row["question"], run_config=config)
        except ModelBehaviorError:  # such as a call of no tool; an episode that raises teaches nothing
            return 0
    return gsm8k.score(result.final_output, row["answer"])


graph = Pipeline()
generator = graph.add(Generator(model, rollout, limits=Limits(turns=4)))
buffer = graph.add(Buffer(word_problems(1000), groups_per_step=2, sampling=Sampling(max_new_tokens=32)))
learner = graph.add(Learner(model, lr=2e-5, checkpoint_every=0))
graph.chain(buffer.leases, generator, buffer, learner, graph.add(Broadcaster()), generator.weights)
graph.run(steps=steps)
