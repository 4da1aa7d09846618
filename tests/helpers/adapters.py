"""Adapters that peft itself writes."""

import warnings

import torch
from peft import LoraConfig, get_peft_model

from tests.helpers.tiny_models import load

# A rank and a scale of its own for some layers, and layers that are left out.
UNEVEN = {
    "r": 3,
    "lora_alpha": 5,
    "target_modules": ["q_proj", "v_proj", "down_proj"],
    "rank_pattern": {"v_proj": 10},
    "alpha_pattern": {"down_proj": 2},
    "layers_to_transform": [1],
    "use_rslora": True,
    "lora_dropout": 0.5,
}


def save_adapter(folder, base, *, safe_serialization=True, seed=0, **config):
    """Its weights are far enough from zero to change the model."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(load(base), LoraConfig(task_type="CAUSAL_LM", **config))
        for name, parameter in model.named_parameters():
            if ".lora_B." in name:
                torch.nn.init.normal_(parameter, std=0.1)
        model.save_pretrained(folder, safe_serialization=safe_serialization)
    return str(folder)
