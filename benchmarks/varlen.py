"""Flash attention for the peers, so that they need no flash-attn: torch's kernel, which asyncrl uses too."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float | None,
    **_: Any,
) -> Any:
    """Always causal, and without a window."""
    q, k, v = (each.to(torch.bfloat16) for each in (q, k, v))
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], dim=1) for each in (k, v))
    sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return varlen_attn(q, k, v, *sizes, scale=softmax_scale, window_size=(-1, 0))
