"""Decodes on the fast path: all sequences in one batch, over a KV cache of asyncrl's own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from asyncrl.engines.decoder import Decoder, DecodeState, Ids
from asyncrl.models.fast_path import Attend, causal_window_mask
from asyncrl.types import ImageSpan

_GROWTH = 32  # the cache grows by this many rows or positions at a time


class FastDecoder(Decoder):
    """Sequence i keeps its keys and values in row i of the KV cache, so a step reads one contiguous slice."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._cache: dict[Any, Tensor] = {}  # by layer: (key or value, row, head, position, size)

    def move(self, device: torch.device) -> None:
        self._cache.clear()
        super().move(device)

    def _all_logits(self, tokens: Sequence[int], images: Sequence[ImageSpan]) -> Tensor:
        options = self._options([range(len(tokens))], _causal)
        logits: Tensor = self._forward_whole(tokens, images, keep=0, **options).logits[0]
        return logits

    def _remove(self, leaving: set[DecodeState]) -> None:
        """Removes sequences, and moves the last cache rows into the gaps."""
        size = sum(state not in leaving for state in self.states)
        gaps = [row for row in range(size) if self.states[row] in leaving]
        movers = [row for row in range(size, len(self.states)) if self.states[row] not in leaving]
        if size < len(self.states):
            for cache in self._cache.values():
                cache[:, gaps] = cache[:, movers]
                cache[:, size : len(self.states)] = 0  # a mask would not hide a NaN from the row's next user
        for gap, mover in zip(gaps, movers, strict=True):
            self.states[gap] = self.states[mover]
        del self.states[size:]

    def _prefill(self, states: list[DecodeState]) -> Tensor:
        first, prompt = len(self.states) - len(states), states[0].request.prompt

        def attend(layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
            self._reserve(layer, k, len(prompt))[:, first:] = torch.stack([k, v])
            return _causal(layer, q, k, v, scale, window)

        options = self._options([range(len(prompt))], attend)
        logits: Tensor = self._forward_whole(prompt, states[0].request.images, states, **options).logits
        return logits[:, -1]

    def _decode(self) -> Tensor:
        places = [len(state.request.prompt) + len(state.tokens) - 1 for state in self.states]
        length = max(places) + 1
        rows = torch.arange(len(places), device=self.model.device)
        newest = torch.tensor(places, device=self.model.device)
        age = newest[:, None, None, None] - torch.arange(length, device=self.model.device)

        def attend(layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
            keys, values = self._reserve(layer, k, length)
            keys[rows, :, newest], values[rows, :, newest] = k[:, :, 0], v[:, :, 0]
            # Treat query heads that share a KV head as extra query tokens, to avoid repeating the cache.
            grouped = q.reshape(len(places), k.shape[1], -1, q.shape[-1])
            mask = causal_window_mask(age, window)
            out = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
            return out.reshape(len(places), 1, q.shape[1], -1)

        self.adapters.choose([state.request.slot for state in self.states])
        last = [state.tokens[-1:] for state in self.states]
        options = self._options([[state.position] for state in self.states], attend)
        logits: Tensor = self._forward(last, **options).logits
        return logits[:, 0]

    def _reserve(self, layer: Any, key: Tensor, length: int) -> Tensor:
        """Grows the layer's cache if needed, and returns the first `length` positions of the rows in use."""
        rows = len(self.states)
        cache = self._cache.get(layer)
        if cache is None:
            cache = key.new_zeros(2, 0, key.shape[1], 0, key.shape[3])
        more_rows = rows - cache.shape[1] + _GROWTH if rows > cache.shape[1] else 0
        more_length = length - cache.shape[3] + _GROWTH if length > cache.shape[3] else 0
        if more_rows or more_length:
            cache = self._cache[layer] = pad(cache, (0, 0, 0, more_length, 0, 0, 0, more_rows))
        return cache[:, :rows, :, :length]

    def _options(self, positions: Ids, attend: Attend) -> dict[str, Any]:
        places = torch.tensor(positions, device=self.model.device)
        return {"position_ids": places, "use_cache": False, "attend": attend}


def _causal(layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
    positions = torch.arange(q.shape[2], device=q.device)
    mask = causal_window_mask(positions[:, None] - positions, window)
    return scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(1, 2)
