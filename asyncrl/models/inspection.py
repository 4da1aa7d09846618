"""Refuses a model that cannot be trained, before any of its weights are loaded."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from asyncrl.config.lora import Lora
from asyncrl.errors import ConfigError, one_line, require
from asyncrl.models import loading
from asyncrl.models.hub import ModelShape
from asyncrl.models.lora import attach_lora, lora_tensors
from asyncrl.models.sizes import hidden_norms, shape_of
from asyncrl.models.stored_weights import StoredWeights, weight_files

_SEES_LATER_TOKENS = ("cpmant", "prophetnet", "xlnet")  # though transformers lists them as causal


def inspect_model(
    name: str, options: Mapping[str, Any], lora: Lora | None, trains: bool, checks_weights: bool = True
) -> ModelShape:
    config = loading.read_config(name, options)
    if trains and (quantized := getattr(config, "quantization_config", None)):
        raise ConfigError(
            f"{name} is quantized ({quantized.get('quant_method')}); train a bf16 copy, "
            "which transformers writes if you load it with dequantize=True and save it"
        )
    _require_causal(name, config)
    try:
        model = loading.skeleton(config, torch.float32, options)
    except ConfigError:
        raise
    except Exception as error:  # model code may raise anything
        raise ConfigError(f"transformers cannot build the model {name}: {one_line(error)}") from error
    has_head = hasattr(model.get_output_embeddings(), "weight")
    require(has_head, f"{name} ({type(model).__name__}) has no single LM head, so it cannot be used")
    if trains and checks_weights and Path(name).is_dir() and (files := weight_files(config, name, options)):
        StoredWeights(model, files)  # raises if a tensor is missing
    if not lora:
        return structs.replace(shape_of(model, trains=trains), scales_in_fp32=_scales_in_fp32(model))
    adapted = loading.skeleton(config, torch.float32, options)
    with torch.device("meta"):  # or peft would fill each adapter in CPU memory first
        attach_lora(adapted, lora, torch.float32)
    tensors = lora_tensors(adapted)
    shape = shape_of(model, sum(each.numel() for each in tensors.values()))
    inputs = sum(each.shape[-1] for name, each in tensors.items() if ".lora_A." in name)
    return structs.replace(shape, adapted_width=-(-inputs // shape.layers))


def _scales_in_fp32(model: Any) -> bool:
    """Gemma's norms do and Llama's do not. No config says so, but what a norm saves for its gradient does."""
    if not (norms := hidden_norms(model)):
        return False
    saved: list[torch.Tensor] = []
    width = model.get_output_embeddings().weight.shape[1]
    values = torch.empty(1, 2, width, dtype=torch.bfloat16, device="meta", requires_grad=True)
    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: values):
            norms[-1](values)
    except (TypeError, RuntimeError):  # it takes other arguments, so assume the larger
        return True
    return len({id(each) for each in saved if each.shape == values.shape and each.dtype == torch.float32}) > 1


def _require_causal(name: str, config: Any) -> None:
    text = config.get_text_config()
    settings = {
        "is_encoder_decoder": config.is_encoder_decoder,
        "use_bidirectional_attention": getattr(text, "use_bidirectional_attention", None) in (True, "all"),
        "model_type": config.model_type in _SEES_LATER_TOKENS
        or (config.model_type == "xlm" and not config.causal),
        "is_causal": getattr(text, "is_causal", None) is False,
        "architectures": any(each.endswith("ForMaskedLM") for each in config.architectures or ()),
    }
    for setting, is_wrong in settings.items():
        fault = f"{name} ({config.model_type}) is not a causal language model, by its config's {setting}"
        require(not is_wrong, f"{fault}; choose a decoder-only model")
