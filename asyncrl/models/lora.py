"""LoRA adapters, built on peft. Tensors are named as in PEFT's files."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from asyncrl.config.lora import Lora, StoredLora
from asyncrl.errors import ConfigError, first_few, one_line, require
from asyncrl.models import loading
from asyncrl.models.adapters import MERGE_ADVICE, WEIGHTS_FILE, weights_file
from asyncrl.models.experts import expert_modules

PREFIX = "base_model.model."
# Engines cannot apply LoRA to routers, and they read the weight of latent attention's kv_b_proj directly.
_NEVER_ADAPTED = {"experts", "gate", "router", "shared_expert_gate", "kv_b_proj"}
_NOT_IN_MAMBA = ("out_proj", "dt_proj")  # its kernels read these weights directly
_FUSED_EXPERTS = "gate_up_proj"


def attach_lora(model: Any, lora: Lora, dtype: torch.dtype, seed: int = 0) -> Any:
    """Freezes the model and adds an adapter, a no-op unless it is stored. Returns its peft config."""
    from peft import inject_adapter_in_model  # it is slow to import

    config = adapter_config(model, lora)
    stored = None
    if isinstance(lora, StoredLora):
        stored = _inject_stored(model.requires_grad_(False), config, lora.folder)
    else:
        inject_adapter_in_model(copy.deepcopy(config), model.requires_grad_(False))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in lora_tensors(model).items():
        if stored:
            parameter.data = stored[name].to(parameter.device, copy=True)
        elif parameter.is_cpu:
            parameter.data = initial_value(name, parameter.shape, generator)
        parameter.data = parameter.data.to(dtype)
    model.eval()
    return config


def _inject_stored(model: Any, config: Any, folder: str) -> dict[str, Tensor]:
    """Returns the adapter's weights. Raises ConfigError unless they are exactly those of its new layers."""
    from peft import inject_adapter_in_model

    stored, allowed = read_adapter(folder), {*adaptable_layers(model), *expert_modules(model)}
    fault = f"the adapter in {folder} does not fit {model.config.name_or_path}"
    try:
        inject_adapter_in_model(copy.deepcopy(config), model)
    except Exception as error:  # peft raises many kinds
        raise ConfigError(f"{fault}: {one_line(error)}") from error
    made = loading.shapes(lora_tensors(model))
    paths = (name.removeprefix(PREFIX).partition(".lora_")[0].replace(".base_layer", "") for name in made)
    if others := sorted(set(paths) - allowed):
        cause = f"it adapts {first_few(others)}, which asyncrl's LoRA does not"
        raise ConfigError(f"the adapter in {folder} cannot be trained further: {cause}; {MERGE_ADVICE}")
    found = loading.shapes(stored)
    if lacking := [name for name, shape in made.items() if found.get(name) != shape]:
        raise ConfigError(f"{fault}: it lacks {first_few(lacking)}, or holds another shape")
    if extra := sorted(found.keys() - made.keys()):
        raise ConfigError(f"{fault}: it also holds {first_few(extra)}, which would be lost; {MERGE_ADVICE}")
    return stored


def adapter_config(model: Any, lora: Lora) -> Any:
    from peft import LoraConfig

    if isinstance(lora, StoredLora):
        config = LoraConfig.from_pretrained(lora.folder)
        config.inference_mode = False  # peft saves it as true, and would freeze the adapter
        config.init_lora_weights = True  # the stored weights replace any others, which may need data
        return config
    layers, kind = adaptable_layers(model), type(model).__name__
    names = sorted({short_name(path) for path in layers})
    require(names, f"{kind} has no linear layers for LoRA to adapt; train it without LoRA")
    for target in lora.targets or ():
        require(target in names, f"LoRA cannot adapt {target!r} in {kind}; it can adapt {', '.join(names)}")
    targets = sorted(lora.targets or names)
    paths = [path for path in layers if short_name(path) in targets]
    # peft takes a short name to mean experts and towers too, and would not notice a base of another class.
    has_towers = loading.has_towers(model.config)
    named = sum(short_name(path) in targets for path, _ in model.named_modules())
    ambiguous = has_towers or expert_modules(model) or len(paths) < named
    base_class = {"base_model_class": kind, "parent_library": type(model).__module__}
    return LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=paths if ambiguous else targets,
        fan_in_fan_out=all(isinstance(layers[path], Conv1D) for path in paths),
        # With a task type, peft's Auto classes may load the language model alone, under other names.
        **{"auto_mapping": base_class} if has_towers else {"task_type": "CAUSAL_LM"},
        **_for_experts(model, lora) if lora.experts else {},
    )


def _for_experts(model: Any, lora: Lora) -> dict[str, Any]:
    """The gate and up projections are one matrix, which gets the rank of both, as peft would give it."""
    names = {name for each in expert_modules(model).values() for name, _ in each.named_parameters()}
    fault = f"{type(model).__name__} has no experts of the kind that LoRA can adapt; leave out --lora-experts"
    require({_FUSED_EXPERTS, "down_proj"} <= names, fault)
    pattern = rf".*\.experts\.{_FUSED_EXPERTS}"
    return {
        "target_parameters": [f"experts.{_FUSED_EXPERTS}", "experts.down_proj"],
        "rank_pattern": {pattern: 2 * lora.rank},
        "alpha_pattern": {pattern: 2 * lora.alpha},
    }


def adaptable_layers(model: Any) -> dict[str, nn.Module]:
    """Returns the language model's linear layers, except the LM head, tied ones, routers and experts."""
    modules, layers = loading.text_modules(model), {}
    excluded = {model.get_output_embeddings().weight, *loading.shared_parameters(model)}
    for path, module in modules.items():
        parent, _, name = path.rpartition(".")
        is_linear = isinstance(module, nn.Linear | Conv1D) and module.weight not in excluded
        in_mamba = name in _NOT_IN_MAMBA and "Mixer" in type(modules.get(parent)).__name__
        is_grouped = "Grouped" in type(module).__name__  # several matrices, which peft would take for one
        if is_linear and not (in_mamba or is_grouped) and _NEVER_ADAPTED.isdisjoint(path.split(".")):
            layers[path] = module
    return layers


def short_name(path: str) -> str:
    return path.rpartition(".")[2]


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


@contextmanager
def lora_replaced(model: nn.Module, weights: Mapping[str, nn.Parameter]) -> Iterator[None]:
    """Runs the model with other weights in its adapter. Its own are untouched: a save may be reading them."""
    paths = {name: name.removeprefix(PREFIX).removesuffix("weight") + "default" for name in weights}
    layers = {name: model.get_submodule(path) for name, path in paths.items()}
    own = {name: layer.weight for name, layer in layers.items()}
    try:
        for name, layer in layers.items():
            layer.weight = weights[name]
        yield
    finally:
        for name, layer in layers.items():
            layer.weight = own[name]


def with_one_scale(model: nn.Module, config: Any) -> tuple[Any, dict[str, float]]:
    """Returns a config with the same scale for all layers, and the factor that each B matrix then needs."""
    from peft.tuners.lora import LoraLayer

    layers = ((path, each) for path, each in model.named_modules() if isinstance(each, LoraLayer))
    scales = {f"{PREFIX}{path}.lora_B.weight": each.scaling["default"] for path, each in layers}
    if not (config.rank_pattern or config.alpha_pattern) or (
        set(scales.values()) == {config.lora_alpha / config.r} and not config.use_rslora
    ):
        return config, {}
    plain = copy.deepcopy(config)
    plain.r = plain.lora_alpha = max([config.r, *config.rank_pattern.values()])
    plain.rank_pattern, plain.alpha_pattern, plain.use_rslora = {}, {}, False
    return plain, scales


def write_adapter(folder: Path, config: Any, weights: Mapping[str, Tensor]) -> None:
    """Writes the adapter in PEFT's folder format."""
    config.save_pretrained(folder)
    copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights.items()}
    save_file(copies, folder / WEIGHTS_FILE)


def read_adapter(folder: str) -> dict[str, Tensor]:
    path = weights_file(folder)
    try:
        return load_file(path) if path.name == WEIGHTS_FILE else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # safetensors, pickle and zip each have their own
        raise ConfigError(f"{path} cannot be read: {one_line(error)}") from error


def is_in_tower(name: str) -> bool:
    """A stored adapter or a checkpoint may adapt such layers. Text never reaches them."""
    return bool(re.search(r"\b(vis|audio|multi_modal)", name))


def adapts_towers(folder: str) -> bool:
    return any(is_in_tower(name) for path in Path(folder).glob(WEIGHTS_FILE) for name in load_file(path))


def weight_changes(
    config: Any, options: Mapping[str, Any], lora: Lora, adapter: Mapping[str, Tensor]
) -> dict[str, Callable[[], Tensor]]:
    """Returns, for each weight, a function that computes what merging the adapter adds to it, in fp32."""
    from peft.tuners.lora import LoraLayer

    model = loading.skeleton(config, torch.float32, options)
    attach_lora(model, lora, torch.float32)
    changes: dict[str, Callable[[], Tensor]] = {}
    for path, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            for side in ("lora_A", "lora_B"):
                weight = adapter[f"{PREFIX}{path}.{side}.weight"]
                getattr(layer, side)["default"].weight = nn.Parameter(weight)
            name = getattr(layer, "parameter_name", "weight")
            setattr(layer.get_base_layer(), name, nn.Parameter(torch.empty(0)))  # peft computes on its device
            changes[f"{path.replace('.base_layer', '')}.{name}"] = partial(layer.get_delta_weight, "default")
    return changes
