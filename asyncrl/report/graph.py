"""A run's graph, drawn from the edges in its settings."""

import re
from collections.abc import Sequence
from graphlib import TopologicalSorter
from html import escape

from asyncrl.report.svg import WIDE, figure, text

_EDGE = re.compile(r"(.+) -> (.+?): (\w+.*)", re.DOTALL)
_HEIGHT, _RISE = 30, 22  # of a box, and between nested arcs


def graph(title: str, arrows: Sequence[str]) -> str:
    """Draws the nodes in a row, with edges that skip nodes above it and backward edges below."""
    edges = [found.groups() for arrow in arrows if (found := _EDGE.fullmatch(arrow))]
    if not edges:
        return ""
    order = _in_order(edges)
    pitch = WIDE / len(order)
    half = min(pitch * 0.3, 80)
    centres = {name: pitch * (place + 0.5) for place, name in enumerate(order)}
    jumps = [order.index(target) - order.index(source) for source, target, _ in edges]
    arcs = sorted(zip(jumps, edges, strict=True), key=lambda pair: abs(pair[0]))  # short first, so they nest
    top = 6 + _RISE * sum(jump > 1 or (jump == 1 and " when " in edge[2]) for jump, edge in arcs)
    over, under = top, top + _HEIGHT

    parts = []
    for name, x in centres.items():
        size = f'x="{x - half:.1f}" y="{top}" width="{2 * half:.1f}" height="{_HEIGHT}" rx="6"'
        parts.append(f'<rect class="node" {size}><title>{escape(name)}</title></rect>')
        parts.append(text(x, top + 19, name[:22]))
    for jump, (source, target, edge_type) in arcs:
        start, end = centres[source], centres[target]
        if jump == 1 and " when " not in edge_type:
            y = top + _HEIGHT / 2
            path = f"M{start + half:.1f} {y}H{end - half:.1f}m-6 -4l6 4l-6 4"
        elif jump > 0:
            y = over = over - _RISE + 4
            path = f"M{start:.1f} {top}V{y}H{end:.1f}V{top}m-4 -6l4 6l4 -6"
        else:
            y = under = under + _RISE
            end += 6 * jump  # so that two edges back to one node do not overlap
            path = f"M{start:.1f} {top + _HEIGHT}V{y}H{end:.1f}V{top + _HEIGHT}m-4 6l4 -6l4 6"
        parts += [f'<path class="edge" d="{path}"/>', text((start + end) / 2, y - 5, edge_type)]
    return figure(title, WIDE, under + 6, parts)


def _in_order(edges: Sequence[Sequence[str]]) -> list[str]:
    """Sorts the nodes from the generator on, ignoring the edges (leases, weights) that lead back to it."""
    first = next((target for _, target, edge_type in edges if edge_type == "leases"), None)
    sorter = TopologicalSorter[str]()
    for source, target, _ in edges:
        sorter.add(target, *([] if target == first else [source]))
        sorter.add(source)
    return list(sorter.static_order())
