"""Sends weights from an immutable copy of one version."""

import math
import pickle
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from asyncrl.types import Array
from asyncrl.weights import Collective, Ipc, Layout, Shape, collective

BUCKET_BYTES = 256 << 20


def plan_layout(shapes: Mapping[str, Shape], dtype: torch.dtype, bucket_bytes: int = BUCKET_BYTES) -> Layout:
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
    return Layout(str(dtype).removeprefix("torch."), tuple(buckets))


def unpack(shapes: Mapping[str, Shape], bucket: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yields (name, view) for each tensor in a bucket."""
    pieces = bucket.split([math.prod(shape) for shape in shapes.values()])
    for (name, shape), piece in zip(shapes.items(), pieces, strict=True):
        yield name, piece.view(shape)


class Snapshot:
    def __init__(
        self,
        layout: Layout,
        read: Callable[[str], Tensor],
        device: torch.device,
        sender: torch.device | None = None,
    ) -> None:
        """Copies the weights to `device`. A collective moves them to `sender` one bucket at a time."""
        self.layout = layout
        self._sender = sender or device
        self._buckets = []
        for number, shapes in enumerate(layout.buckets):
            bucket = torch.empty(layout.size(number), dtype=getattr(torch, layout.dtype), device=device)
            for name, view in unpack(shapes, bucket):
                view.copy_(read(name))
            self._buckets.append(bucket)
        if device.type == "cuda":
            torch.cuda.current_stream().synchronize()  # readers use other CUDA streams

    def bucket(self, number: int) -> Array:
        """Returns one bucket's bytes, in CPU memory."""
        return self._buckets[number].view(torch.uint8).cpu().numpy()

    def share(self) -> Ipc:
        """Returns CUDA IPC handles for one reader only: torch's reference count expects one per handle."""
        return Ipc([pickle.dumps(reduce_tensor(bucket)) for bucket in self._buckets])

    def send(self, group: Collective) -> None:
        for bucket in self._buckets:
            collective.broadcast(group, 0, bucket.to(self._sender))
