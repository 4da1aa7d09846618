"""What a model needs in order to take the fast path. Any other takes the plain path: its own `forward`.

On the fast path the learner and the transformers engine each pass their own attention (over packed sequences,
or over a KV cache) to the forward pass as `attend=`. So neither depends on how a release of transformers
builds masks or caches.
"""

from collections.abc import Collection
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from asyncrl.models.loading import context_length, text_modules, text_setting

ATTENTION = "asyncrl"
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_POSITIONS = ("position_ids", "cache_position")  # models pass these to attention, which has no use for them


class Attend(Protocol):
    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Takes (batch, heads, tokens, head size) and returns (batch, tokens, heads, head size)."""


def causal_window_mask(age: Tensor, window: int | None) -> Tensor:
    """Whether a query attends to a key `age` positions before it."""
    return age >= 0 if window is None else (age >= 0) & (age < window)


def known_obstacle(model: Any, also_supported: Collection[str] = ()) -> str | None:
    """Returns why the model cannot take the fast path, if that shows without running it."""
    config = model.config
    if other := {*(text_setting(config, "layer_types") or ())} - _ATTENTION_LAYERS - {*also_supported}:
        return f"it has {' and '.join(sorted(other))} layers"
    if text_setting(config, "attn_logit_softcapping"):
        return "its attention has a soft cap"
    if text_setting(config, "kv_lora_rank"):
        return "it has latent attention"
    if any(getattr(module, "sinks", None) is not None for module in text_modules(model).values()):
        return "its attention has sinks"
    return None


def finish_logits(config: Any, logits: Tensor) -> Tensor:
    """Applies what a model does to the output of its LM head."""
    if divisor := text_setting(config, "logits_scaling"):
        logits = logits / divisor
    if factor := text_setting(config, "logit_scale"):
        logits = logits * factor
    if cap := text_setting(config, "final_logit_softcapping"):
        logits = (logits / cap).tanh() * cap
    return logits


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    window = options.get("sliding_window")
    if not torch.compiler.is_compiling():
        _require_nothing_ignored(module, window, {"a mask": attention_mask, **options})
    return attend(module, q, k, v, options.get("scaling") or q.shape[-1] ** -0.5, window), None


def _require_nothing_ignored(module: Any, window: int | None, options: dict[str, Any]) -> None:
    """What these change may show only in long sequences or at large scores, where no comparison looks."""
    for name, value in options.items():
        if (isinstance(value, Tensor) and name not in _POSITIONS) or (name == "softcap" and value):
            raise NotImplementedError(f"its attention takes {name}")
    kinds = getattr(module.config, "layer_types", None)
    slides = not kinds or kinds[module.layer_idx] == "sliding_attention"
    declared: Any = (slides and getattr(module.config, "sliding_window", None)) or None
    if declared != window and (window or declared < (context_length(module.config) or torch.inf)):
        raise NotImplementedError("it applies its sliding window through a mask")


AttentionInterface.register(ATTENTION, _attention)
