"""Train a model on GSM8K, sampling and learning at the same time.

python examples/gsm8k_fully_async.py --eval-data gsm8k    # on a GPU
python examples/gsm8k_fully_async.py --preset laptop      # on a CPU, with easier problems
"""

from asyncrl import Sampling
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.pipelines import Pipeline, parse_flags

flags = parse_flags()
graph = Pipeline()

# An episode asks one question and marks the answer. This is SingleTurn(gsm8k.reward), unless --reward names
# a function(completion, row) of your own.
env = flags.env()

# Generators play episodes without a break. New weights arrive between two tokens.
generator = graph.add(
    Generator(flags.model, env, replicas=flags.generators, engine=flags.engine, **flags.more_for(Generator))
)

# The buffer leases questions to the generators and gathers the answers into batches.
# It paces them so that nothing is trained on more than max_staleness versions after it was sampled.
buffer = graph.add(
    Buffer(
        flags.sources(),
        groups_per_step=flags.groups_per_step,
        group_size=flags.group_size,
        sampling=Sampling(max_new_tokens=flags.max_new_tokens, temperature=flags.temperature),
        max_staleness=flags.max_staleness,
        on_stale=flags.on_stale,
        evaluations=flags.evaluations(),
        **flags.more_for(Buffer),
    )
)

# The learner moves the model towards the better answers of each group, and each step makes a version.
learner = graph.add(
    Learner(
        flags.model,
        ranks=flags.learners,
        lr=flags.lr,
        checkpoint_every=flags.checkpoint_every,
        **flags.more_for(Learner),
    )
)

# The broadcaster brings each generator the newest version.
broadcaster = graph.add(Broadcaster())

# The edges decide where data goes. A stage of your own would stand between generator and buffer.
graph.chain(buffer.leases, generator, buffer, learner, broadcaster, generator.weights)

graph.run(
    steps=flags.steps,
    epochs=flags.epochs,
    seed=flags.seed,
    out=flags.out,
    address=flags.address,
    dry_run=flags.dry_run,
    loggers=flags.loggers(),
)
