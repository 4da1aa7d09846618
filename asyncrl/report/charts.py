"""Charts, as inline SVG."""

import math
import statistics
from collections.abc import Mapping, Sequence

from asyncrl.report.svg import box, colour, figure, scale, text, ticks

Point = tuple[float, float]

MAX_POINTS = 300
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN, _LABELS = 520, 250, 52, 36, 12, 96


def lines(title: str, x_label: str, series: Sequence[Sequence[Point]]) -> str:
    """Draws a line for each run. Long series are averaged in blocks."""
    series = [_downsample(points) for points in series]
    every = [point for points in series for point in points]
    if not every:
        return ""
    xs, ys = (ticks([0, *(point[axis] for point in every)]) for axis in (0, 1))

    def place(x: float, y: float) -> Point:
        return scale(x, xs, _LEFT, _WIDTH - 2 * _MARGIN), scale(y, ys, _HEIGHT - _BOTTOM, _MARGIN)

    parts = [text(_WIDTH / 2, _HEIGHT - 2, x_label)]
    parts += [text(place(x, 0)[0], _HEIGHT - _BOTTOM + 16, f"{x:g}") for x in xs]
    for y in ys:
        height = place(0, y)[1]
        parts.append(f'<path class="grid" d="M{_LEFT} {height:.1f}H{_WIDTH - 2 * _MARGIN}"/>')
        parts.append(text(_LEFT - 6, height + 4, f"{y:g}", "end"))
    for number, points in enumerate(series):
        placed = [place(*point) for point in points]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in placed)
        parts.append(f'<polyline points="{path}" stroke="{colour(number)}"/>')
        dots = placed if len(placed) < 12 else []
        parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour(number)}"/>' for x, y in dots]
    return figure(title, _WIDTH, _HEIGHT, parts)


def shares(title: str, runs: Sequence[Mapping[str, int]]) -> str:
    """Draws a bar chart of each label's share of its run's total."""
    totals = [sum(counts.values()) or 1 for counts in runs]
    fractions = [{k: n / total for k, n in run.items()} for run, total in zip(runs, totals, strict=True)]
    return bars(title, fractions, runs)


def bars(title: str, runs: Sequence[Mapping[str, float]], counts: Sequence[Mapping[str, int]] = ()) -> str:
    """Draws a bar chart of values from 0 to 1, with a bar for each label and run."""
    labels = list(dict.fromkeys(label for run in runs for label in run))
    parts, y = [], 4
    for label in labels:
        parts.append(text(_LABELS + 8, y + 12, label[:18], "end"))
        for number, run in enumerate(runs):
            share = run.get(label, 0)
            words = f"{counts[number].get(label, 0):,} ({share:.0%})" if counts else f"{share:.0%}"
            parts.append(box(_LABELS + 16, y, 290 * share, 14, colour(number), label))
            parts.append(text(_LABELS + 22 + 290 * share, y + 12, words, "start"))
            y += 16
        y += 6
    return figure(title, _WIDTH, y, parts) if labels else ""


def _downsample(points: Sequence[Point]) -> list[Point]:
    size = math.ceil(len(points) / MAX_POINTS) or 1
    blocks = (points[first : first + size] for first in range(0, len(points), size))
    return [(block[-1][0], statistics.fmean(y for _, y in block)) for block in blocks]
