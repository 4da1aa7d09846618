"""Loads a model into FSDP's shards. Each rank reads the files itself, and keeps only its own rows."""

import gc
from functools import partial
from typing import Any

import torch
import torch.fx.experimental._config
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from asyncrl.models import loading
from asyncrl.models.image_processor import ImageProcessor
from asyncrl.models.lora import attach_lora, lora_tensors
from asyncrl.models.sharded_loading import ShardedLoader
from asyncrl.models.sizes import shape_of
from asyncrl.models.vision_check import TrialPrompt
from asyncrl.training import TrainerSettings, path_check
from asyncrl.training.logprobs import LogprobModel


def load_checked(
    settings: TrainerSettings, device: torch.device, dtype: torch.dtype, images: ImageProcessor | None = None
) -> tuple[Any, str | None]:
    """Returns a LogprobModel on the fast path or, with the reason, on the plain one."""
    wrapper = load_sharded(settings, device, dtype)
    trial = TrialPrompt(images) if images else None
    if trial:
        path_check.require_takes_images(wrapper, trial)
    may_be_fast = settings.spec.fast_path
    why_plain = path_check.known_obstacle(wrapper.model, device, dtype) if may_be_fast else "as asked"
    if why_plain is None:
        why_plain = path_check.find_disagreement(wrapper, dtype, trial)
        if why_plain is None:
            return wrapper, None
        del wrapper  # an exception inside FSDP leaves it in a state that gives wrong gradients
        gc.collect()
        wrapper = load_sharded(settings, device, dtype)
    path_check.require_causal(wrapper)
    return wrapper, why_plain


def load_sharded(settings: TrainerSettings, device: torch.device, dtype: torch.dtype) -> Any:
    """Returns a LogprobModel: trained weights in fp32, a frozen base in `dtype`, an adapter unsharded."""
    ranks, shards = settings.spec.ranks, settings.shards or settings.spec.ranks
    loader = ShardedLoader(settings.rank % shards, shards, device)
    logprob_model = _build(settings, dtype if settings.spec.lora else torch.float32, loader)
    sizes = {"shard": shards} if shards == ranks else {"replicate": ranks // shards, "shard": shards}
    options: dict[str, Any] = {
        "mesh": init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes)),
        "mp_policy": MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
        "ignored_params": set(lora_tensors(logprob_model.model).values()),
    }
    reshard = ranks > 1 or settings.activation_checkpointing
    done: set[nn.Module] = set()
    shared = loading.shared_parameters(logprob_model)  # these can be sharded only with the root
    for block in [block for block in _blocks(logprob_model) if shared.isdisjoint(block.parameters())]:
        _materialise(block, loader, done)
        fully_shard(block, reshard_after_forward=reshard, **options)
    _materialise(logprob_model, loader, done)
    loader.require_all_placed()
    return fully_shard(logprob_model, **options)


def wrap_forwards(logprob_model: LogprobModel, *, compiled: bool, recomputed: bool) -> None:
    if compiled:
        # Compiled layers keep a quarter less than the memory estimate allows. Logits may take half of that.
        shape = shape_of(logprob_model.model)
        has_room = not recomputed and shape.vocabulary <= shape.activations(recompute=False) / 8
        logprob_model.fuse_scoring(keep_logits=has_room)
    if compiled and lora_tensors(logprob_model):
        from asyncrl.training.lora_rounding import keep_lora_rounding  # peft is slow to import

        keep_lora_rounding(logprob_model)
    for block in _blocks(logprob_model):
        if compiled:  # a small model's step is spent in Python, launching kernels
            block.forward = _compile(block.forward)
        if recomputed:
            _recompute(block)
    for layer in loading.tower_layers(logprob_model.model):
        # A trained tower is always recomputed, since it may run on 16 patches for each token.
        if any(each.requires_grad for each in layer.parameters()):
            _recompute(layer)


def _recompute(layer: Any) -> None:
    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)


def _compile(forward: Any) -> Any:
    """Compiles once, for packs of every size."""
    # Inductor would recompile to decide, by the number of tokens, whether to fuse two reductions.
    compiled = torch.compile(forward, dynamic=True, options={"triton.mix_order_reduction": False})
    # Under FSDP even the head size would be symbolic, which slows some kernels several times.
    # Kinds of layer, a reference pass and filler packs each multiply the graphs, past the usual limit.
    compiled = torch._dynamo.config.patch(specialize_int=True, recompile_limit=32)(compiled)
    shapes: Any = torch.fx.experimental._config
    return shapes.patch(use_duck_shape=False)(compiled)  # sizes may be equal by chance


def _blocks(logprob_model: LogprobModel) -> list[Any]:
    """Returns the decoder's layers. FSDP renames their classes, so their bases count too."""
    model = logprob_model.model
    kinds = set(model._no_split_modules or ())
    blocks: dict[str, nn.Module] = {}
    for name, module in loading.text_modules(model).items():
        bases = {each.__name__ for each in type(module).__mro__}
        is_layer = name.rpartition(".")[2].isdigit() and kinds & bases
        if is_layer and not name.startswith(tuple(blocks)):
            blocks[f"{name}."] = module
    return list(blocks.values())


def _build(settings: TrainerSettings, dtype: torch.dtype, loader: ShardedLoader) -> LogprobModel:
    spec = settings.spec
    model = loader.load(spec.model, dtype, spec.options)
    trained = set(loading.trained_parameters(model, vision=spec.train_vision).values())
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)  # FSDP takes one dtype, and some models keep a few in fp32
        parameter.requires_grad_(parameter in trained)
    wrapper = LogprobModel(model)
    if spec.lora:
        attach_lora(model, spec.lora, torch.float32, settings.seed)
    return wrapper


@torch.no_grad()
def _materialise(root: nn.Module, loader: ShardedLoader, done: set[nn.Module]) -> None:
    fresh = [module for module in root.modules() if module not in done]
    done.update(fresh)
    own = (t for module in fresh for t in (*module.parameters(recurse=False), *module.buffers(recurse=False)))
    for tensor in dict.fromkeys(own):
        loader.materialise(tensor)
