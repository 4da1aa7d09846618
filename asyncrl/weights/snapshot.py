"""An immutable copy of one rank's shard of one version."""

import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from asyncrl.types import Array
from asyncrl.weights import Ipc, Layout, Shape, rows_of

BUCKET_BYTES = 256 << 20
SLAB_ELEMENTS = 1 << 29


def plan_layout(
    shapes: Mapping[str, Shape], dtype: torch.dtype, bucket_bytes: int = BUCKET_BYTES, shards: int = 1
) -> Layout:
    """Fills buckets in order. A tensor is never split, so one larger than a bucket gets its own."""
    buckets: list[dict[str, Shape]] = []
    room = 0
    for name, shape in shapes.items():
        size = math.prod(shape) * dtype.itemsize
        if size > room:
            buckets.append({})
            room = bucket_bytes
        buckets[-1][name] = shape
        room -= size
    return Layout(str(dtype).removeprefix("torch."), tuple(buckets), shards)


def unpack(shapes: Mapping[str, Shape], bucket: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yields (name, view) for each tensor in a bucket."""
    pieces = bucket.split([math.prod(shape) for shape in shapes.values()])
    for (name, shape), piece in zip(shapes.items(), pieces, strict=True):
        yield name, piece.view(shape)


def ipc_handles(buckets: Iterable[Tensor]) -> Ipc:
    """For one reader only: torch's reference count expects one for each handle."""
    return Ipc([pickle.dumps(reduce_tensor(bucket)) for bucket in buckets])


def in_slabs(sizes: Sequence[int], allocate: Callable[[int], Tensor]) -> Iterator[Tensor]:
    """Yields a tensor of each size. torch rounds pinned memory up to a power of two, so they share it."""
    left, free = sum(sizes), allocate(0)
    for size in sizes:
        if size > len(free):
            free = allocate(1 << (max(size, min(left, SLAB_ELEMENTS)) - 1).bit_length())
        yield free[:size]
        left, free = left - size, free[size:]


class Snapshot:
    def __init__(
        self, layout: Layout, read: Callable[[str], Tensor], device: torch.device, shard: int = 0
    ) -> None:
        """Copies to `device` what `read` gives, which is this shard's rows of each tensor."""
        self.layout = layout
        dtype = getattr(torch, layout.dtype)
        shapes = [
            {name: (len(rows_of(s[0], shard, layout.shards)), *s[1:]) for name, s in whole.items()}
            for whole in layout.buckets
        ]
        sizes = [sum(map(math.prod, each.values())) for each in shapes]
        from_gpu = read(next(iter(shapes[0]))).is_cuda
        if from_gpu and device.type == "cpu":
            self._buckets = list(in_slabs(sizes, partial(torch.empty, dtype=dtype, pin_memory=True)))
        else:
            self._buckets = [torch.empty(size, dtype=dtype, device=device) for size in sizes]
        for each, bucket in zip(shapes, self._buckets, strict=True):
            for name, view in unpack(each, bucket):
                view.copy_(read(name), non_blocking=True)  # only then is it cast on the GPU
        if from_gpu:
            torch.cuda.current_stream().synchronize()

    def bucket(self, number: int) -> Array:
        """Returns one bucket's bytes, in CPU memory."""
        return self._buckets[number].view(torch.uint8).cpu().numpy()

    def share(self) -> Ipc:
        return ipc_handles(self._buckets)
