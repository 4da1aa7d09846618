"""Chooses the fastest decoder that gives the logprobs of the model's own `forward`."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from asyncrl.engines import Request
from asyncrl.engines.decoder import Decoder, DecodeState
from asyncrl.engines.fast_decoder import FastDecoder
from asyncrl.engines.plain_decoder import PlainDecoder
from asyncrl.errors import one_line
from asyncrl.models import fast_path, loading
from asyncrl.models.vision_check import TrialPrompt
from asyncrl.types import Sampling

TOLERANCE = 1e-3  # nats, in fp32
_USUAL_LENGTH = 24
_LONGEST_WINDOW = 256  # for longer ones, it is only checked that attention is told of them


def choose_decoder(
    model: Any, *, may_be_fast: bool = True, trial: TrialPrompt | None = None
) -> tuple[Decoder, str | None]:
    """Also returns why it takes the plain path, if it does. With a `trial`, it must take images too."""
    if trial:
        trial.require_same_logits(model)
    if model.config.get_text_config()._attn_implementation not in ("sdpa", "eager"):
        model.set_attn_implementation("sdpa")  # the check needs one that computes in fp32
    why = fast_path.known_obstacle(model) if may_be_fast else "as asked"
    if why is None and (why := _disagreement(FastDecoder(model), trial, fast=True)) is None:
        loading.set_text_attention(model, fast_path.ATTENTION)
        return FastDecoder(model), None
    if _disagreement(PlainDecoder(model, cached=True), trial, fast=False) is None:
        return PlainDecoder(model, cached=True), why
    why = f"{why}; its cache is not usable, so each token recomputes the sequence"
    return PlainDecoder(model, cached=False), why


def _disagreement(decoder: Decoder, trial: TrialPrompt | None, *, fast: bool) -> str | None:
    model, reference = decoder.model, PlainDecoder(decoder.model, cached=False)
    own_attention = model.config.get_text_config()._attn_implementation
    with nullcontext() if model.dtype == torch.float32 else _InFp32():
        try:
            loading.set_text_attention(model, fast_path.ATTENTION if fast else own_attention)
            states = _sample(decoder, trial)
        except NotImplementedError as error:
            return str(error)
        except Exception as error:  # model code may raise anything
            return f"batching raised {one_line(error)}"
        finally:
            loading.set_text_attention(model, own_attention)
        for state in states:
            tokens = [*state.request.prompt, *state.tokens]
            expected = reference.score(tokens, None, state.request.images)[-len(state.tokens) :]
            if not (expected - torch.tensor(state.logprobs)).abs().max() < TOLERANCE:
                return "its logprobs change when sequences are batched"
    return None


def _sample(decoder: Decoder, trial: TrialPrompt | None) -> list[DecodeState]:
    """Two sequences share a prompt, a longer one joins them, and then the first leaves."""
    window = loading.text_setting(decoder.model.config, "sliding_window") or 0
    length = max(_USUAL_LENGTH, window + 8 if window <= _LONGEST_WINDOW else 0)
    length = min(length, (loading.context_length(decoder.model.config) or 2 * length) - 4)
    long = tuple(10 + 7 * place % 23 for place in range(length))
    prompts = [long[3:8], long[3:8], long]
    states = [DecodeState(Request(prompt, Sampling(), seed)) for seed, prompt in enumerate(prompts)]
    if trial:
        states.append(DecodeState(Request(trial.tokens, Sampling(), 3, images=trial.images)))
    decoder.step(set(), states[:2])
    decoder.step(set(), states[2:])
    decoder.step({states[0]}, [])
    return states


class _InFp32(TorchDispatchMode):
    """Runs a bf16 model in fp32, where rounding hides nothing, without a second copy of its weights."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kept = args[:1] if function.is_view else ()  # a view of a weight is widened where it is used
        rest, kwargs = tree_map(_widen, (args[len(kept) :], kwargs or {}))
        return function(*kept, *rest, **kwargs)


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype == torch.bfloat16 else value
    return torch.float32 if value is torch.bfloat16 else value
