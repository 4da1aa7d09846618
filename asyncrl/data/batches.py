"""Reads Arrow data in batches of few bytes, however large its rows are."""

import pickle
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_BYTES = 1 << 20  # of a batch
_FEW_ROWS, _SOME_ROWS, _MANY_ROWS = 8, 64, 1024
_MUCH_SHARED = 16 << 10  # bytes
_MAPPED = 64 << 20  # bytes to read through one memory map


def parquet_batches(reader: Any) -> Iterator[Any]:
    """Sizes each batch by the one before. The file's own figures count a repeated value only once."""
    categorical = any("dictionary<" in str(field.type) for field in reader.schema_arrow)
    for group in range(reader.num_row_groups):
        for batch in reader.iter_batches(1, row_groups=[group], use_threads=False):
            own, dictionaries = _sizes(batch) if categorical else (batch.get_total_buffer_size(), 0)
            fitting = max(_BYTES, dictionaries) * len(batch) // max(1, own)
            # The next rows may be far larger, so take few, unless each batch copies a large dictionary.
            most = _MANY_ROWS if dictionaries > _MUCH_SHARED else _SOME_ROWS
            reader.reader.set_batch_size(max(1, min(fitting, 2 * len(batch), most)))
            yield from _split(batch)


def data_set_batches(data: Any) -> Iterator[Any]:
    """Maps the files anew at intervals, since what is read through a map counts as our memory."""
    pickled, done, total = pickle.dumps(data.with_format("arrow")), 0, len(data)  # this holds only the paths
    del data
    while done < total:
        for batch in _some_batches(pickle.loads(pickled), done):
            done += len(batch)
            yield batch
        del batch  # it holds the old map


def _some_batches(data: Any, first: int) -> Iterator[Any]:
    read = 0
    for start in range(first, len(data), _MANY_ROWS):
        for batch in _split(data[start : start + _MANY_ROWS]):
            yield batch
            if (read := read + _sizes(batch)[0]) > _MAPPED:
                return


def _split(batch: Any) -> Iterator[Any]:
    """Slices share the batch's memory, but every value is copied when it becomes a Python object."""
    own, shared = _sizes(batch)
    if shared > _MUCH_SHARED and len(batch) > _FEW_ROWS:  # each row may repeat a large value
        yield from (batch.slice(start, _FEW_ROWS) for start in range(0, len(batch), _FEW_ROWS))
    elif own > _BYTES and len(batch) > 1:
        yield from _split(batch.slice(0, len(batch) // 2))
        yield from _split(batch.slice(len(batch) // 2))
    else:
        yield batch


def _sizes(batch: Any) -> tuple[int, int]:
    """Returns the bytes of the rows, and of what they share, such as a categorical column's dictionary."""
    with suppress(TypeError, NotImplementedError):  # some releases of Arrow cannot measure string views
        shared = batch.slice(0, 0).nbytes
        return batch.nbytes - shared, shared
    return batch.get_total_buffer_size(), 0
