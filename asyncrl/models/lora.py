"""LoRA adapters, built on peft. Tensors are named as in PEFT's files."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from asyncrl.config.lora import Lora
from asyncrl.errors import require

PREFIX = "base_model.model."
WEIGHTS_FILE = "adapter_model.safetensors"
_MOE_ROUTERS = ("gate", "router", "shared_expert_gate")  # engines cannot apply LoRA to these


def attach_lora(model: Any, lora: Lora, dtype: torch.dtype, seed: int = 0) -> Any:
    """Freezes the model and adds an adapter that starts as a no-op. Returns its peft config."""
    from peft import LoraConfig, inject_adapter_in_model  # it is slow to import

    names = adaptable_layers(model)
    kind = type(model).__name__
    require(names, f"{kind} has no linear layers for LoRA to adapt")
    for target in lora.targets or ():
        require(target in names, f"LoRA cannot adapt {target!r} in {kind}; it can adapt {', '.join(names)}")
    targets = sorted(lora.targets or names)
    config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets, task_type="CAUSAL_LM")
    inject_adapter_in_model(config, model.requires_grad_(False))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in lora_tensors(model).items():
        if parameter.is_cpu:
            parameter.data = initial_value(name, parameter.shape, generator)
        parameter.data = parameter.data.to(dtype)
    model.eval()
    return config


def adaptable_layers(model: Any) -> list[str]:
    """Returns the short names (such as q_proj) of the linear layers, except the LM head and MoE routers."""
    head = model.get_output_embeddings()
    linear = (name for name, m in model.named_modules() if isinstance(m, nn.Linear) and m is not head)
    return sorted({name.rpartition(".")[2] for name in linear} - {*_MOE_ROUTERS})


def initial_value(name: str, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """peft's default initialization, but drawn from `generator` instead of the global RNG."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    return nn.init.kaiming_uniform_(torch.empty(shape), 5**0.5, generator=generator)


def lora_tensors(model: nn.Module) -> dict[str, nn.Parameter]:
    named = model.named_parameters()
    return {PREFIX + name.replace(".default.", "."): each for name, each in named if ".lora_" in name}


@contextmanager
def lora_disabled(model: nn.Module) -> Iterator[None]:
    """Runs the base model, without its adapter, inside the block."""
    from peft.tuners.lora import LoraLayer

    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)


def write_adapter(folder: Path, config: Any, weights: Mapping[str, Tensor]) -> None:
    """Writes the adapter in PEFT's folder format."""
    config.save_pretrained(folder)
    copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights.items()}
    save_file(copies, folder / WEIGHTS_FILE)


def read_adapter_config(folder: str) -> Any:
    """Reads it as plain JSON, so that an engine need not import peft."""
    return json.loads(Path(folder, "adapter_config.json").read_bytes())


def merge_lora(name: str, base: Tensor, adapter: Mapping[str, Tensor], lora: Lora) -> tuple[str, Tensor]:
    """Returns a base tensor's original name, and an fp32 copy with the adapter merged in."""
    layer, wrapped, kind = name.partition(".base_layer.")
    whole = base.to(torch.float32, copy=True)
    if wrapped and kind == "weight":
        a, b = (adapter[f"{PREFIX}{layer}.lora_{side}.weight"] for side in "AB")
        whole += lora.alpha / lora.rank * (b @ a)
    return name.replace(".base_layer.", "."), whole
