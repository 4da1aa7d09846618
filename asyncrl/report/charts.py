"""Charts, as inline SVG."""

import math
import statistics
from collections.abc import Mapping, Sequence
from html import escape

from asyncrl.report.digest import Digest, window_span

Point = tuple[float, float]

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe and Ito's
MAX_POINTS = 300
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 520, 250, 52, 36, 12
_WIDE, _LABELS, _LANE = 1080, 96, 4


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def lines(title: str, x_label: str, series: Sequence[Sequence[Point]]) -> str:
    """A line for each run. A long one is averaged in blocks."""
    series = [_thin(points) for points in series]
    every = [point for points in series for point in points]
    if not every:
        return ""
    xs, ys = (_ticks([0, *(point[axis] for point in every)]) for axis in (0, 1))

    def place(x: float, y: float) -> Point:
        return _scale(x, xs, _LEFT, _WIDTH - 2 * _MARGIN), _scale(y, ys, _HEIGHT - _BOTTOM, _MARGIN)

    parts = [_text(_WIDTH / 2, _HEIGHT - 2, x_label)]
    parts += [_text(place(x, 0)[0], _HEIGHT - _BOTTOM + 16, f"{x:g}") for x in xs]
    for y in ys:
        height = place(0, y)[1]
        parts.append(f'<path class="grid" d="M{_LEFT} {height:.1f}H{_WIDTH - 2 * _MARGIN}"/>')
        parts.append(_text(_LEFT - 6, height + 4, f"{y:g}", "end"))
    for number, points in enumerate(series):
        placed = [place(*point) for point in points]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in placed)
        parts.append(f'<polyline points="{path}" stroke="{colour(number)}"/>')
        dots = placed if len(placed) < 12 else []
        parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour(number)}"/>' for x, y in dots]
    return _figure(title, _WIDTH, _HEIGHT, parts)


def shares(title: str, runs: Sequence[Mapping[str, int]]) -> str:
    """For each label, a bar for each run: its share of that run's total."""
    labels = list(dict.fromkeys(label for counts in runs for label in counts))
    parts, y = [], 4
    for label in labels:
        parts.append(_text(_LABELS - 24, y + 12, label, "end"))
        for number, counts in enumerate(runs):
            share = counts.get(label, 0) / (sum(counts.values()) or 1)
            parts.append(_box(_LABELS - 16, y, 320 * share, 14, colour(number), label))
            parts.append(
                _text(_LABELS - 10 + 320 * share, y + 12, f"{counts.get(label, 0):,} ({share:.0%})", "start")
            )
            y += 16
        y += 6
    return _figure(title, _WIDTH, y, parts) if labels else ""


def timeline(run: Digest) -> str:
    """Training, weight transfers and each generator's groups on one clock, coloured by version."""
    start, end = window_span(run.window)
    if end <= start:
        return ""

    def box(began: float, ended: float, y: float, height: float, fill: str, tip: str) -> str:
        left, right = (
            _scale(min(max(t, start), end), [start, end], _LABELS, _WIDE - _MARGIN) for t in (began, ended)
        )
        return _box(left, y, max(right - left - 0.5, 1), height, fill, tip)

    parts = [_text(_LABELS - 8, 16, "learner", "end"), _text(_LABELS - 8, 40, "weights", "end")]
    made = {step["step"]: step["elapsed"] for step in run.steps}
    for step in run.window:
        number, ended = step["step"], step["elapsed"]
        parts.append(box(ended - step["train_seconds"], ended, 2, 20, colour(number), f"step {number}"))
        for generator, version, loaded in step.get("weights_loaded", ()):
            tip = f"version {version} to generator {generator}"
            parts.append(box(min(made.get(version, loaded), loaded), loaded, 28, 16, colour(version), tip))

    y = 54
    for generator in sorted({lease["generator"] for lease in run.leases}):
        parts.append(_text(_LABELS - 8, y + 10, f"generator {generator}", "end"))
        lanes: list[float] = []  # until when each is taken
        for lease in sorted(
            (each for each in run.leases if each["generator"] == generator),
            key=lambda each: each["leased_at"],
        ):
            lane = next((n for n, until in enumerate(lanes) if until <= lease["leased_at"]), len(lanes))
            lanes[lane : lane + 1] = [lease["finished_at"]]
            fate = f"trained in step {lease['step']}" if lease["step"] else lease["outcome"]
            fill = colour(lease["step"]) if lease["step"] else "#999"
            tip = f"{lease['source']} row {lease['row']}, {fate}"
            parts.append(
                box(lease["leased_at"], lease["finished_at"], y + _LANE * lane, _LANE - 1, fill, tip)
            )
        y += max(_LANE * len(lanes), 14) + 10
    for tick in (each for each in _ticks([start, end]) if start <= each <= end):
        parts.append(_text(_scale(tick, [start, end], _LABELS, _WIDE - _MARGIN), y + 10, f"{tick:g} s"))
    steps = f"steps {run.window[0]['step']} to {run.window[-1]['step']}"
    return _figure(
        f"{run.name}, {steps}. A group has the colour of the step that trains it.", _WIDE, y + 16, parts
    )


def _thin(points: Sequence[Point]) -> list[Point]:
    size = math.ceil(len(points) / MAX_POINTS) or 1
    blocks = (points[first : first + size] for first in range(0, len(points), size))
    return [(block[-1][0], statistics.fmean(y for _, y in block)) for block in blocks]


def _ticks(values: Sequence[float]) -> list[float]:
    """Round numbers that span the values."""
    low, high = min(values), max(values)
    rough = (high - low) / 5 or 0.2
    step = next(s for s in (n * 10.0 ** math.floor(math.log10(rough)) for n in (1, 2, 5, 10)) if s >= rough)
    first = math.floor(low / step)
    return [n * step for n in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _scale(value: float, span: Sequence[float], start: float, end: float) -> float:
    return start + (value - span[0]) / (span[-1] - span[0]) * (end - start)


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, fill: str, tip: str) -> str:
    size = f'x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}"'
    return f'<rect {size} fill="{fill}"><title>{escape(tip)}</title></rect>'


def _figure(title: str, width: float, height: float, parts: Sequence[str]) -> str:
    drawing = (
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    )
    return f"<figure><figcaption>{escape(title)}</figcaption>{drawing}</figure>"
