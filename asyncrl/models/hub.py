"""Finds a model before any actor starts, and estimates its size from config.json alone."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from asyncrl.errors import ConfigError, one_line, require


class ModelShape(Struct, frozen=True):
    layers: int
    hidden: int
    inner: int  # the MLP's width, summed over a token's active experts
    kv_width: int
    vocabulary: int
    parameters: int
    context: int | None = None


def read_shape(model: str, options: Mapping[str, Any]) -> ModelShape:
    path = _config_file(model, options)
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"the model {model} has no readable config.json ({type(error).__name__})") from None
    config |= config.get("text_config") or {}

    def size(*names: str, default: int = 0) -> int:
        value: int = next((config[name] for name in names if isinstance(config.get(name), int)), default)
        require(value, f"{model} does not look like a causal language model: its config has no {names[0]}")
        return value

    layers, hidden = size("num_hidden_layers", "n_layer"), size("hidden_size", "n_embd")
    heads, vocabulary = size("num_attention_heads", "n_head"), size("vocab_size")
    head = size("head_dim", default=hidden // heads)
    kv_width = head * size("num_key_value_heads", default=heads)
    inner = size("moe_intermediate_size", "intermediate_size", default=4 * hidden)
    experts = size("num_experts", "num_local_experts", default=1)
    layer = hidden * (2 * heads * head + 2 * kv_width + 3 * inner * experts)
    embeddings = vocabulary * hidden * (1 if config.get("tie_word_embeddings", True) else 2)
    active = inner * size("num_experts_per_tok", default=1)
    context = config.get("max_position_embeddings") or config.get("n_positions")
    return ModelShape(layers, hidden, active, kv_width, vocabulary, layers * layer + embeddings, context)


def fingerprint_model(model: str, options: Mapping[str, Any]) -> str:
    """Identifies a hub model by name, and a folder (which may move) by its config and some weight bytes."""
    if not Path(model).is_dir():
        return f"{model}@{options['revision']}" if options.get("revision") else model
    checksum = 0
    for path in [*Path(model).glob("config.json"), *sorted(Path(model).glob("*.safetensors"))]:
        with path.open("rb") as file:
            for start in range(0, size := path.stat().st_size, max(size // 16, 1 << 16)):
                file.seek(start)
                checksum = zlib.crc32(file.read(1 << 16), checksum)
    return f"a folder with checksum {checksum:08x}"


def _config_file(model: str, options: Mapping[str, Any]) -> Path:
    if Path(model).is_dir():
        return Path(model, "config.json")
    from huggingface_hub import hf_hub_download

    try:
        revision, token = options.get("revision"), options.get("token")
        return Path(hf_hub_download(model, "config.json", revision=revision, token=token))
    except Exception as error:  # its network errors have no common base
        cause = one_line(error.__cause__ or error)
        fault = f"the model {model} is not a folder, and cannot be downloaded from the hub"
        raise ConfigError(f"{fault} ({cause})") from error
