"""LoRA adapters in numbered slots, for the transformers engine. Each batch row may use a different one."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import linear

from asyncrl.models.adapters import WEIGHTS_FILE
from asyncrl.models.folders import read_adapter_config
from asyncrl.models.lora import PREFIX


class MultiLora:
    """Applies adapters in forward hooks, so that loading one does not change the model."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._pairs: dict[int, dict[str, tuple[Tensor, Tensor]]] = {}  # by slot and layer
        self._rows: dict[int, slice | list[int]] = {}  # by slot
        self._hooked: set[str] = set()

    def load(self, slot: int, folder: str) -> None:
        config = read_adapter_config(folder)
        stored = load_file(Path(folder, WEIGHTS_FILE))
        pairs = {}
        for name in stored:
            if name.endswith(".lora_A.weight"):
                path = name.removeprefix(PREFIX).removesuffix(".lora_A.weight")
                layer = self._model.get_submodule(path)
                a, b = stored[name], stored[name.replace(".lora_A.", ".lora_B.")]
                like = next(layer.parameters())
                pairs[path] = a.to(like, copy=True), (b * config["lora_alpha"] / config["r"]).to(like)
                if path not in self._hooked:
                    self._hooked.add(path)
                    layer.register_forward_hook(partial(self._add, path))
        self._pairs[slot] = pairs

    def choose(self, slots: Sequence[int | None]) -> None:
        """Sets the slot that each row of the next forward pass uses."""
        rows = {slot: [row for row, each in enumerate(slots) if each == slot] for slot in set(slots)}
        self._rows = {slot: rows[slot] if len(rows) > 1 else slice(None) for slot in rows if slot is not None}

    def _add(self, path: str, _layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        for slot, rows in self._rows.items():
            if pair := self._pairs[slot].get(path):
                output[rows] += linear(linear(inputs[0][rows], pair[0]), pair[1])
