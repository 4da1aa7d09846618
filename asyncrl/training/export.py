"""Writing the trained model or adapter. In fp32, which keeps the small updates that bf16 would round away."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asyncrl.models import loading
from asyncrl.models.chat import load_tokenizer
from asyncrl.models.lora import lora_tensors, merge_lora, write_adapter
from asyncrl.training import TrainerSettings


@torch.no_grad()
def export(wrapper: Any, settings: TrainerSettings, gather: Callable[[Tensor], Tensor], folder: Path) -> None:
    """Every rank calls it, and rank 0 writes."""
    model, lora = wrapper.model, settings.spec.lora
    adapter, state = {name: gather(each).cpu() for name, each in lora_tensors(model).items()}, {}
    for name, parameter in model.named_parameters() if not lora or lora.merge else ():
        if ".lora_" not in name:
            whole = gather(parameter)
            if settings.rank == 0:
                name, whole = merge_lora(name, whole.cpu(), adapter, lora) if lora else (name, whole)
                state[name] = whole.cpu()
    if settings.rank != 0:
        return

    if state:
        plain = loading.skeleton(copy.deepcopy(model.config), torch.float32, settings.spec.options)
        plain.save_pretrained(folder, state_dict=state)
        # `save_pretrained` refuses many published generation configs, so that file is written apart.
        model.generation_config.to_json_file(folder / "generation_config.json")
    else:
        write_adapter(folder, wrapper.adapter_config, adapter)
    load_tokenizer(settings.spec.model, settings.spec.options).save_pretrained(folder)
