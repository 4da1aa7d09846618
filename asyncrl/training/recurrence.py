"""Gated DeltaNet over a pack: prompts come first, and each sequence starts from its prompt's state."""

import itertools
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from asyncrl.training.attention import has_flash, to_device
from asyncrl.training.packing import Pack

# Launching the kernel is slow. So one call that repeats short prompts for each sequence is faster than two.
_MOST_REPEATED = 1.25  # times the pack's tokens


def missing_kernel(device: torch.device, dtype: torch.dtype) -> str | None:
    if not has_flash(device, dtype):
        return "its Gated DeltaNet layers are packed only on a GPU, in bf16"
    return None if find_spec("fla") else "to pack its Gated DeltaNet layers, install asyncrl[fla]"


class PackedRecurrence:
    def __init__(self, pack: Pack, width: int, device: torch.device) -> None:
        """`width` is that of the convolution."""
        lengths, is_prompt = np.diff(pack.query_ends), pack.positions[pack.query_ends[:-1]] == 0
        order = np.argsort(np.repeat(~is_prompt, lengths), kind="stable")
        inverse = np.argsort(order)
        self.order, self.inverse = to_device(order, device), to_device(inverse, device)
        self._prompts = to_device(np.cumsum(is_prompt)[~is_prompt] - 1, device)  # of each other segment
        ends = [np.cumsum([0, *lengths[which]]) for which in (is_prompt, ~is_prompt)]
        self._ends = [(to_device(each, device), torch.tensor(each)) for each in ends]

        # A segment's first tokens do not follow their neighbours in the pack, but their prompt or nothing.
        windows = []
        for length, (first, last) in zip(lengths, itertools.pairwise(pack.key_ends), strict=True):
            keys = np.concatenate([np.full(width - 1, -1), inverse[pack.keys[first:last]]])
            windows.append(np.lib.stride_tricks.sliding_window_view(keys, width)[-length:][: width - 1])
        self._windows = to_device(np.concatenate(windows), device)

        self._whole = None
        if len(pack.keys) < _MOST_REPEATED * len(order):
            own = np.repeat(pack.key_ends[1:] - pack.query_ends[1:], lengths) + np.arange(len(order))
            arrays = inverse[pack.keys], own[order], pack.key_ends.astype(np.int64)
            self._whole = *(to_device(each, device) for each in arrays), torch.tensor(arrays[2])

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """A causal depthwise convolution of (tokens, channels), in fp32."""
        taps, windows = weight.float().T, self._windows
        padded = pad(x, (0, 0, len(taps) - 1, 0))
        out: Any = sum(padded[n : n + len(x)] * taps[n] for n in range(len(taps)))
        starts = (x[windows.clamp(min=0)] * (windows >= 0)[..., None] * taps).sum(1)
        fixed: Tensor = out.index_copy(0, windows[:, -1], starts)
        return fixed

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        zeros = partial(q.new_zeros, dtype=torch.float32)
        state = v.shape[1], k.shape[2], v.shape[2]
        if self._whole:
            keys, own, *ends = self._whole
            inputs = tuple(each.index_select(0, keys)[None] for each in (q, k, v, decay, beta))
            return _kernel(inputs, zeros((len(ends[1]) - 1, *state)), *ends)[0][0].index_select(0, own)
        sizes = [int(on_host[-1]) for _, on_host in self._ends]
        prompts, rests = zip(
            *(each[None].split(sizes, dim=1) for each in (q, k, v, decay, beta)), strict=True
        )
        out, states = _kernel(prompts, zeros((len(self._ends[0][1]) - 1, *state)), *self._ends[0])
        return torch.cat([out[0], _kernel(rests, states[self._prompts], *self._ends[1])[0][0]])


def _kernel(
    inputs: tuple[Tensor, ...], states: Tensor, ends: Tensor, on_host: Tensor
) -> tuple[Tensor, Tensor]:
    """Always takes and returns states, since each variant of the kernel is compiled and tuned apart."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    out, final = chunk_gated_delta_rule(
        *inputs,
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=ends,
        cu_seqlens_cpu=on_host,
    )
    return out, final
