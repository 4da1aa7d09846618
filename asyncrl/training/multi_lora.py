"""Trains several LoRA adapters on one base model, each with its own gradient and optimizer."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from asyncrl.config.lora import Lora
from asyncrl.models.lora import PREFIX, initial_value, short_name
from asyncrl.training import TrainerSettings
from asyncrl.training.fsdp import FsdpTrainer
from asyncrl.training.optimizer import Adam, Optimizer


class MultiLoraTrainer(FsdpTrainer):
    """After `use(name)`, the Trainer methods apply to that adapter.

    Its tensors are swapped into peft's single adapter, so the compiled layers work for all of them.
    peft's original adapter stays a no-op, and fills the layers that an adapter does not target.
    """

    def __init__(self, settings: TrainerSettings) -> None:
        super().__init__(settings)
        self._blank = self._optimizer
        for master in self._blank.masters.values():
            master.requires_grad_(False)
        modules = self._logprob_model.model.named_modules()
        self._layers: dict[str, Any] = {PREFIX + name: m for name, m in modules if isinstance(m, LoraLayer)}
        self._adapters: dict[str, tuple[Lora, Optimizer]] = {}
        self._lora = Lora()

    def layer_names(self) -> dict[str, list[str]]:
        """Returns the names that an adapter can target, under "attention" and "mlp"."""
        names: dict[str, set[str]] = {"attention": set(), "mlp": set()}
        for path in self._layers:
            names["attention" if "attn" in path or "attention" in path else "mlp"].add(short_name(path))
        return {part: sorted(each) for part, each in names.items()}

    def add(self, name: str, lora: Lora, seed: int) -> None:
        generator, masters = torch.Generator().manual_seed(seed), {}
        for path, layer in self._layers.items():
            if lora.targets is None or short_name(path) in lora.targets:
                shapes = {"A": (lora.rank, layer.in_features), "B": (layer.out_features, lora.rank)}
                for side, shape in shapes.items():
                    key = f"{path}.lora_{side}.weight"
                    masters[key] = nn.Parameter(initial_value(key, shape, generator).to(self._device))
        optimizer = Optimizer(masters, self._blank.adam, offload=self._spec.offload_optimizer)
        self._adapters[name] = lora, optimizer

    def use(self, name: str) -> None:
        self._install(*self._adapters[name])

    def remove(self, name: str) -> None:
        if self._adapters.pop(name)[1] is self._optimizer:
            self._install(self._lora, self._blank)

    def tune(self, betas: tuple[float, float], weight_decay: float, eps: float) -> None:
        self._optimizer.adam = Adam(betas, weight_decay, eps)

    def forget_moments(self) -> None:
        for state in self._optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()

    def export(self, folder: str) -> None:
        """Writes into an existing folder, and skips the tokenizer, since this runs at every step."""
        self._exporter.write_adapter(self._lora, self._readers(), Path(folder))

    def _install(self, lora: Lora, optimizer: Optimizer) -> None:
        self._lora, self._optimizer = lora, optimizer
        masters = {**self._blank.masters, **optimizer.masters}
        for path, layer in self._layers.items():
            layer.lora_A["default"].weight = masters[f"{path}.lora_A.weight"]
            layer.lora_B["default"].weight = masters[f"{path}.lora_B.weight"]
            layer.scaling["default"] = lora.alpha / lora.rank

    def _held(self) -> Iterator[Tensor]:
        yield from super()._held()
        for _, optimizer in self._adapters.values():
            yield from optimizer.tensors()
