"""A process group between the learner and one engine: NCCL on GPUs, gloo on CPUs.

It is separate from torch's default group, which FSDP uses on one side and vLLM on the other.
"""

from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from asyncrl.weights import Collective

TIMEOUT = timedelta(minutes=10)


def broadcast(group: Collective, rank: int, bucket: Tensor) -> Tensor:
    """Send `bucket` from rank 0, or fill it on any other rank."""
    if not bucket.is_cuda:
        _join(group, rank, nccl=False).broadcast([bucket.view(torch.uint8)]).wait()
        return bucket
    with torch.cuda.device(bucket.device):
        if rank == 0:
            # Use a separate CUDA stream, so that training does not wait for a slow reader.
            with torch.cuda.stream(stream := torch.cuda.Stream()):
                _join(group, rank, nccl=True).broadcast([bucket]).wait()
            stream.synchronize()
        else:
            _join(group, rank, nccl=True).broadcast([bucket]).wait()
    return bucket


@cache
def _join(group: Collective, rank: int, nccl: bool) -> Any:
    store = dist.PrefixStore(group.name, dist.TCPStore(group.host, group.port, timeout=TIMEOUT))
    size = 1 + group.readers
    if nccl:
        return dist.ProcessGroupNCCL(store, rank, size, dist.ProcessGroupNCCL.Options())
    return dist.ProcessGroupGloo(store, rank, size, TIMEOUT)
