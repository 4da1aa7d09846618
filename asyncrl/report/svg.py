"""SVG primitives."""

import math
from collections.abc import Sequence
from html import escape

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#56b4e9", "#e69f00")  # the Okabe-Ito palette
WIDE = 1080  # the width of a full-page drawing


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def ticks(values: Sequence[float]) -> list[float]:
    """Returns round numbers that span the values."""
    low, high = min(values), max(values)
    rough = (high - low) / 5 or 0.2
    step = next(s for s in (n * 10.0 ** math.floor(math.log10(rough)) for n in (1, 2, 5, 10)) if s >= rough)
    first = math.floor(low / step)
    return [n * step for n in range(first, max(math.ceil(high / step), first + 1) + 1)]


def scale(value: float, span: Sequence[float], start: float, end: float) -> float:
    return start + (value - span[0]) / (span[-1] - span[0]) * (end - start)


def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, fill: str, tip: str) -> str:
    size = f'x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}"'
    return f'<rect {size} fill="{fill}"><title>{escape(tip)}</title></rect>'


def figure(title: str, width: float, height: float, parts: Sequence[str]) -> str:
    head = f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">'
    return f"<figure><figcaption>{escape(title)}</figcaption>{head}{''.join(parts)}</svg></figure>"


def standalone(title: str, width: float, height: float, parts: Sequence[str]) -> str:
    """Returns a complete SVG file, with a white background so that it is legible on dark pages."""
    head = f'xmlns="http://www.w3.org/2000/svg" viewBox="-8 -34 {width + 16} {height + 42}" role="img"'
    style = 'font-family="system-ui, sans-serif" font-size="12" fill="#333"'
    paper = '<rect x="-8" y="-34" width="100%" height="100%" rx="6" fill="#fff"/>'
    return "\n".join([f"<svg {head} {style}>", paper, text(4, -14, title, "start"), *parts, "</svg>\n"])
