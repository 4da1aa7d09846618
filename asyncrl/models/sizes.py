"""Reads a model's sizes from its modules, which may be on the meta device."""

import math
import re
from collections import Counter
from typing import Any

from torch import nn

from asyncrl.models import loading
from asyncrl.models.delta_net import delta_net_layers
from asyncrl.models.experts import count_experts, expert_modules, experts_per_token
from asyncrl.models.hub import ModelShape


def shape_of(model: Any, adapter_parameters: int = 0, *, trains: bool = True) -> ModelShape:
    config, modules = model.config, loading.text_modules(model)
    vocabulary, hidden = model.get_output_embeddings().weight.shape
    layers = loading.text_setting(config, "num_hidden_layers") or 1
    attention = loading.attention_layers(model)
    keys = sum(_key_width(config, module, hidden) for module in attention)
    parameters = sum(each.numel() for each in model.parameters())
    in_layers, by_rows = _layer_sizes(model), Counter[int]()
    for each in model.parameters():
        by_rows[max(1, len(each)) if each.ndim else 1] += each.numel()
    heads = _common_count(config, "num_attention_heads") or 1
    # Latent attention has one cache for all heads.
    is_latent = any(hasattr(each, "kv_a_proj_with_mqa") for each in modules.values())
    queries = [getattr(getattr(each, "o_proj", None), "in_features", hidden) for each in attention]
    normed = (
        width + _key_width(config, each, hidden)
        for each, width in zip(attention, queries, strict=True)
        if hasattr(each, "q_norm")
    )
    more_norms = max(0, len(hidden_norms(model)) - 2 * layers - 1)  # the last one is before the head
    return ModelShape(
        layers=layers,
        hidden=hidden,
        # A Llama layer's projections give 3 * hidden + 2 * kv_width + 2 * inner values.
        inner=max(0, (_projected(model) - 3 * hidden * layers - 2 * keys) // (2 * layers)),
        kv_width=-(-keys // layers),
        vocabulary=vocabulary,
        parameters=parameters,
        context=loading.context_length(config, trains=trains),
        frozen=parameters - sum(each.numel() for each in loading.text_parameters(model).values()),
        adapter_parameters=adapter_parameters,
        recurrent_state=sum(map(_state_size, modules.values())),
        heads=heads,
        kv_heads=1 if is_latent else _common_count(config, "num_key_value_heads") or heads,
        query_width=-(-sum(queries) // layers),
        normed_width=-(-(sum(normed) + more_norms * hidden) // layers),
        active_experts=(experts_per_token(config) or 1) if expert_modules(model) else 0,
        largest_layer=max(in_layers, default=0),
        largest_tensor=max(each.numel() for each in model.parameters()),
        outside_layers=parameters - sum(in_layers),
        by_rows=tuple(sorted(by_rows.items())),
        takes_images=loading.takes_images(config),
        tower_activations=_tower_activations(config),
    )


def copy_cost(model: Any) -> float:
    """Returns the memory of a sequence's copy of a shared token, relative to a whole token's.

    Only Gated DeltaNet makes such copies.
    """
    shape = shape_of(model)
    recurrent = sum(layer.conv_dim + layer.value_dim for layer in delta_net_layers(model)) / shape.layers
    return float(min(1, recurrent / (11 * shape.hidden + 4 * shape.inner)))


def hidden_norms(model: Any) -> list[nn.Module]:
    """Returns the norms of the hidden state."""
    width = model.get_output_embeddings().weight.shape[1:]
    return [
        module
        for name, module in loading.text_modules(model).items()
        if type(module).__name__.endswith("Norm")
        and getattr(getattr(module, "weight", None), "shape", None) == width
        and not name.endswith(("q_norm", "k_norm"))
    ]


def _tower_activations(config: Any) -> int:
    """Returns the values kept for an image token: each layer's input, and one layer that is recomputed."""
    tower = getattr(config, "vision_config", None)
    hidden, inner = (getattr(tower, name, 0) for name in ("hidden_size", "intermediate_size"))
    layers = getattr(tower, "depth", None) or getattr(tower, "num_hidden_layers", 0)
    if tokens := getattr(config, "mm_tokens_per_image", None):  # Gemma 3 pools a fixed number of patches
        patches = (config.vision_config.image_size // config.vision_config.patch_size) ** 2 // tokens
    else:
        patches = (getattr(tower, "spatial_merge_size", None) or getattr(config, "scale_factor", 2)) ** 2
    return int(patches * (layers * hidden + 2 * (14 * hidden + 4 * inner)))


def _common_count(config: Any, name: str) -> int | None:
    """If each layer has its own count, returns the largest that divides them all."""
    try:
        count = loading.text_setting(config, name)
    except RuntimeError:  # transformers refuses to give one for all layers
        count = [getattr(layer, name) for layer in config.get_text_config().per_layer_config]
    return math.gcd(*count) if isinstance(count, list | tuple) else count


def _layer_sizes(model: Any) -> list[int]:
    """Returns the parameters of each numbered layer of the language model."""
    sizes = Counter[str]()
    for name, each in loading.text_parameters(model).items():
        if layer := re.match(r".*?\.\d+\.", name):
            sizes[layer[0]] += each.numel()
    return list(sizes.values())


def _projected(model: Any) -> int:
    """Returns how many values all layers' projections compute for one token."""
    shares = {model.get_output_embeddings(): 0.0}
    for experts in expert_modules(model).values():
        count = count_experts(experts)
        shares |= dict.fromkeys(experts.modules(), (experts_per_token(model.config) or count) / count)
    total = 0.0
    for module in loading.text_modules(model).values():
        if isinstance(module, nn.Embedding | nn.Conv1d):
            continue
        for weight in module.parameters(recurse=False):
            if weight.ndim > 1:
                transposed = getattr(module, "is_transposed", hasattr(module, "nf"))  # the last: GPT-2's
                total += shares.get(module, 1) * weight.numel() / weight.shape[-2 if transposed else -1]
    return int(total)


def _key_width(config: Any, module: Any, hidden: int) -> int:
    """Returns half of what an attention layer caches for a token."""
    if latent := getattr(module, "kv_a_proj_with_mqa", None):
        return int(latent.out_features // 2)
    if hasattr(module, "q_proj"):  # a layer without keys shares those of an earlier one
        return int(getattr(getattr(module, "k_proj", None), "out_features", 0))
    heads = loading.text_setting(config, "num_attention_heads") or 1
    return int(hidden * (loading.text_setting(config, "num_key_value_heads") or heads) // heads)


def _state_size(module: Any) -> int:
    """Returns how many values a Gated DeltaNet or Mamba layer keeps for a sequence."""
    if not hasattr(module, "A_log"):
        return 0
    sides = ("head_k_dim", "head_v_dim") if hasattr(module, "head_k_dim") else ("head_dim", "ssm_state_size")
    rows, columns = (getattr(module, side, 1) if module.A_log.ndim == 1 else 1 for side in sides)
    return int(module.A_log.numel() * rows * columns)
