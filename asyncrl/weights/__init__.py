"""Describes weights in transit from the learner to an engine. This file imports no torch."""

import math
from collections.abc import Mapping

from msgspec import Struct

Shape = tuple[int, ...]


class Layout(Struct, frozen=True):
    """The tensors in each flat bucket, in order, under their transformers names."""

    dtype: str
    buckets: tuple[dict[str, Shape], ...]

    def size(self, bucket: int) -> int:
        return sum(map(math.prod, self.buckets[bucket].values()))

    def check(self, expected: Mapping[str, Shape]) -> None:
        """Raise unless these are exactly the model's tensors."""
        given = {name: shape for bucket in self.buckets for name, shape in bucket.items()}
        faults = {
            "missing": [name for name in expected if name not in given],
            "unknown": [name for name in given if name not in expected],
            "of another shape": [name for name in given if expected.get(name, given[name]) != given[name]],
        }
        found = [f"{fault}: {', '.join(names[:3])}" for fault, names in faults.items() if names]
        if found:
            raise ValueError(f"the weights do not fit the engine's model ({'; '.join(found)})")


class Ipc(Struct, frozen=True, tag=True):
    """Buckets on the reader's own GPU: a pickled CUDA IPC handle for each."""

    handles: list[bytes]


class Collective(Struct, frozen=True, tag=True):
    """Buckets that the learner broadcasts, in a process group that it shares with this engine alone."""

    host: str
    port: int
    name: str
    readers: int


class Spool(Struct, frozen=True, tag=True):
    """Buckets from the object store, one after another in a local file that an engine's workers can read."""

    path: str


class Weights(Struct, frozen=True):
    """A version, and where one engine can read it."""

    version: int
    layout: Layout
    source: Ipc | Collective | Spool


class Device(Struct, frozen=True):
    """Where an engine or a learner rank runs."""

    gpu: str | None = None  # its UUID
    workers: int = 1
