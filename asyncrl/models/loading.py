"""Loads transformers models for the learner and the transformers engine."""

import copy
import threading
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import logging

from asyncrl.errors import ConfigError, one_line, require
from asyncrl.models.chat import hub_options
from asyncrl.weights import Shape

_LOADING = threading.Lock()  # from_pretrained patches globals, so it is not thread-safe


def read_config(name: str, options: Mapping[str, Any]) -> Any:
    try:
        # Left unset, `trust_remote_code` would ask on the terminal.
        return AutoConfig.from_pretrained(name, **{"trust_remote_code": False} | hub_options(options))
    except Exception as error:  # its validation errors have no common base
        advice = "upgrade transformers, or set trust_remote_code in the model's and the engine's options"
        cause = one_line(error).partition(". ")[0]
        raise ConfigError(f"transformers cannot read the model {name} ({cause}); {advice}") from error


def load_model(name: str, dtype: torch.dtype, options: Mapping[str, Any]) -> Any:
    logging.disable_progress_bar()
    config = read_config(name, options)
    with _LOADING:
        model = _auto_class(config).from_pretrained(name, dtype=dtype, **_attention(config) | dict(options))
    # Eval mode even for training: dropout would make the learner's logprobs differ from the engine's.
    return model.eval()


def skeleton(config: Any, dtype: torch.dtype, options: Mapping[str, Any]) -> Any:
    """Builds the model on the meta device. `config` may be a model name."""
    config = read_config(config, options) if isinstance(config, str) else copy.deepcopy(config)
    trust = options.get("trust_remote_code", False)
    with _LOADING, torch.device("meta"):
        build = _auto_class(config).from_config
        return build(config, dtype=dtype, trust_remote_code=trust, **_attention(config)).eval()


def _auto_class(config: Any) -> Any:
    """A vision-language checkpoint is loaded whole, so its tensors have the names that engines know."""
    if type(config) in AutoModelForImageTextToText._model_mapping and has_towers(config):
        return AutoModelForImageTextToText
    is_remote = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
    fault = f"{config.name_or_path} is of the type {config.model_type}, which is not a causal language model"
    require(is_remote or type(config) in AutoModelForCausalLM._model_mapping, fault)
    return AutoModelForCausalLM


def _attention(config: Any) -> dict[str, Any]:
    """transformers' default, sdpa, silently leaves out a soft cap on attention scores."""
    return {"attn_implementation": "eager"} if text_setting(config, "attn_logit_softcapping") else {}


def has_towers(config: Any) -> bool:
    return hasattr(config, "text_config") and not config.is_encoder_decoder


def takes_images(config: Any) -> bool:
    return hasattr(config, "vision_config")


def text_setting(config: Any, *names: str) -> Any:
    """Returns the first of these settings that the language model has, or None."""
    text = config.get_text_config()
    return next((value for name in names if (value := getattr(text, name, None))), None)


def text_modules(model: Any) -> dict[str, nn.Module]:
    """Returns the language model's modules by name: all but those of vision and audio towers."""
    roots = (model.get_decoder(), model.get_output_embeddings()) if has_towers(model.config) else (model,)
    inside = {module for root in roots for module in root.modules()}
    return {name: module for name, module in model.named_modules() if module in inside}


def attention_layers(model: Any) -> list[nn.Module]:
    """Returns those of the language model."""
    return [module for module in text_modules(model).values() if type(module).__name__.endswith("Attention")]


def tower_layers(model: Any) -> list[nn.Module]:
    text = set(text_modules(model).values())
    layers = (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer))
    return [layer for layer in layers if layer not in text]


def text_parameters(model: Any) -> dict[str, nn.Parameter]:
    """Returns those of the language model. A tied LM head is listed only as the embedding."""
    inside = {each for module in text_modules(model).values() for each in module.parameters(recurse=False)}
    return {name: each for name, each in model.named_parameters() if each in inside}


def trained_parameters(model: Any, *, vision: bool) -> dict[str, nn.Parameter]:
    """With `vision`, also those of the vision tower and of its projection into the language model."""
    text = text_parameters(model)
    named = model.named_parameters()
    return {name: each for name, each in named if name in text or "audio" not in name} if vision else text


def set_text_attention(model: Any, name: str) -> None:
    """Sets the attention implementation of the language model. A tower keeps its own."""
    model.set_attn_implementation({"": name, "text_config": name} if has_towers(model.config) else name)


def shared_parameters(model: nn.Module) -> set[nn.Parameter]:
    uses = Counter(each for _, each in model.named_parameters(remove_duplicate=False))
    return {each for each, count in uses.items() if count > 1}


def context_length(config: Any, *, trains: bool = True) -> int | None:
    """Returns None for a recurrent model that has no limit."""
    length: int | None = text_setting(config, "max_position_embeddings", "max_seq_len")
    return (trains and short_rope_length(config)) or length


def short_rope_length(config: Any) -> int | None:
    """Past this length LongRoPE changes for a whole batch, so a logprob would depend on its neighbours."""
    rope = text_setting(config, "rope_parameters") or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


def claim_device(gpu: bool, threads: int | None) -> torch.device:
    if threads:
        torch.set_num_threads(threads)
    if gpu and not torch.cuda.is_available():
        raise RuntimeError(f"torch {torch.__version__} cannot use this GPU; install a CUDA build")
    return torch.device("cuda", 0) if gpu else torch.device("cpu")


def compute_dtype(name: str, device: torch.device) -> torch.dtype:
    """For "auto", picks bf16 only if the hardware supports it: emulated, it is slower than fp32."""
    if name != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def shapes(tensors: Mapping[str, Tensor]) -> dict[str, Shape]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def end_tokens(listed: int | list[int] | None, tokenizer: Any) -> frozenset[int]:
    """Returns the EOS tokens of the tokenizer and those `listed` in the generation config, as vLLM does."""
    tokens = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])}
    return frozenset(token for token in tokens if token is not None)
