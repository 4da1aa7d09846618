"""Prints a line of progress for each step, and feeds the loggers. `live` has the terminal view."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from asyncrl.monitoring.bottleneck import Bottleneck
from asyncrl.monitoring.loggers import Logger, Loggers
from asyncrl.storage.run_folder import RunFolder
from asyncrl.utils.queues import Depths
from asyncrl.utils.terminal import escape_control_chars

News = tuple[str, Any]  # a logger's kind and line, or a "warning"


class Progress:
    wants_depths = False

    def __init__(self, steps: int | None, *, quiet: bool, loggers: Sequence[Logger] = ()) -> None:
        self._of = f"/{steps}" if steps else ""
        self._quiet = quiet
        self._loggers = Loggers(loggers, self.warn)
        self._bottleneck = Bottleneck()  # of the steps that were printed
        self._warned_early: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wraps the whole run, from before the actors start until they have all exited."""
        try:
            yield
            if diagnosis := self._bottleneck.diagnosis:
                self.say(diagnosis.sentence)
        finally:
            self._loggers.close()

    def phase(self, text: str, parts: Sequence[str] = ()) -> None:
        """Called when a start-up phase begins. It ends once `started` is called for each of `parts`."""

    def started(self, part: str) -> None:
        pass

    def begin(self, folder: RunFolder, settings: dict[str, Any], steps: int | None) -> None:
        """Called when every actor is ready. `steps` is the planned number of steps, if known."""
        self._bottleneck = Bottleneck(settings=settings)
        self._loggers.start(folder.path, settings)

    def gauge(self, depths: dict[str, Depths]) -> None:
        """Receives each node's queue depths, if `wants_depths` is set."""

    def say(self, text: str) -> None:
        if not self._quiet:
            print(escape_control_chars(text), flush=True)

    def warn(self, text: str) -> None:
        print(f"warning: {escape_control_chars(text)}", file=sys.stderr, flush=True)

    def warn_early(self, text: str) -> None:
        """Warns before the run of something that it will report too, which is then not repeated."""
        self._warned_early.add(text)
        self.warn(text)

    def show(self, news: News) -> None:
        if news[0] != "warning":
            self._loggers.log(*news)
        self._tell(news)

    def _tell(self, news: News) -> None:
        kind, item = news
        if kind == "warning":
            if item not in self._warned_early:
                self.warn(item)
        elif kind == "evals":
            self.say(evaluation_line(item))
        elif kind == "metrics":
            self._bottleneck.add(item)
            self.say(self._step(item))

    def _step(self, line: dict[str, Any]) -> str:
        parts = [f"step {line['step']}{self._of}"]
        if line.get("supervised"):
            parts.append(f"loss {figure(line['loss'])}")
        else:
            parts.append(f"reward {figure(line['reward_mean'])}")
            parts.append(f"lag {line['lag_mean']:.1f} (max {line['lag_max']})")
            parts.append(f"gap {line['logprob_gap_mean']:.4f}")
        parts += [
            f"{line['completion_tokens'] / max(line['seconds'], 1e-4):,.0f} tokens/s",
            f"{line['elapsed']:.0f} s",
        ]
        if "curriculum" in line:
            parts.append(f"signal in {line['groups_varied']} of {line['groups']} groups")
        return " | ".join(parts + setbacks(line))


def setbacks(line: dict[str, Any]) -> list[str]:
    """Describes the rows, groups and updates that have been dropped so far."""
    parts = [f"{n} {name}" for name in ("filtered", "stale", "failed") if (n := line[f"groups_{name}"])]
    failures = {"reward_errors": "reward errors", "rewards_invalid": "invalid rewards"}
    parts += [f"{line[name]} {words}" for name, words in failures.items() if line.get(name)]
    if line.get("rows_skipped"):
        parts.append(f"{line['rows_skipped']} rows skipped")
    if line["groups_stale"]:
        parts.append(f"trained completions {line['drop_shortening']:.0%} shorter than offered")
    if line["skipped"]:
        parts.append("update skipped: the gradient was not finite")
    return parts


def evaluation_line(line: dict[str, Any]) -> str:
    head = line["name"] + (f" at version {line['version']}" if "version" in line else "")
    if line.get("missed"):
        return f"{head}: missed, since {line.get('reason', 'the run was stopped')} before it ended"
    error = f" ± {line['reward_stderr']:.3f}" if "reward_stderr" in line else ""
    result = f"loss {figure(line['loss'])}" if "loss" in line else figure(line["reward_mean"])
    parts = [f"{head}: {result}{error} on {line['rows']} rows"]
    parts += [f"{name} {value:.3f}" for name, value in line.items() if name.startswith("pass@")]
    parts += [f"{name.partition('/')[2]} {value:.3f}" for name, value in line.items() if "/" in name]
    parts += [f"{n} {name} failed" for name in ("rows", "samples") if (n := line.get(f"{name}_failed"))]
    return " | ".join(parts)


def figure(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def main_metric(line: dict[str, Any]) -> tuple[str, str]:
    """Returns the word and the key for what a step's line shows first."""
    return ("loss", "loss") if line.get("supervised") else ("reward", "reward_mean")
