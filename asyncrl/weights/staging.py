"""An engine's copy of the next version. It fills while the engine decodes, and other engines read from it."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from functools import partial
from typing import Protocol

import numpy as np

from asyncrl.utils.shared_file import SharedFile
from asyncrl.weights import Ipc, Layout, Spool, Weights
from asyncrl.weights.blocks import Block, cut_into_blocks
from asyncrl.weights.download import Stream
from asyncrl.weights.tcp import Read

STREAMS = 4  # one TCP stream fills neither a fast network nor loopback
GRACE_SECONDS = 3.0  # for a reader of the old version to end, and for a new one to begin here
STUCK_SECONDS = 30.0  # a call into the buffer that lasts longer sends readers to another source


class Buffer(Protocol):
    """Room for one version. Threads may use ranges that do not overlap."""

    def write(self, bucket: int, start: int, data: memoryview) -> None: ...
    def read(self, bucket: int, start: int, size: int) -> memoryview: ...
    def share(self) -> Ipc | Spool: ...


class CpuBuffer:
    def __init__(self, layout: Layout) -> None:
        sizes = (layout.size(number) * layout.itemsize for number in range(len(layout.buckets)))
        self._starts, self._file = [0, *itertools.accumulate(sizes)], SharedFile(in_memory=True)

    def write(self, bucket: int, start: int, data: memoryview) -> None:
        start += self._starts[bucket]
        while data:
            count = os.pwrite(self._file.file.fileno(), data, start)
            data, start = data[count:], start + count

    def read(self, bucket: int, start: int, size: int) -> memoryview:
        return memoryview(self._file.read(self._starts[bucket] + start, size))

    def share(self) -> Spool:
        return Spool(self._file.path)


class _Copy:
    def __init__(self) -> None:
        self.buffer: Buffer | None = None
        self.arrived: set[tuple[int, int]] = set()  # the bucket and the start of each block
        self.readers = 0  # connections
        self.reading = 0  # calls into the buffer


class Staging:
    """Holds one version at a time."""

    def __init__(self, allocate: Callable[[Layout], Buffer]) -> None:
        self._allocate = allocate
        self._changed = threading.Condition()
        self._copies: dict[int, _Copy] = {}
        self._newest = 0
        self._in_buffer: dict[int, float] = {}  # since when, by thread
        self.closed = False

    def fill(self, version: int, layout: Layout, open_stream: Callable[[], Stream]) -> Weights:
        """Blocks until the whole version is here. It stays until the next `fill`, or until `drop`."""
        with self._changed:
            older = list(self._copies)
            self._newest, self._copies[version] = version, (copy := _Copy())
            self._changed.notify_all()
        try:
            with self._timed():
                for each in older:
                    self.drop(each, GRACE_SECONDS)
                copy.buffer = buffer = self._allocate(layout)
            blocks = iter(cut_into_blocks(layout))
            with ThreadPoolExecutor(STREAMS, "weights") as threads:
                fetch = partial(self._fetch, copy, buffer, blocks, open_stream)
                for done in as_completed([threads.submit(fetch) for _ in range(STREAMS)]):
                    done.result()
        except BaseException:
            self.drop(version)
            raise
        return Weights(version, layout, buffer.share())

    def drop(self, version: int, grace: float = 0) -> None:
        """Readers that outlast the grace go on with another source."""
        with self._changed:
            if copy := self._copies.get(version):
                self._changed.wait_for(lambda: not copy.readers, grace)
                self._copies.pop(version, None)
                self._changed.notify_all()
                self._changed.wait_for(lambda: not copy.reading)  # or a GPU would need room for two
                copy.buffer = None

    def close(self) -> None:
        self.closed = True

    def stuck_seconds(self) -> float:
        """How long its oldest call into the buffer has lasted. Waiting for a source does not count."""
        now = time.monotonic()
        return now - min(self._in_buffer.copy().values(), default=now)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        self._in_buffer[threading.get_ident()] = time.monotonic()
        try:
            yield
        finally:
            del self._in_buffer[threading.get_ident()]

    @contextmanager
    def open(self, version: int) -> Iterator[Read]:
        """For another engine, which may have been told of the version a moment before this one."""
        with self._changed:
            self._changed.wait_for(lambda: self._newest >= version, GRACE_SECONDS)
            copy = self._copies[version]
            copy.readers += 1
        try:
            yield partial(self._read, version)
        finally:
            with self._changed:
                copy.readers -= 1
                self._changed.notify_all()

    def _read(self, version: int, bucket: int, start: int, size: int) -> memoryview | None:
        with self._changed:
            if not self._changed.wait_for(lambda: (bucket, start) in self._copies[version].arrived, 1):
                if self.stuck_seconds() > STUCK_SECONDS:
                    raise LookupError(version)
                return None
            copy = self._copies[version]
            copy.reading += 1
        try:
            assert copy.buffer
            return copy.buffer.read(bucket, start, size)
        finally:
            with self._changed:
                copy.reading -= 1
                self._changed.notify_all()

    def _fetch(
        self, copy: _Copy, buffer: Buffer, blocks: Iterator[Block], open_stream: Callable[[], Stream]
    ) -> None:
        room = np.empty(0, np.uint8)
        with closing(open_stream()) as stream:
            for block in blocks:
                if self.closed:
                    raise ConnectionAbortedError("the engine is closing")
                room = room if len(room) >= block.size else np.empty(block.size, np.uint8)
                stream.fetch(block, data := room.data[: block.size])
                with self._timed():
                    buffer.write(block.bucket, block.start, data)
                with self._changed:
                    copy.arrived.add((block.bucket, block.start))
                    self._changed.notify_all()
