"""Describes weights in transit from the learner to an engine. This file imports no torch."""

import math
from collections.abc import Mapping

from msgspec import Struct

Shape = tuple[int, ...]


def rows_of(rows: int, shard: int, shards: int) -> range:
    """A shard's rows of a tensor, as FSDP divides them. The last shards may have fewer, or none."""
    each = -(-rows // shards)
    return range(rows)[shard * each : (shard + 1) * each]


class Layout(Struct, frozen=True):
    """The tensors in each flat bucket, in order, under their transformers names."""

    dtype: str
    buckets: tuple[dict[str, Shape], ...]
    shards: int = 1  # the learner's first this many ranks each hold some rows of every tensor

    @property
    def itemsize(self) -> int:
        return {"float32": 4, "bfloat16": 2}[self.dtype]

    def size(self, bucket: int) -> int:
        return sum(map(math.prod, self.buckets[bucket].values()))

    def owners(self, workers: int) -> list[int]:
        """Returns the worker on whose GPU each bucket waits. None has more than a bucket over its share."""
        held, owners = [0] * workers, []
        for bucket in range(len(self.buckets)):
            owners.append(owner := held.index(min(held)))
            held[owner] += self.size(bucket)
        return owners

    def check(self, expected: Mapping[str, Shape]) -> None:
        """Raises unless these are exactly the model's tensors."""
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
    """A pickled CUDA IPC handle for each bucket. Each is on the GPU of its owner: see `Layout.owners`."""

    handles: list[bytes]


class Spool(Struct, frozen=True, tag=True):
    """Buckets one after another in a local file that an engine's workers can read."""

    path: str


class Weights(Struct, frozen=True):
    """A version, and where one engine can read it."""

    version: int
    layout: Layout
    source: Ipc | Spool


class Address(Struct, frozen=True):
    """Where a process serves weights to whoever has the token."""

    host: str
    port: int
    token: bytes


class Sources(Struct, frozen=True):
    """Where an engine gets a version: from the first of `engines` that gives it, or else from the shards."""

    shards: list[Address]
    engines: list[Address]
