"""Fetches a version's blocks: from another engine if it can, and otherwise from the learner's shards."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from asyncrl.errors import RunError
from asyncrl.weights import Address, Sources
from asyncrl.weights.blocks import Block
from asyncrl.weights.tcp import Connection

# Each attempt may wait for tcp.SILENCE_SECONDS. Together they outlast the driver's check for a frozen rank.
ATTEMPTS = 24
RETRY_SECONDS = 1.0


class Stream(Protocol):
    """One thread's way to get blocks."""

    def fetch(self, block: Block, into: memoryview) -> None: ...
    def close(self) -> None: ...


class TcpStream:
    """A version never changes, so a block that one source fails to give is simply read from the next."""

    def __init__(self, version: int, sources: Sources, is_cancelled: Callable[[], bool]) -> None:
        self._version, self._shards, self._engines = version, sources.shards, list(sources.engines)
        self._is_cancelled = is_cancelled
        self._connections: dict[Address, Connection] = {}

    def fetch(self, block: Block, into: memoryview) -> None:
        while self._engines:
            try:
                return self._read(self._engines[0], block.bucket, block.start, [into])
            except OSError:
                del self._engines[0]
        for shard, start, places in _parts(block, into):
            self._read_shard(shard, block.bucket, start, places)
        return None

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    def _read_shard(self, shard: int, bucket: int, start: int, into: list[memoryview]) -> None:
        address = self._shards[shard]
        for attempt in itertools.count(1):
            try:
                self._read(address, bucket, start, into)
                return
            except OSError as error:
                if attempt == ATTEMPTS or self._is_cancelled():
                    fault = f"cannot read weights from learner rank {shard} at {address.host}:{address.port}"
                    advice = "if only Ray's ports are open between nodes, pass --transport object_store"
                    raise RunError(f"{fault} ({error}); {advice}") from None
            time.sleep(RETRY_SECONDS)

    def _read(self, address: Address, bucket: int, start: int, into: list[memoryview]) -> None:
        if address not in self._connections:
            self._connections[address] = Connection(address, self._version)
        try:
            self._connections[address].read(bucket, start, into)
        except OSError:
            self._connections.pop(address).close()
            raise


class CallStream:
    """Reads the learner's shards through `read(shard, bucket, start, size)`."""

    def __init__(self, read: Callable[[int, int, int, int], memoryview]) -> None:
        self._read = read

    def fetch(self, block: Block, into: memoryview) -> None:
        for shard, start, places in _parts(block, into):
            data = self._read(shard, block.bucket, start, sum(map(len, places)))
            for place in places:
                place[:], data = data[: len(place)], data[len(place) :]

    def close(self) -> None:
        pass


def _parts(block: Block, into: memoryview) -> Iterator[tuple[int, int, list[memoryview]]]:
    for shard, piece in block.pieces.items():
        yield shard, piece.start, [into[place] for place in piece.places]
