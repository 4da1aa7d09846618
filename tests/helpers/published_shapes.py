"""Configs with the sizes of published models. They have no weights."""

import json

_QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960}
_QWEN2 = {"model_type": "qwen2", "vocab_size": 152064, "max_position_embeddings": 32768}
_GEMMA = {"model_type": "gemma3_text", "vocab_size": 262208, "head_dim": 256}
_MIXTURE = _QWEN3 | {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8}


def _sizes(layers, hidden, inner, heads, kv_heads, tied=False):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": tied,
    }


CONFIGS = {
    "1.5B": _QWEN2 | _sizes(28, 1536, 8960, 12, 2, tied=True) | {"vocab_size": 151936},
    "7B": _QWEN2 | _sizes(28, 3584, 18944, 28, 4),
    "8B": _QWEN3 | _sizes(36, 4096, 12288, 32, 8),
    "32B": _QWEN3 | _sizes(64, 5120, 25600, 64, 8),
    "30B": _MIXTURE | _sizes(48, 2048, 6144, 32, 4) | {"moe_intermediate_size": 768},
    "235B": _MIXTURE | _sizes(94, 4096, 12288, 64, 4) | {"moe_intermediate_size": 1536},
    "Gemma": _GEMMA | _sizes(48, 3840, 15360, 16, 8, tied=True),
    "Phi": {"model_type": "phi3", "vocab_size": 100352} | _sizes(40, 5120, 17920, 40, 10),
}


def write_config(parent, name, **changes):
    """Returns a model's folder that holds only config.json."""
    (folder := parent / name).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name] | changes))
    return str(folder)
