"""Train a model on GSM8K, sampling and learning at the same time.

python examples/gsm8k_fully_async.py --eval-data gsm8k    # on a GPU
python examples/gsm8k_fully_async.py --preset laptop      # on a CPU, with easier problems
"""

from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.pipelines import Pipeline, parse_flags

flags = parse_flags()
graph = Pipeline()

# An episode asks one question and scores the answer. This is SingleTurn(gsm8k.reward), unless --reward names
# a function(completion, row) of your own.
env = flags.env()

# Generators sample without pausing. New weights arrive between two tokens.
generator = graph.add(Generator(flags.model, env, **flags.settings(Generator)))

# The buffer leases questions to the generators and gathers the answers into batches.
# It paces them so that nothing is trained on more than max_staleness versions after it was sampled.
buffer = graph.add(Buffer(flags.sources(), evaluations=flags.evaluations(), **flags.settings(Buffer)))

# The learner moves the model towards the better answers of each group, and each step makes a version.
learner = graph.add(Learner(flags.model, **flags.settings(Learner)))

# The broadcaster brings each generator the newest version.
broadcaster = graph.add(Broadcaster(**flags.settings(Broadcaster)))

# The edges decide where data goes. A stage of your own would stand between generator and buffer.
graph.chain(buffer.leases, generator, buffer, learner, broadcaster, generator.weights)

# This is graph.run(steps=..., out=...) with the flags' values. It also writes them to config.toml.
flags.run(graph)
