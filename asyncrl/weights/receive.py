"""Receives weights, in the process that holds the engine's model."""

import pickle
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from asyncrl.weights import Collective, Ipc, Weights, collective
from asyncrl.weights.snapshot import unpack


def receive(weights: Weights, device: torch.device, reader: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Yields (name, tensor) pairs, holding about one bucket in memory at a time."""
    for shapes, bucket in zip(weights.layout.buckets, _buckets(weights, device, reader), strict=True):
        yield from unpack(shapes, bucket)
        if bucket.is_cuda:
            torch.cuda.synchronize(device)  # the learner may reuse the memory once we release it


def _buckets(weights: Weights, device: torch.device, reader: int) -> Iterator[Tensor]:
    layout, source = weights.layout, weights.source
    dtype = getattr(torch, layout.dtype)
    sizes = [layout.size(number) for number in range(len(layout.buckets))]
    if isinstance(source, Ipc):
        for rebuild, arguments in map(pickle.loads, source.handles):
            yield rebuild(*arguments)
    elif isinstance(source, Collective):
        for size in sizes:
            yield collective.broadcast(source, 1 + reader, torch.empty(size, dtype=dtype, device=device))
    else:
        if Path(source.path).stat().st_size != sum(sizes) * dtype.itemsize:
            raise ValueError(f"version {weights.version} arrived incomplete")
        yield from torch.from_file(source.path, size=sum(sizes), dtype=dtype).split(sizes)
