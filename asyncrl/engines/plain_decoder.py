"""Decodes on the plain path: the model's own `forward`, with its own cache or with none."""

from collections.abc import Sequence
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from asyncrl.engines.decoder import Decoder, DecodeState, Ids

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

    def _all_logits(self, tokens: Sequence[int]) -> Tensor:
        logits: Tensor = self._forward([tokens], keep=0, use_cache=False).logits[0]
        return logits

    def _remove(self, leaving: set[DecodeState]) -> None:
        for batch in self._batches:
            rows = [row for row, state in enumerate(batch.states) if state not in leaving]
            if 0 < len(rows) < len(batch.states):
                self._select(batch, rows)
            batch.states = [batch.states[row] for row in rows]
        self._batches = [batch for batch in self._batches if batch.states]
        self.states = [state for batch in self._batches for state in batch.states]

    def _prefill(self, prompt: tuple[int, ...], states: list[DecodeState]) -> Tensor:
        self._batches.append(batch := _Batch(states))
        logits = self._advance(batch, [prompt])
        self._select(batch, [0] * len(states))
        return logits

    def _decode(self) -> Tensor:
        logits = []
        for batch in self._batches:
            self.adapters.choose([batch.states[0].request.slot])
            tokens = [
                s.tokens[-1:] if self._cache_name else [*s.request.prompt, *s.tokens] for s in batch.states
            ]
            logits.append(self._advance(batch, tokens))
        return torch.cat(logits)

    def _advance(self, batch: _Batch, tokens: Ids) -> Tensor:
        if self._cache_name:
            output = self._forward(tokens, use_cache=True, **{self._cache_name: batch.cache})
            batch.cache = output[self._cache_name]
        else:
            output = self._forward(tokens, use_cache=False)
        logits: Tensor = output.logits[:, -1]
        return logits

    def _select(self, batch: _Batch, rows: list[int]) -> None:
        if self._cache_name:
            batch.cache.reorder_cache(torch.tensor(rows, device=self.model.device))
