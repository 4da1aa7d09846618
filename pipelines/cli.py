"""The `asyncrl` command."""

import sys
from collections.abc import Sequence

from asyncrl import Sampling, SingleTurn
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.envs import gsm8k
from asyncrl.pipelines import Flags, Pipeline, parse_flags

USAGE = """usage: asyncrl COMMAND [flags]

  train    train a model on prompts and a reward (see asyncrl train --help)"""


def main(argv: Sequence[str] | None = None) -> None:
    command, *flags = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print(USAGE)
    elif command == "train":
        train(parse_flags(flags, prog="asyncrl train"))
    else:
        sys.exit(f"error: unknown command {command!r}; see asyncrl --help")


def standard_pipeline(flags: Flags) -> Pipeline:
    """The graph of examples/gsm8k_fully_async.py."""
    graph = Pipeline()
    env = SingleTurn(flags.reward or gsm8k.reward)
    generator = graph.add(Generator(flags.model, env, replicas=flags.generators, engine=flags.engine))
    buffer = graph.add(
        Buffer(
            flags.rows(),
            groups_per_step=flags.groups_per_step,
            group_size=flags.group_size,
            sampling=Sampling(max_new_tokens=flags.max_new_tokens, temperature=flags.temperature),
            max_staleness=flags.max_staleness,
            on_stale=flags.on_stale,
            evaluations=flags.evaluations(),
        )
    )
    learner = graph.add(
        Learner(flags.model, ranks=flags.learners, lr=flags.lr, checkpoint_every=flags.checkpoint_every)
    )
    graph.chain(buffer.leases, generator, buffer, learner, graph.add(Broadcaster()), generator.weights)
    return graph


def train(flags: Flags) -> None:
    standard_pipeline(flags).run(
        steps=flags.steps,
        epochs=flags.epochs,
        seed=flags.seed,
        out=flags.out,
        address=flags.address,
        dry_run=flags.dry_run,
    )
