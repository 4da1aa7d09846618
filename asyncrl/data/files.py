"""Reading rows from a file, a folder or the hub."""

import errno
import gzip
import io
import itertools
import re
import tempfile
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from asyncrl.data import text
from asyncrl.data.batches import data_set_batches, parquet_batches
from asyncrl.data.image_columns import with_folder
from asyncrl.data.json_document import json_document
from asyncrl.data.memory import enough_memory, lacks_memory
from asyncrl.data.nested import arrow_rows
from asyncrl.data.rows import Rows
from asyncrl.data.spool import Spool
from asyncrl.data.tables import table
from asyncrl.errors import ConfigError, one_line, require

MAX_ROWS = 20_000_000
MAX_FILE = 16 << 30  # bytes

_JSON, _TABLES = {".json", ".jsonl", ".ndjson"}, {".csv", ".tsv"}
_SPREADSHEETS = (b"PK\3\4", b"\xd0\xcf\x11\xe0")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def load_rows(
    name: str | Path,
    *,
    config: str | None = None,
    split: str | None = None,
    encoding: str | None = None,
    verbatim: bool = False,
) -> Rows:
    """Read JSONL, JSON, CSV, TSV or Parquet; a data set's folder; or a data set of the Hugging Face hub.

    `config` and `split` apply to the last two. `verbatim` keeps the spaces around CSV cells, and Arrow's
    JSON values as text. Returns a read-only list backed by a temporary file.
    """
    rows = _load(name, config, split, encoding, verbatim=verbatim)
    rows._verbatim = partial(_load, name, config, split, encoding, verbatim=True)
    return rows


def _load(
    name: str | Path, config: str | None, split: str | None, encoding: str | None, *, verbatim: bool
) -> Rows:
    path = Path(name).expanduser()
    try:
        with enough_memory(name), ExitStack() as files:
            if is_data_set(path):
                numbered = arrow_rows(_data_set(str(path), config, split), verbatim)
                numbered = with_folder(numbered, path.absolute()) if path.is_dir() else numbered
                return _store_rows(f"{name}, item", numbered, name)
            require(not config and not split, f"{name} is a file, which has no configs or splits")
            fits = path.stat().st_size <= MAX_FILE
            require(fits, f"{name} is larger than the limit of {MAX_FILE >> 30} GiB")
            file: Any = files.enter_context(path.open("rb"))
            if file.peek(2)[:2] == b"\x1f\x8b":
                file = files.enter_context(io.BufferedReader(gzip.GzipFile(fileobj=file)))
            unit, numbered = _file(file, path, str(name), encoding, verbatim)
            return _store_rows(f"{name}, {unit}", with_folder(numbered, path.absolute().parent), name)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            fault = f"there is no room in {tempfile.gettempdir()} for the rows of {name}"
            raise ConfigError(f"{fault}; set TMPDIR to a folder on a larger disk") from None
        raise ConfigError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


def is_data_set(path: Path) -> bool:
    """Whether this is a folder, or looks like a hub name rather than a missing file."""
    like_a_file = {*path.suffixes} & {*_JSON, *_TABLES, ".parquet", ".txt", ".gz"}
    return path.is_dir() or bool(not path.exists() and not like_a_file and _HUB_NAME.fullmatch(str(path)))


def _store_rows(place: str, numbered: text.Numbered, name: object) -> Rows:
    rows = Rows(place)
    rows._extend(itertools.islice(numbered, MAX_ROWS + 1))
    require(len(rows), f"{name} has no rows")
    _check_size(len(rows), name)
    return rows


def _check_size(rows: int, name: object) -> None:
    require(rows <= MAX_ROWS, f"{name} has more than the limit of {MAX_ROWS:,} rows; pass an iterator")


def _file(
    file: io.BufferedReader, path: Path, name: str, encoding: str | None, verbatim: bool
) -> tuple[str, text.Numbered]:
    """Returns ("line" or "item", rows). Detects the format by content, since ".json" is often JSONL."""
    magic, suffixes = file.peek(4)[:4], {suffix.lower() for suffix in path.suffixes}
    if magic == b"PAR1" or path.suffix == ".parquet":
        return "item", arrow_rows(_parquet(file, name), verbatim)
    require(magic not in _SPREADSHEETS, f"{name} is a spreadsheet or an archive; save it as CSV")

    is_array = file.peek(64)[:64].translate(None, b"\0\xef\xbb\xbf\xfe\xff").lstrip().startswith(b"[")
    whole = not suffixes & _TABLES and (is_array or ".json" in suffixes)
    too_large = f"{name} is a JSON document above the limit of 1 GiB; save it as JSONL or Parquet"
    fits = path.stat().st_size <= text.MAX_DOCUMENT
    require(fits or not (whole and is_array), too_large)
    opened = text.open_text(file, encoding)
    rest = text.pieces(opened, name) if whole else text.lines(opened, name)
    head, starts = _read_head(rest, 1 if is_array else 2)
    source = itertools.chain(head, rest)
    if suffixes & _TABLES or not (whole or suffixes & _JSON or starts.startswith("{")):
        return "line", table(source, name, verbatim=verbatim)
    if whole and starts and not (len(starts) == 2 and starts[0] == "{" and _starts_with_row(head)):
        require(fits, too_large)
        return "item", json_document(source, name)
    return "line", text.json_lines(text.joined(source) if whole else source, name)


def _read_head(pieces: Iterator[str], count: int) -> tuple[Spool[str], str]:
    """Reads until `count` lines that are not blank have begun. Also returns the first character of each."""
    head: Spool[str] = Spool()
    starts, begun = "", False
    for piece in pieces:
        head.append(piece)
        if not begun and piece.strip():
            starts, begun = starts + piece.lstrip()[0], True
        if len(starts) == count:
            break
        begun &= not text.ends_line(piece)
    return head, starts


def _starts_with_row(head: Iterable[str]) -> bool:
    return text.is_object(next(filter(str.strip, text.joined(head))))


def _parquet(file: io.BufferedReader, name: str) -> Iterator[Any]:
    from pyarrow import ArrowException, parquet

    try:
        reader = parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)  # not whole columns
        _check_size(reader.metadata.num_rows, name)
        yield from parquet_batches(reader)
    except ArrowException as error:
        if lacks_memory(error):
            raise
        raise ConfigError(f"cannot read {name} as Parquet: {one_line(error)}") from None


def _data_set(name: str, config: str | None, split: str | None) -> Iterable[Any]:
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    saved = any(Path(name, marker).is_file() for marker in ("state.json", "dataset_dict.json"))
    single = Path(name, "state.json").is_file()
    require(not (single and split), f"{name} holds a single data set, and no split {split!r}")
    for each in () if saved else itertools.chain(*(Path(name).rglob(f"*{suffix}") for suffix in _TABLES)):
        raise ConfigError(f"{name} holds tables, whose cells `datasets` would turn into numbers; name {each}")
    try:
        data = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, config, split=split)
    except Exception as error:  # its errors have no common base
        if lacks_memory(error):
            raise
        what = "read the folder" if Path(name).is_dir() else "find a file, or get a hub data set, named"
        raise ConfigError(f"cannot {what} {name}: {one_line(error.__cause__ or error)}") from error
    if isinstance(data, datasets.DatasetDict):
        split = split or (next(iter(data)) if len(data) == 1 else "train")
        require(split in data, f"{name} has no split {split!r}; it has {', '.join(map(str, data))}")
        data = data[split]
    _check_size(len(data), name)
    dates = [field.name for field in data.data.schema if str(field.type) == "timestamp[s]"]
    if dates and data.info.builder_name == "json" and not saved:
        advice = "to keep their text, name a JSON file instead"
        warnings.warn(f"`datasets` has turned {dates} of {name} into dates; {advice}", stacklevel=1)
    return data_set_batches(data)
