"""Reads weights that have arrived, in the process that holds the engine's model."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from asyncrl.weights import Ipc, Weights
from asyncrl.weights.snapshot import unpack


class Workers(Protocol):
    """An engine's own process group."""

    rank_in_group: int
    world_size: int

    def broadcast(self, bucket: Tensor, source: int, /) -> Tensor: ...


def receive(
    weights: Weights, device: torch.device, workers: Workers | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Yields (name, tensor) pairs, holding about one bucket in memory at a time."""
    for shapes, bucket in zip(weights.layout.buckets, _buckets(weights, device, workers), strict=True):
        yield from unpack(shapes, bucket)
        if bucket.is_cuda:
            torch.cuda.synchronize(device)  # its owner may reuse the memory once we release it


def _buckets(weights: Weights, device: torch.device, workers: Workers | None) -> Iterator[Tensor]:
    layout, source = weights.layout, weights.source
    dtype = getattr(torch, layout.dtype)
    sizes = [layout.size(number) for number in range(len(layout.buckets))]
    if isinstance(source, Ipc):
        rank, count = (workers.rank_in_group, workers.world_size) if workers else (0, 1)
        for handle, size, owner in zip(source.handles, sizes, layout.owners(count), strict=True):
            rebuild, arguments = pickle.loads(handle)
            bucket = rebuild(*arguments) if owner == rank else torch.empty(size, dtype=dtype, device=device)
            yield workers.broadcast(bucket, owner) if workers else bucket
    else:
        if Path(source.path).stat().st_size != sum(sizes) * dtype.itemsize:
            raise ValueError(f"version {weights.version} arrived incomplete")
        yield from torch.from_file(source.path, size=sum(sizes), dtype=dtype).split(sizes)
