"""The `asyncrl` command."""

import sys
from collections.abc import Sequence

from asyncrl import Sampling
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.errors import require
from asyncrl.pipelines import Flags, Pipeline, parse_flags
from asyncrl.pipelines.cli import evaluate as scoring
from asyncrl.pipelines.cli import serve as server
from asyncrl.pipelines.flag_parser import Parser, report_plainly
from asyncrl.pipelines.flags import resolve
from asyncrl.report import write_report
from asyncrl.storage.audit import Violation, check_run

USAGE = """usage: asyncrl COMMAND [flags]

Fully asynchronous reinforcement learning for language models.

commands:
  train    train a model on prompts and a reward
  eval     score a model or an adapter
  serve    serve a model to scripts written for the Tinker SDK
  report   draw one or more runs as a page
  audit    check a run's staleness bound, and that each row was settled once

Each has its own --help."""


def main(argv: Sequence[str] | None = None) -> None:
    command, *flags = (sys.argv[1:] if argv is None else argv) or ["--help"]
    commands = {"train": train, "eval": evaluate, "serve": serve, "report": report, "audit": audit}
    report_plainly()
    if command in ("-h", "--help"):
        print(USAGE)
    else:
        require(command in commands, f"unknown command {command!r}; see asyncrl --help")
        commands[command](flags)


def evaluate(argv: Sequence[str]) -> None:
    parser = Parser(
        "asyncrl eval",
        "--model MODEL --eval-data DATA [flags]",
        "Score a model, an adapter's folder or a run's folder. The last line printed is JSON.",
    )
    parser.add_fields(Flags, only=scoring.FLAGS)
    scoring.score(resolve(vars(parser.parse_args(argv))))


def serve(argv: Sequence[str]) -> None:
    parser = Parser(
        "asyncrl serve", "--model MODEL [flags]", "Serve a model to scripts written for the Tinker SDK."
    )
    parser.add_fields(server.ServeFlags)
    server.serve(server.ServeFlags(**vars(parser.parse_args(argv))))


def report(argv: Sequence[str]) -> None:
    parser = Parser("asyncrl report", "RUN [RUN...]", "Draw one or more runs as a self-contained page.")
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", help="runs' folders; report.html goes into the first"
    )
    print(write_report(parser.parse_args(argv).runs))


def audit(argv: Sequence[str]) -> None:
    parser = Parser(
        "asyncrl audit",
        "RUN",
        "Check a run's staleness bound, and that each row was settled once. Exits 1 at the first violation.",
    )
    parser.add_argument("run", metavar="RUN", help="the run's folder")
    try:
        outcomes = check_run(parser.parse_args(argv).run)
    except Violation as violation:
        sys.exit(f"violation: {violation}")
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()) or "none yet"
    print(f"the bound holds, and each row is settled once: {counts}")


def standard_pipeline(flags: Flags) -> Pipeline:
    """The graph of examples/gsm8k_fully_async.py."""
    graph = Pipeline()
    env = flags.env()
    generator = graph.add(
        Generator(
            flags.model, env, replicas=flags.generators, engine=flags.engine, **flags.more_for(Generator)
        )
    )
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
    learner = graph.add(
        Learner(
            flags.model,
            ranks=flags.learners,
            lr=flags.lr,
            checkpoint_every=flags.checkpoint_every,
            **flags.more_for(Learner),
        )
    )
    graph.chain(buffer.leases, generator, buffer, learner, graph.add(Broadcaster()), generator.weights)
    return graph


def train(argv: Sequence[str]) -> None:
    flags = parse_flags(argv, prog="asyncrl train")
    standard_pipeline(flags).run(
        steps=flags.steps,
        epochs=flags.epochs,
        seed=flags.seed,
        out=flags.out,
        address=flags.address,
        dry_run=flags.dry_run,
        loggers=flags.loggers(),
    )
