"""CSV and TSV as spreadsheets save them. Every cell stays text, so "007" is not 7."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from asyncrl.data.columns import ANSWERS, PROMPTS
from asyncrl.data.text import MAX_LINE, Numbered
from asyncrl.errors import ConfigError, require

SEPARATORS = ",\t;|"
_SAMPLE_LINES, _TITLE_ROWS = 200, 10
_USUAL = {*PROMPTS, *ANSWERS}

Record = tuple[int, list[str]]  # the line on which it starts, and its cells


def table(source: Iterator[str], name: str) -> Numbered:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    sample = list(itertools.islice(source, _SAMPLE_LINES))
    _, separator, header_line = max((_guess(sample, each) for each in SEPARATORS), key=lambda guess: guess[0])
    # A title's quotes need not be balanced, so it is not parsed.
    below = itertools.chain(["\n"] * (header_line - 1), sample[header_line - 1 :], source)
    records = _records(below, separator, name)
    _, header = next(records, (0, []))
    names = [cell.strip() for cell in header]
    for column, count in Counter(filter(None, names)).items():
        require(count == 1, f"{name}, line {header_line} names the column {column!r} twice")
    named = max((place + 1 for place, column in enumerate(names) if column), default=0)

    for line, cells in records:
        if len(cells) < named:
            raise ConfigError(f"{name}, line {line} ends before its field {names[len(cells)]!r}")
        if len(cells) > named and any(map(str.strip, cells[named:])):
            raise ConfigError(
                f"{name}, line {line} has more fields than the header, after {names[named - 1]!r}; "
                f"put quotes around text that holds {separator!r}"
            )
        if cells != header:  # files that were joined repeat it
            yield line, {column: cell for column, cell in zip(names, cells, strict=False) if column}


def _records(source: Iterable[str], separator: str, name: str, *, strict: bool = True) -> Iterator[Record]:
    """Without the blank ones."""
    reader = csv.reader(source, delimiter=separator, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(f"{name}, line {line} has a field whose quotes do not match ({error})") from None


def _guess(sample: list[str], separator: str) -> tuple[tuple[float, ...], str, int]:
    """How well this separator explains the sample, and the header's line if it is the one."""
    records = list(_records(sample, separator, "", strict=False))
    if not records:
        return (), separator, 1
    start = _find_header([cells for _, cells in records])
    line, header = records[start]
    regular = sum(len(cells) == len(header) for _, cells in records[start:]) / len(records)
    return (_usual(header), len(header) > 1 and regular > 0.3, regular, len(header)), separator, line


def _find_header(records: list[list[str]]) -> int:
    """A row of the usual names; or else the first that is about as full as most. A title is neither."""
    filled = [sum(map(bool, map(str.strip, cells))) for cells in records]
    for number, cells in enumerate(records[:_TITLE_ROWS]):
        if _usual(cells) >= min(2, max(filled[number : number + 2])):
            return number
    most = max(Counter(filled).most_common(), key=lambda pair: pair[::-1])[0]
    enough = max(min(most, 2), most - 1)  # an index column may have no name
    return next(
        n for n, cells in enumerate(records) if filled[n] >= enough or (filled[n] > 1 and _usual(cells))
    )


def _usual(cells: list[str]) -> int:
    return sum(cell.strip().casefold() in _USUAL for cell in cells)
