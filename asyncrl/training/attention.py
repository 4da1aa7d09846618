"""Attention over a pack: each segment sees its own keys and no others."""

import itertools
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from asyncrl.messages import Array
from asyncrl.models import Attend
from asyncrl.training.packing import Pack


def packed_attention(pack: Pack, device: torch.device, dtype: torch.dtype) -> Attend:
    flash = device.type == "cuda" and dtype == torch.bfloat16
    return _flash(pack, device) if flash else _masked(pack, device)


def to_device(array: Array, device: torch.device) -> Tensor:
    """A copy, since arrays from Ray are read-only. It does not wait for the GPU's earlier work."""
    return torch.tensor(array).to(device, non_blocking=True)


def _flash(pack: Pack, device: torch.device) -> Attend:
    keys, query_ends, key_ends = (to_device(a, device) for a in (pack.keys, pack.query_ends, pack.key_ends))
    longest = int(np.diff(pack.query_ends).max()), int(np.diff(pack.key_ends).max())

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        k, v = (x.index_select(0, keys) for x in (k, v))
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        # The kernel lines a segment's last query up with its last key, so the prompt is seen whole.
        sight = (-1 if window is None else window - 1, 0)
        out: Tensor = varlen_attn(q, k, v, query_ends, key_ends, *longest, scale=scale, window_size=sight)  # type: ignore[assignment]
        return out[None]

    return attend


def _masked(pack: Pack, device: torch.device) -> Attend:
    """Its cost grows with the square of the pack, which is why packs are small where it is used."""

    @cache
    def mask(window: int | None) -> Tensor:
        visible = np.zeros((len(pack.tokens),) * 2, bool)
        segments = zip(itertools.pairwise(pack.query_ends), itertools.pairwise(pack.key_ends), strict=True)
        for (start, end), (first, last) in segments:
            keys = pack.keys[first:last]
            age = pack.positions[start:end, None] - pack.positions[keys]
            visible[start:end, keys] = (age >= 0) & (age < (window or len(keys)))
        return to_device(visible, device)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        return scaled_dot_product_attention(q, k, v, mask(window), scale=scale, enable_gqa=True).transpose(
            1, 2
        )

    return attend
