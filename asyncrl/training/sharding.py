"""Loading a model into FSDP's shards. Rank 0 reads it into CPU memory, and broadcasts a layer at a time."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from asyncrl.models import loading
from asyncrl.models.lora import attach_lora, lora_tensors
from asyncrl.training import TrainerSettings
from asyncrl.training.logprobs import LogprobModel


def load_sharded(settings: TrainerSettings, device: torch.device, dtype: torch.dtype, compiled: bool) -> Any:
    """Returns a LogprobModel: trained weights in fp32, a frozen base in `dtype`, an adapter unsharded."""
    logprob_model = _build(settings, dtype if settings.spec.lora else torch.float32)
    options: dict[str, Any] = {
        "mesh": init_device_mesh(device.type, (settings.spec.ranks,)),
        "mp_policy": MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
        "ignored_params": set(lora_tensors(logprob_model.model).values()),
    }
    reshard = settings.spec.ranks > 1 or settings.activation_checkpointing
    done: set[nn.Module] = set()
    kinds = logprob_model.model._no_split_modules or ()
    for block in [module for module in logprob_model.modules() if type(module).__name__ in kinds]:
        forward = block.forward
        if compiled:  # a small model's step is spent in Python, launching kernels
            forward = torch.compile(forward, dynamic=True)
        if settings.activation_checkpointing:
            forward = partial(checkpoint, forward, use_reentrant=False, preserve_rng_state=False)
        block.forward = forward  # type: ignore[method-assign]
        _materialise(block, device, done)
        fully_shard(block, reshard_after_forward=reshard, **options)
    _materialise(logprob_model, device, done)
    return fully_shard(logprob_model, **options)


def _build(settings: TrainerSettings, dtype: torch.dtype) -> LogprobModel:
    spec, config = settings.spec, [None]
    if settings.rank == 0:
        wrapper = LogprobModel(loading.load_model(spec.model, dtype, spec.options))
        wrapper.verify()
        config = [wrapper.model.config]
    if spec.ranks > 1:
        dist.broadcast_object_list(config)
    if settings.rank != 0:
        wrapper = LogprobModel(loading.skeleton(config[0], dtype, spec.options))
    wrapper.model.set_attn_implementation(loading.ATTENTION)
    if spec.lora:
        wrapper.adapter_config = attach_lora(wrapper.model, spec.lora, torch.float32, settings.seed)
        base = Path(spec.model)
        wrapper.adapter_config.base_model_name_or_path = str(base.resolve()) if base.is_dir() else spec.model
    return wrapper


@torch.no_grad()
def _materialise(root: nn.Module, device: torch.device, done: set[nn.Module]) -> None:
    """Copies rank 0's tensors to this rank. Each stays the same object, so tied weights stay tied."""
    fresh = [module for module in root.modules() if module not in done]
    done.update(fresh)
    own = (t for module in fresh for t in (*module.parameters(recurse=False), *module.buffers(recurse=False)))
    for tensor in dict.fromkeys(own):
        if tensor.is_meta:
            empty = torch.empty_like(tensor, device=device)
            twin = nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
            torch.utils.swap_tensors(tensor, twin)
        else:
            tensor.data = tensor.data.to(device).contiguous()
        if dist.get_world_size() > 1:
            dist.broadcast(tensor.data, 0)
