"""The `asyncrl` command."""

import sys
from collections.abc import Sequence

from asyncrl.errors import require
from asyncrl.pipelines.cli import audit, evaluate, plan, probe, report, serve, sft, show, train
from asyncrl.pipelines.flag_parser import report_plainly

USAGE = """usage: asyncrl COMMAND [flags]

Fully asynchronous reinforcement learning for language models.

commands:
  train    train a model on prompts and a reward
  sft      train a model on conversations, or on prompts and completions
  probe    sample a few groups as train would, and say what to change
  plan     show how a run would divide some GPUs, and its memory
  eval     score a model or an adapter
  serve    serve a model to scripts written for the Tinker SDK
  report   draw one or more runs as a page
  audit    check a run's staleness bound, and that each row was settled once
  show     print a run's conversations

Each has its own --help."""


def main(argv: Sequence[str] | None = None) -> None:
    command, *flags = (sys.argv[1:] if argv is None else argv) or ["--help"]
    commands = {
        "train": train,
        "sft": sft,
        "probe": probe,
        "plan": plan,
        "eval": evaluate,
        "serve": serve,
        "report": report,
        "audit": audit,
        "show": show,
    }
    report_plainly()
    if command in ("-h", "--help"):
        print(USAGE)
    else:
        require(command in commands, f"unknown command {command!r}; see asyncrl --help")
        commands[command].main(flags)
