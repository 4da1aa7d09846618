"""The timeline, which shows how far sampling, training and weight transfers overlap."""

from collections.abc import Callable
from pathlib import Path

from asyncrl.errors import require
from asyncrl.report.digest import Digest, digest, window_span
from asyncrl.report.svg import WIDE, box, colour, figure, scale, standalone, text, ticks

_LABELS, _MARGIN, _LANE = 96, 12, 4


def timeline_svg(folder: str | Path) -> str:
    """Returns the run's timeline as the text of an SVG file."""
    drawing = timeline(digest(folder, Path(folder).resolve().name), standalone)
    require(drawing, f"the run in {folder} has no step to draw yet")
    return drawing


def timeline(run: Digest, frame: Callable[[str, float, float, list[str]], str] = figure) -> str:
    """Draws training, weight transfers and each generator's groups over time, coloured by version."""
    start, end = window_span(run.window)
    if end <= start:
        return ""

    def x(seconds: float) -> float:
        return scale(min(max(seconds, start), end), [start, end], _LABELS, WIDE - _MARGIN)

    def bar(began: float, ended: float, y: float, height: float, fill: str, tip: str) -> str:
        return box(x(began), y, max(x(ended) - x(began) - 0.5, 1), height, fill, tip)

    parts = [text(_LABELS - 8, 16, "learner", "end"), text(_LABELS - 8, 40, "weights", "end")]
    made = {step["step"]: step["elapsed"] for step in run.steps}
    for step in run.window:
        number, ended = step["step"], step["elapsed"]
        parts.append(bar(ended - step["train_seconds"], ended, 2, 20, colour(number), f"step {number}"))
        for generator, version, loaded in step.get("weights_loaded", ()):
            tip = f"version {version} to generator {generator}"
            parts.append(bar(min(made.get(version, loaded), loaded), loaded, 28, 16, colour(version), tip))

    y = 54
    for generator in sorted({lease["generator"] for lease in run.leases}):
        parts.append(text(_LABELS - 8, y + 10, f"generator {generator}", "end"))
        lanes: list[float] = []  # when each lane becomes free
        own = (each for each in run.leases if each["generator"] == generator)
        for lease in sorted(own, key=lambda each: each["leased_at"]):
            lane = next((n for n, until in enumerate(lanes) if until <= lease["leased_at"]), len(lanes))
            lanes[lane : lane + 1] = [lease["finished_at"]]
            fate = f"trained in step {lease['step']}" if lease["step"] else lease["outcome"]
            fill = colour(lease["step"]) if lease["step"] else "#999"
            tip = f"{lease['source']} row {lease['row']}, {fate}"
            top = y + _LANE * lane
            parts.append(bar(lease["leased_at"], lease["finished_at"], top, _LANE - 1, fill, tip))
        y += max(_LANE * len(lanes), 14) + 10
    for tick in (each for each in ticks([start, end]) if start <= each <= end):
        parts.append(text(x(tick), y + 10, f"{tick:g} s"))
    steps = f"steps {run.window[0]['step']} to {run.window[-1]['step']}"
    title = f"{run.name}, {steps}. A group has the colour of the step that trains it."
    return frame(title, WIDE, y + 16, parts)
