"""Decodes on the plain path: the model's own `forward`, with its own cache or with none."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from asyncrl.engines.decoder import Decoder, DecodeState
from asyncrl.models.vision import has_mrope
from asyncrl.types import ImageSpan

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by release and by family


class _Batch(Struct):
    """Sequences that began together from one prompt. They have one length, and so need no padding."""

    states: list[DecodeState]
    cache: Any = None


class PlainDecoder(Decoder):
    def __init__(self, model: Any, *, cached: bool) -> None:
        super().__init__(model)
        self._cache_name = next((name for name in _CACHE_NAMES if cached and name in self._arguments), None)
        self._batches: list[_Batch] = []

    def _all_logits(self, tokens: Sequence[int], images: Sequence[ImageSpan]) -> Tensor:
        logits: Tensor = self._forward_whole(tokens, images, keep=0, use_cache=False).logits[0]
        return logits

    def _remove(self, leaving: set[DecodeState]) -> None:
        for batch in self._batches:
            rows = [row for row, state in enumerate(batch.states) if state not in leaving]
            if 0 < len(rows) < len(batch.states):
                self._select(batch, rows)
            batch.states = [batch.states[row] for row in rows]
        self._batches = [batch for batch in self._batches if batch.states]
        self.states = [state for batch in self._batches for state in batch.states]

    def _prefill(self, states: list[DecodeState]) -> Tensor:
        self._batches.append(batch := _Batch(states))
        request = states[0].request
        logits = self._advance(batch, partial(self._forward_whole, request.prompt, request.images, states))
        self._select(batch, [0] * len(states))
        return logits

    def _decode(self) -> Tensor:
        logits = []
        for batch in self._batches:
            self.adapters.choose([batch.states[0].request.slot])
            logits += self._decode_batch(batch)
        return torch.cat(logits)

    def _decode_batch(self, batch: _Batch) -> list[Tensor]:
        states, request = batch.states, batch.states[0].request
        if self._cache_name:
            # With M-RoPE, the model would go on from the positions of the last prompt that it saw.
            places = torch.tensor([[state.position] for state in states], device=self.model.device)
            given: Any = {"position_ids": places} if has_mrope(self.model.base_model) else {}
            last = [state.tokens[-1:] for state in states]
            return [self._advance(batch, partial(self._forward, last, **given))]
        whole = [[*request.prompt, *state.tokens] for state in states]
        if request.images:
            forward = partial(self._forward_whole, images=request.images)
            return [self._advance(batch, partial(forward, tokens)) for tokens in whole]
        return [self._advance(batch, partial(self._forward, whole))]

    def _advance(self, batch: _Batch, forward: Callable[..., Any]) -> Tensor:
        if self._cache_name:
            output = forward(use_cache=True, **{self._cache_name: batch.cache})
            batch.cache = output[self._cache_name]
        else:
            output = forward(use_cache=False)
        logits: Tensor = output.logits[:, -1]
        return logits

    def _select(self, batch: _Batch, rows: list[int]) -> None:
        if self._cache_name:
            batch.cache.reorder_cache(torch.tensor(rows, device=self.model.device))
