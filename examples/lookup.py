"""Teaches a small model a task of three turns: two calls, of which the second needs the first's result.

python examples/lookup.py --model HuggingFaceTB/SmolLM2-360M-Instruct --steps 80     # and any other flags
"""

import random
import sys

from asyncrl import ToolUse
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.pipelines import Pipeline, parse_flags

CITIES = "Accra Berlin Cairo Delhi Dublin Hanoi Lagos Lima Madrid Oslo Paris Quito Rome Seoul Tokyo".split()


async def find_order(order: int) -> dict:
    """Look up an order."""
    facts = random.Random(f"order {order}")
    return {"seller": facts.randrange(100, 1000), "buyer": facts.randrange(100, 1000)}


async def find_person(person: int) -> dict:
    """Look up a buyer or a seller."""
    return {"city": random.Random(f"person {person}").choice(CITIES)}


async def correct(completion, row):
    """The answer names the right city and no other. A guess is right one time in fifteen."""
    person = (await find_order(row["order"]))[row["role"]]
    return float([city for city in CITIES if city in completion] == [(await find_person(person))["city"]])


def question(order, role):
    return {"role": "user", "content": f"Where does the {role} of order {order} live?"}


def exchange(name, arguments, result):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}]


# Without worked examples, a model this small never makes the second call, so it has nothing to learn from.
SHOWN = [
    question(1207, "buyer"),
    *exchange("find_order", {"order": 1207}, '{"seller": 512, "buyer": 348}'),
    *exchange("find_person", {"person": 348}, '{"city": "Lisbon"}'),
    {"role": "assistant", "content": "In Lisbon."},
    question(1934, "seller"),
    *exchange("find_order", {"order": 1934}, '{"seller": 775, "buyer": 160}'),
    *exchange("find_person", {"person": 775}, '{"city": "Manila"}'),
    {"role": "assistant", "content": "In Manila."},
]
orders = random.Random(0).sample(range(2000, 10_000), 4000)
rows = [
    {"prompt": [*SHOWN, question(order, role)], "order": order, "role": role}
    for order, role in zip(orders, ["buyer", "seller"] * 2000, strict=True)
]
env = ToolUse([find_order, find_person], correct)

defaults = "--max-new-tokens 48 --max-turns 4 --groups-per-step 16 --lr 1e-5".split()
flags = parse_flags([*defaults, *sys.argv[1:]])
graph = Pipeline()
generator = graph.add(Generator(flags.model, env, **flags.settings(Generator)))
buffer = graph.add(Buffer(rows, **flags.settings(Buffer)))
learner = graph.add(Learner(flags.model, **flags.settings(Learner)))
graph.chain(buffer.leases, generator, buffer, learner, graph.add(Broadcaster()), generator.weights)
flags.run(graph)
