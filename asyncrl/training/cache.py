"""Keeping torch's cache of GPU memory from filling the card.

Packs differ in size, so cached blocks often do not fit and torch takes more, step after step. It gives them
back only when it runs out itself, and never for an engine or for NCCL.
"""

import torch

SLACK = 1.2  # times the most that tensors have ever taken
HEADROOM = 2 << 30  # bytes, for what allocates past torch: NCCL, and kernels as they are first used


def trim_cache(device: torch.device) -> None:
    """Only when it matters, since the next step must then ask the driver for all of it again."""
    if device.type != "cuda":
        return
    bloated = torch.cuda.memory_reserved(device) > SLACK * torch.cuda.max_memory_allocated(device)
    if bloated or torch.cuda.mem_get_info(device)[0] < HEADROOM:
        torch.cuda.empty_cache()
