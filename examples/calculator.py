"""A tool over several turns: the model may use a calculator before it answers.

python examples/calculator.py [MODEL] [STEPS]
"""

import json
import operator
import random
import sys
from typing import Literal

from asyncrl import Limits, Reward, Sampling, ToolUse
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.pipelines import Pipeline

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 6


def calculate(a: int, op: Literal["+", "-", "*"], b: int) -> int:
    """Work out a op b."""
    return {"+": operator.add, "-": operator.sub, "*": operator.mul}[op](a, b)


def used_the_tool(completion, row, trajectory):
    return float(trajectory.info.get("tool_calls", 0) > trajectory.info.get("tool_errors", 0))


def shown(a, b):
    """A few-shot example, since a model this small was never trained to call tools."""
    call = json.dumps({"name": "calculate", "arguments": {"a": a, "op": "*", "b": b}})
    return [
        {"role": "user", "content": f"What is {a} * {b}?"},
        {"role": "assistant", "content": f"<tool_call>{call}</tool_call>"},
        {"role": "tool", "content": str(a * b)},
        {"role": "assistant", "content": f"It is {a * b}."},
    ]


def problems():
    """Rows may come from an iterator that never ends."""
    rng = random.Random(0)
    while True:
        a, b = rng.randint(11, 99), rng.randint(11, 99)
        yield {"prompt": [*shown(12, 34), *shown(56, 17), shown(a, b)[0]], "answer": a * b}


env = ToolUse([calculate], ["gsm8k", Reward(used_the_tool, weight=0.2)])

graph = Pipeline()
generator = graph.add(Generator(model, env, limits=Limits(turns=3, tokens=80)))
buffer = graph.add(Buffer(problems(), groups_per_step=2, sampling=Sampling(max_new_tokens=48)))
learner = graph.add(Learner(model, lr=2e-5, checkpoint_every=0))
graph.chain(buffer.leases, generator, buffer, learner, graph.add(Broadcaster()), generator.weights)
graph.run(steps=steps)
