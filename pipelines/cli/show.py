"""`asyncrl show`: prints a run's conversations as plain text."""

import argparse
import math
import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Sequence

from asyncrl.errors import require, require_count
from asyncrl.monitoring.transcript_layout import as_text, blocks, title
from asyncrl.pipelines.cli.output import print_text
from asyncrl.pipelines.flag_parser import Parser
from asyncrl.storage.replies import replies
from asyncrl.storage.run_folder import RunFolder
from asyncrl.storage.transcripts import Transcript

_ONLY_REPLIES = "no conversation that was kept matches, so this is the model's text alone, from groups.jsonl"


def main(argv: Sequence[str]) -> None:
    flags = _parse(argv)
    folder = RunFolder(flags.run)
    if not (folder.path / "rollback.json").is_file():
        folder.record()
    try:
        if count := _print(folder.transcripts, flags):
            _note(f"episodes that match: {count:,}{_advice(count, flags.last)}")
        elif not flags.finish and (count := _print(replies(folder), flags)):
            _note(f"{_ONLY_REPLIES}\nepisodes that match: {count:,}{_advice(count, flags.last)}")
        else:
            _note("no episode matches")
    except BrokenPipeError:  # as from `head`; Python would meet it again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser("asyncrl show", "RUN [flags]", "Print a run's conversations. It may still be going.")
    add = parser.add_argument
    add("run", metavar="RUN", help="the run's folder, or one in its rollbacks/")
    add("--step", type=_steps, metavar="N", help="or FIRST-LAST; for an evaluation, its version")
    add("--source", metavar="TEXT", help="the name of a source or an evaluation")
    add("--row", type=int, metavar="N", help="its place in its source, from 0")
    add("--min-reward", type=float, metavar="X", help="only episodes with at least this reward")
    add("--max-reward", type=float, metavar="X", help="only episodes with at most this reward")
    add("--finish", choices=("stop", "length", "limit", "error"), help="how the episode ended")
    add("--last", type=int, metavar="N", help="of those that match; 0 prints them all (default: 10)")
    parser.set_defaults(step=None, source=None, row=None, finish=None, last=10)
    parser.set_defaults(min_reward=-math.inf, max_reward=math.inf)
    flags = parser.parse_args(argv)
    require_count(0, **{"--last": flags.last, "--row": flags.row})
    least, most = flags.min_reward, flags.max_reward
    require(least <= most, f"no reward is from --min-reward {least:g} to --max-reward {most:g}")
    return flags


def _steps(text: str) -> range:
    found = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    if not found or not (steps := range(int(found[1]), int(found[2] or found[1]) + 1)):
        raise argparse.ArgumentTypeError(f"needs a step, or a range such as 10-20, not {text!r}")
    return steps


def _matches(transcript: Transcript, flags: argparse.Namespace) -> bool:
    least, most, reward = flags.min_reward, flags.max_reward, transcript.reward
    exact = ("source", "row", "finish")
    return (
        (flags.step is None or transcript.step in flags.step)
        and all(getattr(flags, name) in (None, getattr(transcript, name)) for name in exact)
        and ((least, most) == (-math.inf, math.inf) or (reward is not None and least <= reward <= most))
    )


def _print(transcripts: Iterable[Transcript], flags: argparse.Namespace) -> int:
    """Returns how many match."""
    matching = enumerate((each for each in transcripts if _matches(each, flags)), 1)
    count = 0
    for count, transcript in deque(matching, flags.last) if flags.last else matching:  # noqa: B007
        print_text(as_text(title(transcript), blocks(transcript)))
    return count


def _advice(count: int, last: int) -> str:
    return f"; these are the last {last}, and --last 0 prints them all" * (0 < last < count)


def _note(text: str) -> None:
    print(text, file=sys.stderr)
