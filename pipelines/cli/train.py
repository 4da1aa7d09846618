from collections.abc import Sequence

from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.pipelines import Pipeline, parse_flags
from asyncrl.pipelines.flags import Flags


def main(argv: Sequence[str]) -> None:
    flags = parse_flags(argv, prog="asyncrl train")
    flags.run(build_pipeline(flags))


def build_pipeline(flags: Flags) -> Pipeline:
    """The same graph as examples/gsm8k_fully_async.py."""
    graph = Pipeline()
    generator = graph.add(Generator(flags.model, flags.env(), **flags.settings(Generator)))
    buffer = graph.add(Buffer(flags.sources(), evaluations=flags.evaluations(), **flags.settings(Buffer)))
    learner = graph.add(Learner(flags.model, **flags.settings(Learner)))
    broadcaster = graph.add(Broadcaster(**flags.settings(Broadcaster)))
    graph.chain(buffer.leases, generator, buffer, learner, broadcaster, generator.weights)
    return graph
