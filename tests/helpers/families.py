"""Tiny random models of today's families, in the form in which each is published."""

from importlib.util import find_spec

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from asyncrl import Lora
from tests.helpers.tiny_models import COMMON, VOCABULARY, save_with_tokenizer

WINDOWS = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
GROUPED = EXPERTS | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
    "qwen3_5": DELTA_NET | {"tie_word_embeddings": True},
    "qwen3_5_moe": DELTA_NET | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    "gemma2": WINDOWS
    | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gemma3": WINDOWS | {"query_pre_attn_scalar": 16},
    "gemma4": {
        "num_hidden_layers": 4,
        "sliding_window": 16,
        "layer_types": WINDOWS["layer_types"] * 2,
        "global_head_dim": 64,
        "num_kv_shared_layers": 2,
        "final_logit_softcapping": 2.0,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 32,
    },
    "gpt_oss": WINDOWS
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 64, "max_position_embeddings": 131072},
    "glm4_moe": GROUPED,
    "deepseek_v3": GROUPED
    | {
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 512,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "head_dim": 64,
    },
    "nemotron_h": EXPERTS
    | {
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "ME*-",
        "moe_shared_expert_intermediate_size": 64,
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "ssm_state_size": 16,
        "n_groups": 1,
        "chunk_size": 16,
    },
    "lfm2": {
        "hidden_size": 128,
        "block_dim": 128,
        "conv_dim": 128,
        "layer_types": ["conv", "full_attention"],
    },
}
NO_TORCHVISION = not find_spec("torchvision")  # without it, vLLM cannot import a vision-language model
WIDE_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}  # vLLM's CPU kernel refuses 32
GATED_EXPERTS = ("qwen3_moe", "qwen3_5_moe", "gpt_oss", "glm4_moe", "deepseek_v3")
MIXTURES = (*GATED_EXPERTS, "nemotron_h")
LORAS = {"full": None, "lora": Lora(4, merge=True), "experts": Lora(4, merge=True, experts=True)}
CASES = [(name, kind) for name in FAMILIES for kind in LORAS if kind != "experts" or name in GATED_EXPERTS]
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 64}
_TOWER = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
VISION_TOWERS = {
    "qwen3_5": _QWEN_TOWER,
    "qwen3_5_moe": _QWEN_TOWER,
    "gemma3": _TOWER,
    "gemma4": _TOWER | {"num_key_value_heads": 1, "position_embedding_size": 16},
}


def save_family(folder, family, *, text_only=False, **overrides):
    text = COMMON | FAMILIES.get(family, {}) | overrides
    if tower := not text_only and VISION_TOWERS.get(family):
        tied = text.get("tie_word_embeddings", "gemma" in family)
        config = AutoConfig.for_model(family, text_config=text, vision_config=tower, tie_word_embeddings=tied)
    else:
        config = AutoConfig.for_model(family + "_text" * (family in VISION_TOWERS), **text)
    torch.manual_seed(0)
    model = (AutoModelForImageTextToText if tower else AutoModelForCausalLM).from_config(config)
    save_with_tokenizer(randomise(model), folder)
    if family.startswith(
        "qwen3_5"
    ):  # its layers for multi-token prediction, which transformers does not load
        add_tensors(folder, {"mtp.norm.weight": torch.randn(64)})
    return str(folder)


@torch.no_grad()
def randomise(model):
    """Norms, biases, sinks and routers' buffers start as constants, which would hide mistakes."""
    for name, tensor in model.state_dict().items():
        is_causal_mask = "decay" in name
        if tensor.is_floating_point() and tensor.isfinite().all() and not is_causal_mask:
            is_constant = tensor.min() == tensor.max()
            tensor += torch.randn_like(tensor) * (0.2 if is_constant and tensor.ndim < 2 else 0.05)
        if name.endswith("A_log"):
            tensor -= 4  # a slow decay, so that the state reaches far
    return model


def add_tensors(folder, tensors):
    path = f"{folder}/model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(stored | tensors, path, {"format": "pt"})
