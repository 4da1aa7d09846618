"""Attention over packed sequences, in which each attends only to its own tokens, shared or not."""

import itertools
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from asyncrl.models.fast_path import causal_window_mask
from asyncrl.training.packing import Pack
from asyncrl.types import Array

FLASH_HEAD_SIZE = 256  # the widest that the kernel takes
_BLOCK_QUERIES = 128


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16


def to_device(array: Array, device: torch.device) -> Tensor:
    """Copies to the device without synchronizing. It copies first, since arrays from Ray are read-only."""
    return torch.tensor(array).to(device, non_blocking=True)


class MaskedAttention:
    """Uses a dense mask per block of segments, since one for the whole pack is quadratic in its length."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        paths, queries = pack.sequences(), np.diff(pack.query_ends)
        blocks, self.ages = [], []
        for _, block in itertools.groupby(range(len(paths)), lambda n: pack.query_ends[n] // _BLOCK_QUERIES):
            segments = list(block)
            blocks.append(keys := np.unique(np.concatenate([paths[n] for n in segments])))
            visible = np.repeat([np.isin(keys, paths[n]) for n in segments], queries[segments], axis=0)
            own = pack.positions[pack.query_ends[segments[0]] : pack.query_ends[segments[-1] + 1]]
            self.ages.append(to_device(np.where(visible, own[:, None] - pack.positions[keys], -1), device))
        self.keys = to_device(np.concatenate(blocks), device)

    def __call__(
        self, layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> Tensor:
        masks = (causal_window_mask(age, window) for age in self.ages)
        queries, keys = ([age.shape[side] for age in self.ages] for side in (0, 1))
        copies = (x.index_select(2, self.keys).split(keys, dim=2) for x in (k, v))
        attend = partial(scaled_dot_product_attention, scale=scale, enable_gqa=True)
        outs = [attend(*block) for block in zip(q.split(queries, dim=2), *copies, masks, strict=True)]
        return torch.cat(outs, dim=2).transpose(1, 2).contiguous()
