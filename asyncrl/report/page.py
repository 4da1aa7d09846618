"""Builds the report's HTML. All text from a run must go through `escape`."""

import itertools
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.monitoring.bottleneck import Bottleneck
from asyncrl.monitoring.progress import main_metric
from asyncrl.report import charts
from asyncrl.report.conversations import CONVERSATIONS_HEAD, conversations
from asyncrl.report.digest import SAMPLE_LENGTH, SAMPLE_SIZE, Digest, Line, digest
from asyncrl.report.family import with_parents
from asyncrl.report.graph import graph
from asyncrl.report.svg import colour
from asyncrl.report.timeline import timeline


def write_report(folders: Sequence[str | Path]) -> Path:
    """Writes report.html into the first run's folder, and returns its path. Branches bring their parents."""
    family = with_parents(folders)
    names = [each.name for each in family]
    try:
        runs = [digest(each.path, each.name, each.origin, each.last_step) for each in family]
        shown = _grid(conversations(each.path, each.name) for each in family if not each.last_step)
        sections = {
            "Runs": _table(runs, [_figures(run) for run in runs]),
            "Timeline": "".join(map(timeline, runs)),
            "Where the time goes": _grid(_time(runs)),
            "Learning": _grid(_learning(runs)),
            "Rollbacks": _grid(cell for run in runs for cell in _rollbacks(run)),
            "Staleness and outcomes": "" if all(map(_is_supervised, runs)) else _grid(_staleness(runs)),
            "Graph and settings": _graphs(runs) + _differences(runs) + _grid(map(_settings, runs)),
            "Conversations": shown and CONVERSATIONS_HEAD + shown,
            "Samples": _SAMPLES_HEAD + _grid(map(_samples, runs)),
        }
    except ConfigError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise ConfigError(f"a run's logs are malformed ({error!r}); `asyncrl audit` may say where") from error
    body = "".join(f"<h2>{title}</h2>{content}" for title, content in sections.items() if content)
    before, _, after = Path(__file__).with_name("page.html").read_text("utf-8").partition("<!-- report -->")
    target = Path(folders[0]).expanduser() / "report.html"
    try:
        target.write_text(f"{before}<h1>{escape(', '.join(names))}</h1>{body}{after}", "utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write {target}: {error.strerror}") from None
    return target


_OPTIONAL_ROWS = ("branched from", "best model", "stopped early")  # blank for a run that lacks one
_SAMPLES_HEAD = """<p>Groups drawn evenly from each run, coloured by the version that sampled them.</p>
<input id="find" type="search" placeholder="Show only the groups that contain..." aria-label="Search">"""


def _table(runs: Sequence[Digest], columns: Sequence[dict[str, str]]) -> str:
    head = "".join(f'<th style="color:{colour(n)}">{escape(run.name)}</th>' for n, run in enumerate(runs))
    rows = []
    for name in dict.fromkeys(name for each in sorted(columns, key=len, reverse=True) for name in each):
        missing = "" if name in _OPTIONAL_ROWS else "none yet"
        cells = "".join(f"<td>{escape(each.get(name, missing))}</td>" for each in columns)
        rows.append(f"<tr><th>{escape(name)}</th>{cells}</tr>")
    return f"<table><tr><th></th>{head}</tr>{''.join(rows)}</table>"


def _figures(run: Digest) -> dict[str, str]:
    steps = run.steps
    figures = {"steps": f"{len(steps):,}" + ("" if "finished" in run.record else ", unfinished")}
    origin = run.origin and f"{Path(run.origin.run).name} at step {run.origin.step}"
    notes = zip(_OPTIONAL_ROWS, (origin, run.best, run.record.get("stopped_early")), strict=True)
    figures |= {name: str(note) for name, note in notes if note}
    if not steps:
        return figures
    seconds = max(steps[-1]["elapsed"] - sum(step["elapsed"] for step in run.joint), 1e-4)
    word, key = main_metric(steps[-1])
    values = [y for _, y in _points(steps, "step", key)]
    ends = " → ".join(f"{statistics.fmean(each):.3f}" for each in (values[:4], values[-4:]) if each)
    whole = Bottleneck(steps, window=None, settings=run.record.get("settings"))
    learner = whole.busy.get("learner", sum(step["train_seconds"] for step in steps) / seconds)
    diagnosis = whole.diagnosis
    lag = f"{statistics.fmean(step['lag_mean'] for step in steps):.2f} on average, "
    lag += f"{max(step['lag_max'] for step in steps)} at most, within {steps[-1]['max_staleness']}"
    return figures | {
        "training time": f"{seconds:,.0f} s",
        f"{word}, first and last four steps": ends or "none",
        "trained tokens a second": f"{sum(step['completion_tokens'] for step in steps) / seconds:,.0f}",
        "learner busy": f"{learner:.0%}",
        **({} if _is_supervised(run) else {"lag": lag}),
        **({"bottleneck": diagnosis.sentence} if diagnosis else {}),
    }


def _is_supervised(run: Digest) -> bool:
    return any(step.get("supervised") for step in run.steps[-1:])


def _time(runs: Sequence[Digest]) -> Iterator[str]:
    yield charts.bars("Busy", [Bottleneck(run.steps, window=None).busy for run in runs])
    yield _plot(runs, "Seconds a step", "seconds")
    if any(len({count for _, count in _points(run.steps, "step", "generators")}) > 1 for run in runs):
        yield _plot(runs, "Engines", "generators")


def _learning(runs: Sequence[Digest]) -> Iterator[str]:
    if any(map(_is_supervised, runs)):
        losses = [_points(run.steps, "step", "loss") if _is_supervised(run) else [] for run in runs]
        yield charts.lines("Loss", "step", losses)
    yield _plot(runs, "Reward", "reward_mean")
    by_time = [_points(run.joint + run.steps, "elapsed", "reward_mean") for run in runs]
    yield charts.lines("Reward", "seconds", by_time)
    for name in dict.fromkeys(line["name"] for run in runs for line in run.evals):
        results = [[line for line in run.evals if line["name"] == name] for run in runs]
        for title, key in ((f"Evaluation: {name}", "reward_mean"), (f"Held-out loss: {name}", "loss")):
            yield charts.lines(title, "version", [_points(lines, "version", key) for lines in results])
    yield _plot(runs, "Completion length", "length_mean")
    yield _plot(runs, "Entropy", "entropy")


def _rollbacks(run: Digest) -> Iterator[str]:
    for each in run.rollbacks:
        title = f"{run.name}: back to step {each.rollback.to_version}, discarding {len(each.steps)} steps"
        word, key = main_metric((each.steps or run.steps or [{}])[-1])
        kept, discarded = (_points(steps, "step", key) for steps in (run.steps, each.steps))
        chart = charts.lines(f"{word.capitalize()}, as kept and as discarded", "step", [kept, discarded])
        labels = enumerate(("kept", "discarded"))
        legend = (f'<span style="color:{colour(n)}">{label}</span>' for n, label in labels)
        cause = escape(f"{each.rollback.cause}. The logs are in rollbacks/{each.folder}.")
        yield f"<div><h3>{escape(title)}</h3><p>{cause}</p>{chart}<small>{', '.join(legend)}</small></div>"


def _staleness(runs: Sequence[Digest]) -> Iterator[str]:
    yield _plot(runs, "Mean lag", "lag_mean")
    yield _plot(runs, "Logprob gap between sampler and learner", "logprob_gap_mean")
    lags = [{f"lag {lag}": count for lag, count in run.lags.items()} for run in runs]
    yield charts.shares("Trained trajectories", lags)
    yield charts.shares("Groups", [run.outcomes for run in runs])


def _graphs(runs: Sequence[Digest]) -> str:
    """Draws each distinct graph once."""
    names: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for run in runs:
        names[tuple(run.record.get("settings", {}).get("edges", ()))].append(run.name)
    return "".join(graph(", ".join(each), edges) for edges, each in names.items())


def _differences(runs: Sequence[Digest]) -> str:
    flat = [dict(_flatten(run.record["settings"])) if "settings" in run.record else {} for run in runs]
    known = [each for each in flat if each]
    names = dict.fromkeys(name for each in known for name in each if name != "edges")
    differing = [name for name in names if len({each.get(name) for each in known}) > 1]
    columns = [{name: each.get(name, "") for name in differing} for each in flat]
    return f"<h3>Settings that differ</h3>{_table(runs, columns)}" if differing else ""


def _flatten(settings: Line, prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, "" if name == "nodes" else f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", json.dumps(value)


def _settings(run: Digest) -> str:
    dump = escape(json.dumps(run.record.get("settings", {}), indent=2))
    return f"<details><summary>All settings of {escape(run.name)}</summary><pre>{dump}</pre></details>"


def _samples(run: Digest) -> str:
    groups = "".join(_group(line, not _is_supervised(run)) for line in run.samples)
    return f"<div><h3>{escape(run.name)}</h3>{groups}</div>"


def _group(line: Line, was_sampled: bool) -> str:
    fate = f"step {line['step']}" if line["step"] else line["outcome"]
    rewards = " ".join(_reward(each) for each in line["trajectories"][:SAMPLE_SIZE])
    summary = escape(f"{fate}: {line['source']} row {line['row']}" + f", rewards {rewards}" * was_sampled)
    reason = f"<pre>{escape(line['reason'][:SAMPLE_LENGTH])}</pre>" if line.get("reason") else ""
    texts = "".join(_trajectory(each, was_sampled) for each in line["trajectories"][:SAMPLE_SIZE])
    return f'<details class="group"><summary>{summary}</summary>{reason}{texts}</details>'


def _trajectory(trajectory: Line, was_sampled: bool) -> str:
    text, spans = trajectory["text"], trajectory["versions"]
    more = "\N{HORIZONTAL ELLIPSIS}" * (len(text) > SAMPLE_LENGTH)
    if not was_sampled:
        return f"<pre>{escape(text[:SAMPLE_LENGTH])}{more}</pre>"
    runs = trajectory.get("text_versions") or spans  # character spans, if logged; else estimate from tokens
    total = sum(count for _, count in runs) or 1
    ends = [min(len(text) * n // total, SAMPLE_LENGTH) for n in itertools.accumulate(n for _, n in runs)]
    pieces = "".join(
        f'<span style="background:{colour(int(version))}40" title="version {int(version)}">'
        f"{escape(text[start:end])}</span>"
        for (version, _), (start, end) in zip(runs, itertools.pairwise([0, *ends]), strict=True)
    )
    versions = ", ".join(f"{count} tokens of version {version}" for version, count in spans)
    if len(spans) > 1 and "text_versions" not in trajectory:
        versions += "; the colours are placed in proportion"
    return f"<small>reward {_reward(trajectory)}; {escape(versions)}</small><pre>{pieces}{more}</pre>"


def _reward(trajectory: Line) -> str:
    return "none" if trajectory["reward"] is None else f"{trajectory['reward']:.3g}"


def _plot(runs: Sequence[Digest], title: str, metric: str) -> str:
    return charts.lines(title, "step", [_points(run.joint + run.steps, "step", metric) for run in runs])


def _points(lines: Sequence[Line], x: str, y: str) -> list[charts.Point]:
    return [(line[x], line[y]) for line in lines if line.get(y) is not None]


def _grid(cells: Any) -> str:
    content = "".join(cells)
    return content and f'<div class="columns">{content}</div>'
