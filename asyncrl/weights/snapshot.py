"""An immutable copy of one rank's shard of one version."""

import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from asyncrl.types import Array
from asyncrl.weights import Ipc, Layout, Shape, rows_of

BUCKET_BYTES = 256 << 20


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


class Snapshot:
    def __init__(
        self, layout: Layout, read: Callable[[str], Tensor], device: torch.device, shard: int = 0
    ) -> None:
        """Copies to `device` what `read` gives, which is this shard's rows of each tensor."""
        self.layout = layout
        self._buckets = []
        dtype, from_gpu = getattr(torch, layout.dtype), False
        for whole in layout.buckets:
            shapes = {name: (len(rows_of(s[0], shard, layout.shards)), *s[1:]) for name, s in whole.items()}
            tensors = {name: read(name) for name in shapes}
            from_gpu = any(tensor.is_cuda for tensor in tensors.values())
            size, pinned = sum(map(math.prod, shapes.values())), from_gpu and device.type == "cpu"
            self._buckets.append(bucket := torch.empty(size, dtype=dtype, device=device, pin_memory=pinned))
            for name, view in unpack(shapes, bucket):
                view.copy_(tensors[name], non_blocking=True)  # only then is it cast on the GPU
        if from_gpu:
            torch.cuda.current_stream().synchronize()

    def bucket(self, number: int) -> Array:
        """Returns one bucket's bytes, in CPU memory."""
        return self._buckets[number].view(torch.uint8).cpu().numpy()

    def share(self) -> Ipc:
        return ipc_handles(self._buckets)
