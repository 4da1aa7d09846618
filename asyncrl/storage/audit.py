"""Checks a run's logs: the staleness bound holds, and every leased or skipped row is settled once."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

from asyncrl.storage.run_folder import RunFolder
from asyncrl.types import Outcome

Line = Mapping[str, Any]


class Violation(AssertionError):
    """The logs break a guarantee. The message names the first violation."""


def check_run(out: str | Path) -> Counter[str]:
    """Runs `check_history` on a run's folder. The run may still be going."""
    folder = RunFolder(out)
    ended = "finished" in folder.record()
    metrics = list(folder.lines("metrics"))  # read first: a step's groups are written before its metrics
    return check_history(metrics, folder.lines("groups"), ended=ended)


def check_history(metrics: Iterable[Line], groups: Iterable[Line], *, ended: bool = True) -> Counter[str]:
    """Returns group counts by outcome, or raises Violation. Unless `ended`, rows may still be open."""
    try:
        return _check(list(metrics), groups, ended)
    except (LookupError, TypeError, ValueError) as error:
        raise Violation(f"a line is malformed: {error!r}") from error


def _check(steps: list[Line], groups: Iterable[Line], ended: bool) -> Counter[str]:
    for number, line in enumerate(steps, 1):
        _expect(line["step"] == number, f"line {number} of the metrics is step {line['step']}")

    seen: set[tuple[str, int, int]] = set()
    outcomes: Counter[str] = Counter()
    batches: Counter[int] = Counter()
    known = (*get_args(Outcome), "skipped")
    for number, line in enumerate(groups, 1):
        key, outcome = (line["source"], line["epoch"], line["row"]), line["outcome"]
        row = f"line {number} of the groups: {key[0]} row {key[2]} of epoch {key[1]}"
        _expect(key not in seen, f"{row} is settled a second time")
        _expect(outcome in known, f"{row} has the unknown outcome {outcome!r}")
        seen.add(key)
        outcomes[outcome] += 1
        if outcome == "skipped":
            _expect(not line["attempts"] and not line["trajectories"], f"{row} is skipped, and was leased")
        if outcome == "trained" and (ended or line["step"] <= len(steps)):
            step = line["step"]
            _expect(1 <= step <= len(steps), f"{row} is trained in step {step}, which never was")
            _check_lag(row, line, steps[line["step"] - 1]["max_staleness"])
            batches[line["step"]] += 1

    for line in steps:
        step, size = line["step"], line["groups"]
        _expect(batches[step] == size, f"step {step} trained {size} groups, and {batches[step]} are logged")
        _expect(line["lag_max"] <= line["max_staleness"], f"step {step} reports a lag of {line['lag_max']}")
    for line in steps[-1:]:
        for outcome in ("filtered", "stale", "failed"):
            counted = line[f"groups_{outcome}"]
            logged = outcomes[outcome]
            _expect(logged >= counted, f"{counted} groups were {outcome}, and {logged} are logged")
        counted, logged = line.get("rows_skipped", 0), outcomes["skipped"]
        _expect(logged >= counted, f"{counted} rows were skipped, and {logged} are logged")
        leased = line["rows_leased"]
        settled = len(seen) - outcomes["skipped"]
        _expect(not ended or settled >= leased, f"{leased} rows were leased, and only {settled} are settled")
    return outcomes


def _check_lag(row: str, line: Line, bound: int) -> None:
    versions = [version for trajectory in line["trajectories"] for version, _ in trajectory["versions"]]
    _expect(bool(versions), f"{row} is trained, and has no tokens")
    for version in (min(versions), max(versions)):
        lag = line["step"] - 1 - version
        fault = f"{row} is trained in step {line['step']} at lag {lag}"
        _expect(0 <= lag <= bound, f"{fault}; the bound is 0 to {bound}")


def _expect(condition: bool, violation: str) -> None:
    if not condition:
        raise Violation(violation)
