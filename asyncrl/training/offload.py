"""Offloads tensors to CPU memory and back, for a learner that is colocated with an engine.

Each tensor stays the same object and only its storage is freed, so FSDP and the optimizer are unaffected.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from asyncrl.training.optimizer import local

SLACK = 1.2  # torch may cache up to this multiple of its peak allocation
HEADROOM = 2 << 30  # bytes kept free for allocations outside torch: NCCL, and lazily loaded kernels


class CpuOffload:
    def __init__(self) -> None:
        self._storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}  # original -> CPU copy

    @torch.no_grad()
    def offload(self, tensors: Iterable[Tensor]) -> None:
        for storage in {local(tensor).untyped_storage() for tensor in tensors}:
            if storage.resizable() and storage not in self._storages:
                host = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=storage.is_cuda)
                self._storages[storage] = host.untyped_storage().copy_(storage)
                storage.resize_(0)
        torch.cuda.empty_cache()

    def fetch(self) -> None:
        while self._storages:
            storage, host = self._storages.popitem()
            storage.resize_(host.nbytes())
            storage.copy_(host)

    @torch.no_grad()
    def readable(self, tensor: Tensor) -> Tensor:
        """Returns the tensor or, if it is offloaded, this rank's shard in CPU memory."""
        part = local(tensor)
        if (host := self._storages.get(part.untyped_storage())) is None:
            return tensor.detach()
        return torch.empty(0, dtype=part.dtype).set_(host, part.storage_offset(), part.shape, part.stride())


def trim_cache(device: torch.device) -> None:
    """Empties torch's cache if it has grown too large. Refilling it costs time, so not at every step.

    Packs differ in size, so cached blocks often do not fit and the cache grows step after step. torch frees
    it when it runs out of memory itself, but never for an engine or for NCCL.
    """
    if device.type != "cuda":
        return
    bloated = torch.cuda.memory_reserved(device) > SLACK * torch.cuda.max_memory_allocated(device)
    if bloated or torch.cuda.mem_get_info(device)[0] < HEADROOM:
        torch.cuda.empty_cache()
