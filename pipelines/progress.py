"""What a run prints."""

import sys
from typing import Any

from asyncrl.actors.buffer import News


class Progress:
    def __init__(self, steps: int | None, *, quiet: bool) -> None:
        self._of = f"/{steps}" if steps else ""
        self._quiet = quiet

    def say(self, text: str) -> None:
        if not self._quiet:
            print(text, flush=True)

    def warn(self, text: str) -> None:
        print(f"warning: {text}", file=sys.stderr, flush=True)

    def show(self, news: News) -> None:
        kind, item = news
        if kind == "warning":
            self.warn(item)
        else:
            self.say(self._step(item) if kind == "metrics" else evaluation_line(item))

    def _step(self, line: dict[str, Any]) -> str:
        parts = [
            f"step {line['step']}{self._of}",
            f"reward {_figure(line['reward_mean'])}",
            f"lag {line['lag_mean']:.1f} (max {line['lag_max']})",
            f"gap {line['logprob_gap_mean']:.4f}",
            f"{line['completion_tokens'] / max(line['seconds'], 1e-4):,.0f} tokens/s",
            f"{line['elapsed']:.0f} s",
        ]
        parts += [f"{n} {name}" for name in ("filtered", "stale", "failed") if (n := line[f"groups_{name}"])]
        failures = {"reward_errors": "reward errors", "rewards_invalid": "invalid rewards"}
        parts += [f"{line[name]} {words}" for name, words in failures.items() if line[name]]
        if line["groups_stale"]:
            parts.append(f"trained completions {line['drop_shortening']:.0%} shorter than offered")
        if line["skipped"]:
            parts.append("update skipped: the gradient was not finite")
        return " | ".join(parts)


def evaluation_line(line: dict[str, Any]) -> str:
    head = line["name"] + (f" at version {line['version']}" if "version" in line else "")
    if line.get("missed"):
        return f"{head}: missed, since the run was stopped before it ended"
    error = f" ± {line['reward_stderr']:.3f}" if "reward_stderr" in line else ""
    parts = [f"{head}: {_figure(line['reward_mean'])}{error} on {line['rows']} rows"]
    parts += [f"{name} {value:.3f}" for name, value in line.items() if name.startswith("pass@")]
    parts += [f"{name.partition('/')[2]} {value:.3f}" for name, value in line.items() if "/" in name]
    if line["rows_failed"]:
        parts.append(f"{line['rows_failed']} rows failed")
    return " | ".join(parts)


def _figure(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"
