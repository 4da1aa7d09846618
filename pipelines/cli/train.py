from collections.abc import Sequence

from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.pipelines import Pipeline, parse_flags


def main(argv: Sequence[str]) -> None:
    """Runs the same graph as examples/gsm8k_fully_async.py."""
    flags, graph = parse_flags(argv, prog="asyncrl train"), Pipeline()
    generator = graph.add(Generator(flags.model, flags.env(), **flags.settings(Generator)))
    buffer = graph.add(Buffer(flags.sources(), evaluations=flags.evaluations(), **flags.settings(Buffer)))
    learner = graph.add(Learner(flags.model, **flags.settings(Learner)))
    broadcaster = graph.add(Broadcaster(**flags.settings(Broadcaster)))
    graph.chain(buffer.leases, generator, buffer, learner, broadcaster, generator.weights)
    flags.run(graph)
