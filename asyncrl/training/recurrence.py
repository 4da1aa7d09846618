"""Gated DeltaNet over a pack. A shared token is projected once, but each sequence has its own recurrence."""

from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from asyncrl.training.attention import has_flash, to_device
from asyncrl.training.packing import Pack


def missing_kernel(device: torch.device, dtype: torch.dtype) -> str | None:
    if not has_flash(device, dtype):
        return "its Gated DeltaNet layers are packed only on a GPU, in bf16"
    return None if find_spec("fla") else "to pack its Gated DeltaNet layers, install asyncrl[fla]"


class PackedRecurrence:
    def __init__(self, pack: Pack, width: int, device: torch.device) -> None:
        """`width` is that of the convolution."""
        lengths, paths = np.diff(pack.query_ends), pack.sequences()
        own = np.repeat(pack.key_ends[1:] - pack.query_ends[1:], lengths) + np.arange(len(pack.tokens))
        self._keys, self._own = to_device(pack.keys, device), to_device(own, device)
        ends = pack.key_ends.astype(np.int64)
        self._ends = to_device(ends, device), torch.tensor(ends)

        # A segment's first tokens do not follow their neighbours in the pack, but their prefix or nothing.
        windows = []
        for length, path in zip(lengths, paths, strict=True):
            keys = np.concatenate([np.full(width - 1, -1), path])
            windows.append(np.lib.stride_tricks.sliding_window_view(keys, width)[-length:][: width - 1])
        self._windows = to_device(np.concatenate(windows), device)

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """A causal depthwise convolution of (tokens, channels), in fp32."""
        taps, windows = weight.float().T, self._windows
        padded = pad(x, (0, 0, len(taps) - 1, 0))
        out: Any = sum(padded[n : n + len(x)] * taps[n] for n in range(len(taps)))
        starts = (x[windows.clamp(min=0)] * (windows >= 0)[..., None] * taps).sum(1)
        fixed: Tensor = out.index_copy(0, windows[:, -1], starts)
        return fixed

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        """Starting branches from saved states would take a call for each level of the tree."""
        inputs = tuple(_take_rows(each, self._keys)[None] for each in (q, k, v, decay, beta))
        return _take_rows(_kernel(inputs, *self._ends)[0], self._own)


def _take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """Goes through fp32, since adding up the gradients of a row's copies in bf16 is slow and inexact."""
    return x.float().index_select(0, rows).to(x.dtype)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _kernel(inputs: tuple[Tensor, ...], ends: Tensor, on_host: Tensor) -> Any:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule(
        *inputs, use_qk_l2norm_in_kernel=True, cu_seqlens=ends, cu_seqlens_cpu=on_host
    )[0]
