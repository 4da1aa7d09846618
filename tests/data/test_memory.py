"""Memory does not grow with a file, and a lack of it is reported in a line."""

import gzip
import json
import re
import subprocess
import sys
import tracemalloc

import datasets
import pyarrow
import pytest
from pyarrow import parquet

from asyncrl import ConfigError, SingleTurn, load_rows
from asyncrl.data import batches
from asyncrl.data.sources import fingerprint
from asyncrl.models.chat import Chat, load_tokenizer
from asyncrl.models.prompt_lengths import _count_tokens
from asyncrl.pipelines.row_checks import inspect_rows
from tests.helpers.runs import pipeline

MB = 1 << 20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def wide_rows(count, size):
    return [{"prompt": f"{n} + 1?", "answer": str(n + 1), "notes": f"{n:x<{size}}"} for n in range(count)]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def separated(rows, separator):
    return "".join(separator.join(cells) + "\n" for cells in [rows[0], *(row.values() for row in rows)])


def as_parquet(path, rows, **options):
    parquet.write_table(pyarrow.Table.from_pylist(rows), path, **options)


def parquet_folder(path, rows):
    path.mkdir()
    as_parquet(path / "train.parquet", rows, row_group_size=2)


WRITERS = {
    "a.jsonl": lambda path, rows: path.write_text(jsonl(rows)),
    "a.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress(jsonl(rows).encode(), 1)),
    "lines.json": lambda path, rows: path.write_text(jsonl(rows)),
    "array.json": lambda path, rows: path.write_text(json.dumps(rows)),
    "wrapped.json": lambda path, rows: path.write_text(json.dumps({"test": rows, "data": rows})),
    "a.csv": lambda path, rows: path.write_text(separated(rows, ",")),
    "a.tsv": lambda path, rows: path.write_text(separated(rows, "\t")),
    "a.parquet": lambda path, rows: as_parquet(path, rows, write_batch_size=1),  # a page for each row
    "saved": lambda path, rows: datasets.Dataset.from_list(rows).save_to_disk(path),
    "folder": parquet_folder,
}


@pytest.mark.parametrize("name", WRITERS)
def test_wide_rows_are_loaded_checked_and_read_a_few_at_a_time(tmp_path, monkeypatch, name):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(batches, "_MAPPED", 5 * MB)
    WRITERS[name](tmp_path / name, rows := wide_rows(100, MB // 4))
    if name == "folder":  # its first load imports many modules
        load_rows(tmp_path / name)
    tracemalloc.start()
    try:
        loaded = load_rows(tmp_path / name)
        inspect_rows("train", loaded, SingleTurn("gsm8k"))
        same = fingerprint(loaded) == fingerprint(rows) and loaded == rows
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert same
    assert peak < 12 * MB


def test_parquet_batches_stay_small_when_a_value_repeats_and_are_large_when_rows_are_small(tmp_path):
    as_parquet(tmp_path / "a.parquet", [{"a": "x"}] * 1000 + [{"a": "x" * MB}] * 50, row_group_size=1000)
    read = batches.parquet_batches(parquet.ParquetFile(tmp_path / "a.parquet"))
    counts, sizes = zip(*((len(batch), batch.get_total_buffer_size()) for batch in read), strict=True)
    assert sum(counts) == 1050
    assert len(counts) < 100
    assert max(sizes) < 3 * MB


def test_a_categorical_column_is_copied_for_few_batches_and_converted_in_small_ones(tmp_path):
    values = [f"{n:x<100}" for n in range(20_000)]
    parquet.write_table(
        pyarrow.table({"a": pyarrow.array(values).dictionary_encode()}), tmp_path / "a.parquet"
    )
    reader = parquet.ParquetFile(tmp_path / "a.parquet")
    read = list(batches.parquet_batches(reader))
    assert [value for batch in read for value in batch["a"].to_pylist()] == values
    assert len({batch["a"].indices.buffers()[1].address for batch in read}) < 40
    assert max(map(len, read)) <= 8


def test_string_views_are_read_in_small_batches_too(tmp_path):
    rows = wide_rows(40, MB // 2)
    schema = pyarrow.schema(dict.fromkeys(rows[0], pyarrow.string_view()))
    parquet.write_table(pyarrow.Table.from_pylist(rows, schema), tmp_path / "a.parquet")
    assert load_rows(tmp_path / "a.parquet") == rows
    read = batches.parquet_batches(parquet.ParquetFile(tmp_path / "a.parquet"))
    assert max(batch.get_total_buffer_size() for batch in read) < 4 * MB


def test_only_the_start_of_a_huge_prompt_is_tokenised_and_none_is_kept(tiny):
    chat = Chat(load_tokenizer(tiny(), {}))
    assert 100 < _count_tokens(chat, chat.render([{"role": "user", "content": "x" * MB}]), 100) < 10_000
    assert chat._render.cache_info().currsize == chat._encode.cache_info().currsize == 0
    # Text with few tokens for its length is still counted to its end.
    sparse = chat._tokenizer.eos_token * 1000
    assert _count_tokens(chat, sparse, 100) == len(chat.start(sparse))


LOAD = """
import resource, sys, psutil
from asyncrl import ConfigError, load_rows
from asyncrl.data.sources import fingerprint

path, limit, room = sys.argv[1:]
if limit:
    used = getattr(psutil.Process().memory_info(), {"RLIMIT_AS": "vms", "RLIMIT_DATA": "data"}[limit])
    resource.setrlimit(getattr(resource, limit), (used + int(room),) * 2)
try:
    print(fingerprint(load_rows(path)))
except ConfigError as error:
    print(error)
print(open("/proc/self/status").read())
"""


def load_in_subprocess(path, limit="", room=0):
    """Returns the fingerprint or the refusal, and the peak memory. `room` is on top of the imports."""
    output = subprocess.check_output([sys.executable, "-c", LOAD, path, limit, str(room)], text=True)
    return output.splitlines()[0], int(re.search(r"VmHWM:\s*(\d+)", output)[1]) << 10


@on_linux
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
@pytest.mark.parametrize("size", [40 * MB, pytest.param(400 * MB, marks=pytest.mark.slow)])
def test_a_json_array_loads_with_less_memory_than_its_size(tmp_path, limit, size):
    WRITERS["array.json"](tmp_path / "a.json", rows := wide_rows(size // 2000, 2000))
    assert load_in_subprocess(tmp_path / "a.json", limit, 24 * MB)[0] == fingerprint(rows)


@on_linux
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.csv"])
def test_a_row_that_does_not_fit_is_refused_in_a_line(tmp_path, limit, name):
    WRITERS[name](tmp_path / name, wide_rows(1, 15 * MB))
    said, _ = load_in_subprocess(tmp_path / name, limit, 20 * MB)
    assert said.startswith(f"there is not enough memory to read {tmp_path / name}; allow more")


def test_a_lack_of_memory_in_a_library_or_a_row_check_names_the_file(tmp_path, monkeypatch):
    def fail(*_arguments, **_named):
        raise pyarrow.ArrowMemoryError("malloc of size 750000000 failed")

    for name, owner, function in [
        ("a.parquet", parquet, "ParquetFile"),
        ("saved", datasets, "load_from_disk"),
    ]:
        WRITERS[name](tmp_path / name, wide_rows(2, 10))
        monkeypatch.setattr(owner, function, fail)
        with pytest.raises(ConfigError, match=f"not enough memory to read .*{name}"):
            load_rows(tmp_path / name)
    WRITERS["a.csv"](tmp_path / "a.csv", wide_rows(2, 10))
    monkeypatch.setattr(SingleTurn, "check", fail)
    with pytest.raises(ConfigError, match=r"not enough memory to read .*a\.csv;"):
        pipeline(load_rows(tmp_path / "a.csv")).run(out=tmp_path / "run", dry_run=True, quiet=True)


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_a_process_needs_no_more_memory_for_five_times_the_rows(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    peaks = []
    for count in (20, 100):
        WRITERS[name](path := tmp_path / f"{count}-{name}", rows := wide_rows(count, 4 * MB))
        said, peak = load_in_subprocess(path)
        assert said == fingerprint(rows)
        peaks.append(peak)
    assert peaks[1] - peaks[0] < 64 * MB
