"""A small continuous-batching decode loop over a transformers model. A subclass keeps the cache."""

import inspect
import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from asyncrl.engines import Request
from asyncrl.engines.multi_lora import MultiLora
from asyncrl.models.vision import image_arguments_for_one
from asyncrl.types import ImageSpan, Sampling

Ids = Sequence[Sequence[int]]


class DecodeState:
    """The state of one request that is being decoded."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.rng = random.Random(request.seed)
        self.next_position = len(request.prompt)  # after the prompt; under M-RoPE, images take fewer

    @property
    def position(self) -> int:
        """Of its newest token."""
        return self.next_position + len(self.tokens) - 1


class Decoder(ABC):
    def __init__(self, model: Any) -> None:
        self.model = model
        self.adapters = MultiLora(model)
        self.states: list[DecodeState] = []
        self._arguments = inspect.signature(model.forward).parameters

    @torch.inference_mode()
    def step(self, leaving: set[DecodeState], joining: Sequence[DecodeState]) -> None:
        """Removes and adds sequences, and then samples one more token for each."""
        self._remove(leaving)
        logits = [self._decode()] if self.states else []
        alike: dict[Any, list[DecodeState]] = {}
        for state in joining:
            request = state.request
            alike.setdefault((request.prompt, request.images, request.slot), []).append(state)
        for (*_, slot), states in alike.items():
            self.states += states
            self.adapters.choose([slot])
            logits.append(self._prefill(states).expand(len(states), -1))
        if logits:
            _draw(torch.cat(logits).float(), self.states)

    @torch.inference_mode()
    def score(self, tokens: Sequence[int], slot: int | None, images: Sequence[ImageSpan] = ()) -> Tensor:
        self.adapters.choose([slot])
        logits = self._all_logits(tokens[:-1], images).float()
        targets = torch.tensor(tokens[1:], device=logits.device)
        return logits.log_softmax(-1).gather(1, targets[:, None])[:, 0].cpu()

    def move(self, device: torch.device) -> None:
        """Moves the model and frees the cache. No request may be in flight."""
        self.model.to(device)
        torch.cuda.empty_cache()

    def _forward(self, tokens: Ids, keep: int = 1, **options: Any) -> Any:
        """Computes at least the last `keep` logits, or all for 0."""
        options |= {"logits_to_keep": keep} if "logits_to_keep" in self._arguments else {}
        return self.model(input_ids=torch.tensor(tokens, device=self.model.device), **options)

    def _forward_whole(
        self,
        tokens: Sequence[int],
        images: Sequence[ImageSpan],
        states: Sequence[DecodeState] = (),
        keep: int = 1,
        **options: Any,
    ) -> Any:
        """Computes one sequence from its start, and sets the position from which `states` continue it."""
        if not images:
            return self._forward([tokens], keep, **options)
        with image_arguments_for_one(self.model, tokens, images) as arguments:
            for state in states:
                state.next_position = int(arguments["position_ids"][-1].flatten()[-1]) + 1
            return self.model(**options | arguments, logits_to_keep=keep)

    @abstractmethod
    def _remove(self, leaving: set[DecodeState]) -> None: ...

    @abstractmethod
    def _prefill(self, states: list[DecodeState]) -> Tensor:
        """Computes a prompt once for the newest states, which share it. Returns one row of logits."""

    @abstractmethod
    def _decode(self) -> Tensor:
        """Returns a row of logits for each state."""

    @abstractmethod
    def _all_logits(self, tokens: Sequence[int], images: Sequence[ImageSpan]) -> Tensor: ...


def _draw(logits: Tensor, states: list[DecodeState]) -> None:
    """Samples a token for each sequence from its own RNG, so the result does not depend on the batch.

    A sequence whose logits are not finite gets an arbitrary token, with a logprob of NaN.
    """
    for row, state in zip(logits, states, strict=True):
        sampling = state.request.sampling
        logprobs = _distribution(row, sampling)
        if sampling.temperature == 0 or logprobs[0].isnan():  # log_softmax spreads a NaN over the whole row
            token = int(logprobs.argmax())
        else:
            cumulative = logprobs.exp().cumsum(0, dtype=torch.float64)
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
        # The first always stays, even if top_p rounds to 0.
        logits[order[1:][probabilities.cumsum(0)[:-1] >= sampling.top_p]] = -torch.inf
    return logits.log_softmax(0)
