"""The live view's state and layout. It does no I/O, and callers pass the current time."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.cells import chop_cells
from rich.console import Group, RenderableType
from rich.text import Text

from asyncrl.monitoring.bottleneck import WINDOW, Bottleneck
from asyncrl.monitoring.progress import figure, main_metric, setbacks
from asyncrl.utils.queues import Depths
from asyncrl.utils.terminal import escape_control_chars

CURVE = 2000  # steps, at most, in the curve of the reward or the loss
SAMPLE_LINES = 2

Line = dict[str, Any]

_LABEL, _NAME = 8, 24  # columns
# A bar's full and empty cells, then a sparkline's levels.
_GLYPHS, _ASCII = "━─▁▂▃▄▅▆▇█", "#-_.,:=+*#"


class View:
    def __init__(self) -> None:
        self.starting: list[str] = []  # the actors that are not ready
        self.depths: dict[str, Depths] = {}  # by node
        self.sample: Line | None = None
        self.ended = False
        self._phases: list[tuple[str, float]] = []  # (phase, start time); empty once training starts
        self._planned: int | None = None
        self._recent: deque[Line] = deque(maxlen=WINDOW)
        self._curve: deque[float] = deque(maxlen=CURVE)
        self._bottleneck = Bottleneck()
        self._stepped_at = 0.0

    def enter(self, phase: str, parts: Sequence[str], now: float) -> None:
        self._phases.append((phase, now))
        self.starting = list(parts)

    def begin(self, earlier: Iterable[Line], planned: int | None, now: float, settings: Any = None) -> None:
        """Called when training starts, or resumes after the `earlier` steps."""
        self._phases, self._planned, self._stepped_at, self.sample = [], planned, now, None
        self._recent.clear()
        self._curve.clear()
        for line in earlier:
            self.add(line, now)
        # Ignore the earlier steps, whose settings may have differed.
        self._bottleneck = Bottleneck(settings=settings)

    def add(self, line: Line, now: float) -> None:
        self._recent.append(line)
        self._bottleneck.add(line)
        self._stepped_at = now
        if (value := line[main_metric(line)[1]]) is not None and math.isfinite(value):
            self._curve.append(value)

    def draw(self, width: int, now: float, ascii_only: bool = False) -> RenderableType:
        glyphs = _ASCII if ascii_only else _GLYPHS
        if self._phases:
            return Group() if self.ended else _rows(self._start_up(now))
        diagnosis = self._bottleneck.diagnosis
        blocks = [_rows(["", self._progress(width, now, glyphs), *self._figures(width, glyphs)])]
        blocks.append(_rows(["", *self._parts(width, glyphs)]))
        if diagnosis:
            blocks.append(Text(f"\n{escape_control_chars(diagnosis.sentence)}", "bold"))
        if self.sample:
            blocks.append(_rows(["", *_sample(self.sample, width, self._is_supervised)]))
        return Group(*blocks)

    def _start_up(self, now: float) -> Iterator[Text]:
        ends = [began for _, began in self._phases[1:]]
        for (phase, began), ended in zip(self._phases, ends, strict=False):
            yield Text(f"{_duration(ended - began):>9}  {phase}", "dim")
        phase, began = self._phases[-1]
        waits = f": waiting for {escape_control_chars(_counted(self.starting))}" if self.starting else ""
        yield Text.assemble(f"{_duration(now - began):>9}  ", (phase, "bold"), waits)

    def _progress(self, width: int, now: float, glyphs: str) -> Text:
        last = self._recent[-1] if self._recent else {"step": 0, "elapsed": 0}
        waited = 0 if self.ended else now - self._stepped_at
        notes = [f"{_duration(last['elapsed'] + waited)} gone"]
        if not self.ended:
            if self._planned and last["step"] >= self._planned:
                notes.append("finishing")
            elif self._planned and (steady := self._steady):
                pace = statistics.fmean(line["seconds"] for line in steady)
                notes.append(f"{_duration((self._planned - last['step']) * pace - min(waited, pace))} left")
            if any(each.get("evaluating", (0, 0))[0] for each in self.depths.values()):
                notes.append("evaluating")
        if not self._planned:
            return _labelled("step", (f"{last['step']:,}", "bold"), f"  {', '.join(notes)}")
        bar = _bar(last["step"] / self._planned, min(width // 4, 60), "green", glyphs)
        count = f"{last['step']:,}/{self._planned:,}"
        return _labelled("step", (count, "bold"), "  ", bar, f"  {', '.join(notes)}")

    @property
    def _is_supervised(self) -> bool:
        return bool(self._recent and self._recent[-1].get("supervised"))

    @property
    def _steady(self) -> list[Line]:
        """The recent steps without step 1 (warm-up), unless it is the only one."""
        return [line for line in self._recent if line["step"] > 1] or list(self._recent)

    def _figures(self, width: int, glyphs: str) -> Iterator[Text]:
        if not self._recent:
            return
        last, steady = self._recent[-1], self._steady
        curve, span = _curve(list(self._curve), min(width - 42, 100), glyphs[2:])
        word, key = main_metric(last)
        yield _labelled(word, (figure(last[key]), "bold"), "  ", (curve, "cyan"), (span, "dim"))
        if not self._is_supervised:
            lag = f" (max {last['lag_max']}, bound {last['max_staleness']})"
            gap = f", logprob gap {last['logprob_gap_mean']:.4f}"
            yield _labelled("lag", (f"{last['lag_mean']:.1f}", "bold"), lag, gap)
        seconds = max(sum(line["seconds"] for line in steady), 1e-4)
        rate = sum(line["completion_tokens"] for line in steady) / seconds
        pace = f" tokens/s, {seconds / len(steady):.2f} s a step, {last['length_mean']:,.0f} tokens a sample"
        yield _labelled("speed", (f"{rate:,.0f}", "bold"), pace)
        if lost := setbacks(last):
            yield _labelled("lost", (", ".join(lost), "yellow"))

    def _parts(self, width: int, glyphs: str) -> Iterator[Text]:
        """Yields a row for each part, in pipeline order."""
        queues = {"engine": "", "reward": ""}
        buffer = next((each for each in self.depths.values() if "leased" in each), {})
        for name, depths in self.depths.items():
            if "inbox" in depths:
                queues[f"stage/{name}"] = _queue_sizes(depths, inbox="in", outbox="out")
            elif "outbox" in depths:
                queues["engine"] = _queue_sizes(buffer | depths, leased="groups leased", outbox="out")
        queues["learner"] = _queue_sizes(buffer, finished="groups ready")
        queues["weights"] = _queue_sizes(buffer, behind="engines to update")
        if self._is_supervised:
            queues = {"learner": queues["learner"]}

        busy, diagnosis = self._bottleneck.busy, self._bottleneck.diagnosis
        culprit = diagnosis and diagnosis.part.replace("rate_limit/", "stage/", 1)
        names = {part: escape_control_chars(part.replace("/", " ", 1))[:_NAME] for part in queues}
        column, size = max(map(len, names.values())) + 1, min(width // 6, 40)
        yield Text(f"{'':{column}}{'busy':{size + 7}}queues", "dim")
        for part, held in queues.items():
            if part != "reward" or part in busy:
                share = busy.get(part, 0)
                bar = _bar(share, size, "red" if part == culprit else "blue", glyphs)
                label = (f"{names[part]:{column}}", "bold" if part == culprit else "")
                yield Text.assemble(label, bar, f" {share:4.0%}  " if busy else " " * 7, held)


def _sample(group: Line, width: int, is_supervised: bool) -> Iterator[Text]:
    """Shows the end of the group's first trajectory, where the answer usually is."""
    trajectory, room = group["trajectories"][0], max(width - _LABEL, 8)
    yield _labelled("prompt", (_flat(group["prompt"]) or f"row {group['row']}", "dim"))
    text = _flat(trajectory["text"])[-(SAMPLE_LINES + 1) * room :]
    pieces = chop_cells(text, room) or [""]
    for number, piece in enumerate(pieces[-SAMPLE_LINES:]):
        yield _labelled("" if number else "sample" if len(pieces) <= SAMPLE_LINES else "ends", piece)
    if not is_supervised:
        yield _labelled("", (f"reward {figure(trajectory['reward'])}, lag {trajectory['lag']}", "dim"))


def _flat(text: str) -> str:
    return " ".join(escape_control_chars(text).split())


def _rows(rows: Iterable[Text | str]) -> Text:
    """Joins rows, cropping long ones so that the view keeps its height."""
    lines = (Text(row) if isinstance(row, str) else row for row in rows)
    return Text("\n", no_wrap=True, overflow="crop").join(lines)


def _labelled(label: str, *pieces: Text | str | tuple[str, str]) -> Text:
    return Text.assemble((f"{label:{_LABEL}}", "dim"), *pieces)


def _queue_sizes(depths: Depths, **words: str) -> str:
    return ", ".join("{}/{} {}".format(*depths[name], word) for name, word in words.items() if name in depths)


def _bar(share: float, size: int, colour: str, glyphs: str) -> Text:
    full = round(min(share, 1) * size)
    return Text.assemble((glyphs[0] * full, colour), (glyphs[1] * (size - full), "dim"))


def _curve(values: list[float], size: int, heights: str) -> tuple[str, str]:
    """Returns a sparkline of at most `size` cells, and a label with its range."""
    cells = min(len(values), size)
    if cells < 2:
        return "", ""
    edges = (len(values) * n // cells for n in range(cells + 1))
    means = [statistics.fmean(values[start:end]) for start, end in itertools.pairwise(edges)]
    low, high = min(means), max(means)
    levels = (round((mean - low) / (high - low or 1) * (len(heights) - 1)) for mean in means)
    return "".join(heights[level] for level in levels), f"  {low:.3g} to {high:.3g}"


def _counted(actors: Sequence[str]) -> str:
    """Lists actors with replicas collapsed, as in "generator x4", so that they fit on a line."""
    nodes: dict[str, list[str]] = {}
    for actor in actors:
        nodes.setdefault(actor.partition("[")[0], []).append(actor)
    return ", ".join(f"{node} x{len(each)}" if each[1:] else each[0] for node, each in nodes.items())


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"
