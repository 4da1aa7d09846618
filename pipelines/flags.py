"""The flags of `asyncrl train`, for it and for scripts of your own."""

import argparse
import sys
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NoReturn, get_args, get_type_hints

from msgspec import Struct, structs

from asyncrl.data import load_rows
from asyncrl.envs import arithmetic, gsm8k
from asyncrl.errors import ConfigError, RunError
from asyncrl.evaluation import Evaluation
from asyncrl.ledger import OnStale

GSM8K, WORD_PROBLEMS = "gsm8k", "word-problems"


class Flags(Struct, frozen=True, kw_only=True):
    """Each is annotated with its section of --help, and its help."""

    model: Annotated[str, "task", "a hub name or a folder"] = "Qwen/Qwen2.5-0.5B-Instruct"
    data: Annotated[
        str, "task", f"a JSONL file with a prompt or question column, {GSM8K} or {WORD_PROBLEMS}"
    ] = GSM8K
    eval_data: Annotated[str | None, "task", "likewise; scored greedily before and after training"] = None
    reward: Annotated[str | None, "task", "FILE.py:NAME (default: the number in the answer column)"] = None

    steps: Annotated[int | None, "training", "end after this many steps"] = None
    epochs: Annotated[int | None, "training", "end after this many epochs (default: 1, without --steps)"] = (
        None
    )
    groups_per_step: Annotated[int, "training", "prompts in a batch"] = 64
    group_size: Annotated[int, "training", "samples of each prompt"] = 8
    max_new_tokens: Annotated[int, "training", "the longest completion"] = 512
    temperature: Annotated[float, "training", "for sampling"] = 1.0
    lr: Annotated[float, "training", "the learning rate"] = 3e-6
    seed: Annotated[int, "training", "for the order of rows, and for sampling"] = 0

    max_staleness: Annotated[
        int, "staleness", "the most versions that a sample may lag; 0 is synchronous"
    ] = 4
    on_stale: Annotated[OnStale, "staleness", "wait for a slow group, or drop it"] = "wait"

    engine: Annotated[Literal["auto", "vllm", "transformers"], "running", "auto is vllm on a GPU"] = "auto"
    generators: Annotated[int | None, "running", "engines (default: as many as suit the hardware)"] = None
    learners: Annotated[int, "running", "FSDP ranks"] = 1
    address: Annotated[str | None, "running", "of a Ray cluster (default: start a private one)"] = None
    out: Annotated[
        str | None, "running", "the run's folder, to start or resume in (default: under runs/)"
    ] = None
    checkpoint_every: Annotated[int, "running", "steps between checkpoints; 0 keeps none"] = 25
    dry_run: Annotated[bool, "running", "check everything, print the settings, and start nothing"] = False

    def rows(self) -> list[dict[str, Any]]:
        """What --data names."""
        return _load(self.data, "train")

    def evaluations(self) -> list[Evaluation]:
        """What --eval-data names."""
        return [Evaluation(_load(self.eval_data, "test"))] if self.eval_data else []


PRESETS: dict[str, dict[str, Any]] = {
    "laptop": {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data": WORD_PROBLEMS,
        "steps": 32,
        "groups_per_step": 6,
        "max_new_tokens": 16,
        "lr": 2e-5,
        "checkpoint_every": 50,  # so only at the end: each is 1.6 GB
    }
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)


def parse_flags(argv: Sequence[str] | None = None, *, prog: str | None = None) -> Flags:
    """Read the command line. From here on, a ConfigError or RunError is printed without a traceback."""
    report_plainly()
    parser = _Parser(prog, usage="%(prog)s [flags]", allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument(
        "--preset", choices=PRESETS, help="laptop: a small model and task, for a few minutes on a CPU"
    )
    sections: dict[str, Any] = {}
    hints = get_type_hints(Flags, include_extras=True)
    for field in structs.fields(Flags):
        kind, section, text = get_args(hints[field.name])
        if section not in sections:
            sections[section] = parser.add_argument_group(section)
        text += f" (default: {field.default})" if field.default not in (None, False) else ""
        sections[section].add_argument(f"--{field.name.replace('_', '-')}", help=text, **_parsing(kind))

    given = vars(parser.parse_args(argv))
    preset = dict(PRESETS.get(given.pop("preset", ""), {}))
    if "epochs" in given:  # giving only one limit lifts the other
        preset.pop("steps", None)
    return Flags(**preset | given)


def report_plainly() -> None:
    previous = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        if isinstance(error, ConfigError | RunError):
            print(f"error: {error}", file=sys.stderr)
        elif isinstance(error, KeyboardInterrupt):
            print("interrupted", file=sys.stderr)
        else:
            previous(kind, error, traceback)

    sys.excepthook = report


def _parsing(kind: Any) -> dict[str, Any]:
    if kind is bool:
        return {"action": "store_true"}
    first = (get_args(kind) or [kind])[0]
    if isinstance(first, str):
        return {"choices": get_args(kind)}
    return {"type": first, "metavar": {int: "N", float: "X", str: "NAME"}[first]}


def _load(name: str, split: Literal["train", "test"]) -> list[dict[str, Any]]:
    if name == GSM8K:
        return gsm8k.load(split)
    if name == WORD_PROBLEMS:
        return arithmetic.word_problems(1000) if split == "train" else arithmetic.word_problems(100, seed=1)
    return load_rows(name)
