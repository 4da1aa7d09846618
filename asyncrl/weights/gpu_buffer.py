"""Room for the next version on an engine's GPUs, held by the generator's own process."""

import torch

from asyncrl.weights import Ipc, Layout
from asyncrl.weights.snapshot import ipc_handles


class GpuBuffer:
    """The workers' GPUs share the buckets, so none holds the whole model.

    Filling it takes only the GPUs' copy engines, and no time of the processes that decode.
    """

    def __init__(self, layout: Layout, workers: int) -> None:
        self._dtype, gpus = getattr(torch, layout.dtype), torch.cuda.device_count()
        self._buckets = [
            torch.empty(layout.size(number) * layout.itemsize, dtype=torch.uint8, device=owner % gpus)
            for number, owner in enumerate(layout.owners(workers))
        ]

    def write(self, bucket: int, start: int, data: memoryview) -> None:
        self._buckets[bucket][start : start + len(data)].copy_(torch.frombuffer(data, dtype=torch.uint8))

    def read(self, bucket: int, start: int, size: int) -> memoryview:
        return self._buckets[bucket][start : start + size].cpu().numpy().data

    def share(self) -> Ipc:
        return ipc_handles(bucket.view(self._dtype) for bucket in self._buckets)
