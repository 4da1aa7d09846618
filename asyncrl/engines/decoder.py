"""A small continuous-batching decode loop over a transformers model."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from asyncrl.engines import Request
from asyncrl.engines.multi_lora import MultiLora
from asyncrl.models.loading import ATTENTION, Attend, causal_window_mask
from asyncrl.types import Sampling

_GROWTH = 32  # the cache grows by this many rows or positions at a time

_Ids = Sequence[Sequence[int]]


class DecodeState:
    """The state of one request that is being decoded."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.rng = random.Random(request.seed)


class Decoder:
    """Sequence i keeps its keys and values in row i of the KV cache, so a step reads one contiguous slice."""

    def __init__(self, model: Any) -> None:
        model.set_attn_implementation(ATTENTION)
        self.model = model
        self.adapters = MultiLora(model)
        self.states: list[DecodeState] = []
        self._cache: dict[Any, Tensor] = {}  # by layer: (key or value, row, head, position, size)

    @torch.inference_mode()
    def step(self, leaving: set[DecodeState], joining: Sequence[DecodeState]) -> None:
        """Removes and adds sequences, and then samples one more token for each."""
        self._remove(leaving)
        logits = [self._decode()] if self.states else []
        alike: dict[tuple[tuple[int, ...], int | None], list[DecodeState]] = {}
        for state in joining:
            alike.setdefault((state.request.prompt, state.request.slot), []).append(state)
        logits += [self._prefill(prompt, slot, states) for (prompt, slot), states in alike.items()]
        if logits:
            _draw(torch.cat(logits).float(), self.states)

    @torch.inference_mode()
    def score(self, tokens: Sequence[int], slot: int | None) -> Tensor:
        self.adapters.choose([slot])
        logits = self._forward([tokens[:-1]], [range(len(tokens) - 1)], _causal, keep=0)[0].float()
        targets = torch.tensor(tokens[1:], device=logits.device)
        return logits.log_softmax(-1).gather(1, targets[:, None])[:, 0].cpu()

    def move(self, device: torch.device) -> None:
        """Moves the model and frees the KV cache. No request may be in flight."""
        self._cache.clear()
        self.model.to(device)
        torch.cuda.empty_cache()

    def _remove(self, leaving: set[DecodeState]) -> None:
        """Removes sequences, and moves the last cache rows into the gaps."""
        size = sum(state not in leaving for state in self.states)
        gaps = [row for row in range(size) if self.states[row] in leaving]
        movers = [row for row in range(size, len(self.states)) if self.states[row] not in leaving]
        if gaps:
            for cache in self._cache.values():
                cache[:, gaps] = cache[:, movers]
        for gap, mover in zip(gaps, movers, strict=True):
            self.states[gap] = self.states[mover]
        del self.states[size:]

    def _prefill(self, prompt: tuple[int, ...], slot: int | None, states: list[DecodeState]) -> Tensor:
        """Computes a prompt once for all the sequences that share it."""
        first = len(self.states)
        self.states += states
        self.adapters.choose([slot])

        def attend(layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
            self._reserve(layer, k, len(prompt))[:, first:] = torch.stack([k, v])
            return _causal(layer, q, k, v, scale, window)

        return self._forward([prompt], [range(len(prompt))], attend)[:, 0].expand(len(states), -1)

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
        return self._forward(last, [[place] for place in places], attend)[:, 0]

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

    def _forward(self, tokens: _Ids, positions: _Ids, attend: Attend, keep: int = 1) -> Tensor:
        logits: Tensor = self.model(
            input_ids=torch.tensor(tokens, device=self.model.device),
            position_ids=torch.tensor(positions, device=self.model.device),
            use_cache=False,
            logits_to_keep=keep,
            attend=attend,
        ).logits
        return logits


def _causal(layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
    positions = torch.arange(q.shape[2], device=q.device)
    mask = causal_window_mask(positions[:, None] - positions, window)
    return scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(1, 2)


def _draw(logits: Tensor, states: list[DecodeState]) -> None:
    """Samples a token for each sequence from its own RNG, so the result does not depend on the batch."""
    for row, state in zip(logits, states, strict=True):
        sampling = state.request.sampling
        logprobs = _distribution(row, sampling)
        if sampling.temperature == 0:
            token = int(logprobs.argmax())
        else:
            cumulative = logprobs.exp().cumsum(0, dtype=torch.float64)
            if not cumulative[-1].isfinite():
                raise FloatingPointError("the model's logits are not finite")
            token = int(torch.searchsorted(cumulative, state.rng.random() * cumulative[-1], right=True))
        state.tokens.append(token)
        state.logprobs.append(float(logprobs[token]))


def _distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    if sampling.temperature == 0:
        return logits.log_softmax(0)
    logits = logits / sampling.temperature
    if sampling.top_k is not None and sampling.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[-1], -torch.inf)
    if sampling.top_p < 1:
        probabilities, order = logits.softmax(0).sort(descending=True)
        logits[order[probabilities.cumsum(0) - probabilities >= sampling.top_p]] = -torch.inf
    return logits.log_softmax(0)
