"""Loading a model into FSDP's shards. Only rank 0 reads it, on the host; the others see a layer at a time."""

from collections.abc import Callable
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
    """A Scorer. Weights that train are fp32, and a frozen base is `dtype`. An adapter is not sharded."""
    logprob_model = _build(settings, dtype if settings.lora else torch.float32)
    options: dict[str, Any] = {
        "mesh": init_device_mesh(device.type, (settings.ranks,)),
        "mp_policy": MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
        "ignored_params": set(lora_tensors(logprob_model.model).values()),
    }
    frugal = settings.ranks > 1 or settings.recompute
    done: set[nn.Module] = set()
    kinds = logprob_model.model._no_split_modules or ()
    for block in [module for module in logprob_model.modules() if type(module).__name__ in kinds]:
        forward = block.forward
        if compiled:  # a small model's step is spent in Python, launching kernels
            forward = torch.compile(forward, dynamic=True)
        block.forward = partial(_recomputed, forward) if settings.recompute else forward  # type: ignore[method-assign]
        _materialise(block, device, done)
        fully_shard(block, reshard_after_forward=frugal, **options)
    _materialise(logprob_model, device, done)
    return fully_shard(logprob_model, **options)


def _build(settings: TrainerSettings, dtype: torch.dtype) -> LogprobModel:
    config = [None]
    if settings.rank == 0:
        logprob_model = LogprobModel(loading.load_model(settings.model, dtype, settings.options))
        logprob_model.verify()
        config = [logprob_model.model.config]
    if settings.ranks > 1:
        dist.broadcast_object_list(config)
    if settings.rank != 0:
        logprob_model = LogprobModel(loading.skeleton(config[0], dtype, settings.options))
    logprob_model.model.set_attn_implementation(loading.ATTENTION)
    if settings.lora:
        logprob_model.adapter_config = attach_lora(
            logprob_model.model, settings.lora, torch.float32, settings.seed
        )
        base = Path(settings.model)
        logprob_model.adapter_config.base_model_name_or_path = (
            str(base.resolve()) if base.is_dir() else settings.model
        )
    return logprob_model


@torch.no_grad()
def _materialise(root: nn.Module, device: torch.device, done: set[nn.Module]) -> None:
    """Give this rank the tensors that rank 0 has there. Each stays the same object, so ties hold."""
    fresh = [module for module in root.modules() if module not in done]
    done.update(fresh)
    own = (t for module in fresh for t in (*module.parameters(recurse=False), *module.buffers(recurse=False)))
    for tensor in dict.fromkeys(own):
        if tensor.is_meta:
            empty = torch.empty_like(tensor, device=device)
            is_parameter = isinstance(tensor, nn.Parameter)
            torch.utils.swap_tensors(
                tensor, nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
            )
        else:
            tensor.data = tensor.data.to(device).contiguous()
        if dist.get_world_size() > 1:
            dist.broadcast(tensor.data, 0)


def _recomputed(forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Keep only the layer's input, and compute the rest again in the backward pass."""
    return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False, **named)
