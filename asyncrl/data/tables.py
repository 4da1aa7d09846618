"""Reads CSV and TSV as spreadsheets save them. Every cell stays a string, so "007" is not 7."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from asyncrl.data.columns import ANSWERS, PROMPTS
from asyncrl.data.spool import Spool
from asyncrl.data.text import MAX_LINE, Numbered
from asyncrl.errors import ConfigError, require

SEPARATORS = ",\t;|"
_SAMPLE_LINES, _TITLE_ROWS = 200, 10
_KNOWN_COLUMNS = {*PROMPTS, *ANSWERS}

Record = tuple[int, list[str], str]  # the line on which it starts, its cells, and its text


class _Shape(NamedTuple):
    """What the guesses need of a record, whose cells may be too large to keep."""

    line: int
    width: int
    filled: int
    known: int  # cells that hold a usual column name
    starts_empty: bool


def table(source: Iterator[str], name: str, *, verbatim: bool = False) -> Numbered:
    """Unless `verbatim`, drops the spaces that people type after a separator."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    sample = Spool(itertools.islice(source, _SAMPLE_LINES))
    _, separator, header_line = max((_guess(sample, each) for each in SEPARATORS), key=lambda guess: guess[0])

    def untitled() -> Iterator[str]:
        """Skips title lines above the header unparsed: their quotes may be unbalanced."""
        return ("\n" if number < header_line else line for number, line in enumerate(sample, 1))

    typed = not verbatim and separator != "\t"
    spaced = typed and _is_spaced(untitled(), separator)
    records = _records(itertools.chain(untitled(), source), separator, name, spaced=spaced)
    _, header, _ = next(records, (0, [], ""))
    names = [cell.strip() for cell in header]
    padded = spaced and any(cell.endswith(" ") for cell in header[:-1])
    answers = [place for place, column in enumerate(names) if column.casefold() in ANSWERS and typed]
    for column, count in Counter(filter(None, names)).items():
        require(count == 1, f"{name}, line {header_line} names the column {column!r} twice")
    named = max((place + 1 for place, column in enumerate(names) if column), default=0)

    for line, cells, text in records:
        if len(cells) < named:
            raise ConfigError(f"{name}, line {line} ends before its field {names[len(cells)]!r}")
        if len(cells) > named and any(map(str.strip, cells[named:])):
            fault = f"{name}, line {line} has more fields than the header, after {names[named - 1]!r}"
            raise ConfigError(f"{fault}; put quotes around text that holds {separator!r}")
        if separator == "\t" and any("\t" in cell for cell in cells) and _holds_rows(cells):
            raise ConfigError(f"{name}, line {line} opens a quote that only a later row closes")
        if cells == header:  # concatenated files repeat the header
            continue
        for place in range(len(cells)) if padded else answers:
            if cells[place] != cells[place].strip(" ") and not cells[place].startswith("  "):  # indented code
                cells[place] = _without_spaces(cells[place], text)
        yield line, {column: cell for column, cell in zip(names, cells, strict=False) if column}


def _records(
    source: Iterable[str], separator: str, name: str, *, strict: bool = True, spaced: bool = False
) -> Iterator[Record]:
    """Yields the records that are not blank."""
    taken: list[str] = []  # not itertools.tee, which keeps dozens of lines

    def take(line: str) -> str:
        taken.append(line)
        return line

    reader = csv.reader(map(take, source), delimiter=separator, strict=strict, skipinitialspace=spaced)
    line = 1
    try:
        for cells in reader:
            text = "".join(taken)
            taken.clear()
            if any(map(str.strip, cells)):
                yield line, cells, text
            line = reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(f"{name}, line {line} has a field whose quotes do not match ({error})") from None


def _is_spaced(sample: Iterable[str], separator: str) -> bool:
    """Whether a space follows a separator of the header, or one follows every separator of several rows."""
    records = _records(sample, separator, "", strict=False, spaced=True)
    rows = (re.sub(r'"[^"]*"', "q", text).rstrip().split(separator) for _, _, text in records)
    header = next(rows, [])

    def is_typed(cells: list[str]) -> bool:
        spaced = all(re.match(r" [^ ]|$", cell) for cell in cells[1:])
        return spaced and any(cells[1:]) and not cells[0].startswith(" ")

    typed = list(map(is_typed, rows))
    return any(cell.startswith(" ") for cell in header[1:]) or (len(typed) > 1 and all(typed))


def _without_spaces(cell: str, record: str) -> str:
    """Keeps the spaces that are inside quotes."""
    if '"{}"'.format(cell.replace('"', '""')) in record:
        return cell
    cell = cell.strip(" ")
    return cell[1:-1] if cell.count('"') == 2 and cell[0] == cell[-1] == '"' else cell


def _guess(sample: Iterable[str], separator: str) -> tuple[tuple[float, ...], str, int]:
    """Returns (how well this separator fits the sample, the separator, the header's line number)."""
    records = [
        _Shape(line, len(cells), sum(map(bool, map(str.strip, cells))), _count_known(cells), not cells[0])
        for line, cells, _ in _records(sample, separator, "", strict=False, spaced=True)
    ]
    if not records:
        return (), separator, 1
    header = records[start := _find_header(records)]
    regular = sum(record.width == header.width for record in records[start:]) / len(records)
    return (header.known, header.width > 1 and regular > 0.3, regular, header.width), separator, header.line


def _find_header(records: list[_Shape]) -> int:
    """Returns the first row with known column names, or else with about as many cells as most rows have."""
    filled = [record.filled for record in records]
    for number, record in enumerate(records[:_TITLE_ROWS]):
        nothing_as_wide_above = max([2, *filled[:number]]) < max(3, record.filled)
        if record.known >= min(2, max(filled[number : number + 2])) and nothing_as_wide_above:
            return number
    most = max(Counter(filled).most_common(), key=lambda pair: pair[::-1])[0]
    for number, record in enumerate(records):
        count = record.filled + (record.filled > 1 and record.starts_empty)  # an index may have no name
        if count >= most or (count > 1 and record.known):
            return number
    return 0


def _holds_rows(cells: list[str]) -> bool:
    """Whether a stray quote made one cell swallow several rows. TSV is often written without quoting."""
    for place, cell in enumerate(cells):
        pieces = [line.split("\t") for line in cell.splitlines()]
        shape = [len(cells) - place, *[len(cells)] * (len(pieces) - 2), place + 1]
        if len(cells) > 1 and [len(each) for each in pieces] == shape and all(map(all, pieces)):
            return True
    return False


def _count_known(cells: list[str]) -> int:
    return sum(cell.strip().casefold() in _KNOWN_COLUMNS for cell in cells)
