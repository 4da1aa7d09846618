"""Loads a model of which this process keeps only one shard."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from asyncrl.models import loading
from asyncrl.weights import rows_of


class ShardedLoader:
    """transformers reads and converts each tensor as usual. A matrix is then cut down to this shard's rows,
    and a placeholder of its shape stands in the model."""

    def __init__(self, shard: int, shards: int, device: torch.device) -> None:
        self._shard, self._shards, self._device = shard, shards, device
        self._rows: dict[Tensor, Tensor] = {}  # by placeholder

    def load(self, name: str, dtype: torch.dtype, options: Mapping[str, Any]) -> Any:
        if self._shards == 1:
            return loading.load_model(name, dtype, options)
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # or its threads would read ahead, without a limit
        vocabulary = loading.text_setting(loading.read_config(name, options), "vocab_size")

        def cut(module: nn.Module, name: str, loaded: nn.Parameter) -> nn.Parameter | None:
            # transformers compares the embeddings with the head to decide on tying them, so both stay whole.
            is_embedding = isinstance(module, nn.Embedding) or vocabulary in loaded.shape
            is_loaded = getattr(loaded, "_is_hf_initialized", False) and not loaded.is_meta
            stays_whole = is_embedding or loaded.ndim < 2 or loaded.dtype != dtype
            if stays_whole or not is_loaded or loaded in self._rows:
                return None
            placeholder = nn.Parameter(loaded.new_zeros(()).expand_as(loaded), loaded.requires_grad)
            vars(placeholder).update(vars(loaded))
            self._rows[placeholder] = loaded.data[self._own(loaded)].to(self._device, copy=True)
            return placeholder

        with register_module_parameter_registration_hook(cut):  # type: ignore[arg-type]
            return loading.load_model(name, dtype, options)

    def materialise(self, tensor: Tensor) -> None:
        """Moves it to the device, where only this shard's rows need be right. It stays the same object."""
        if (rows := self._rows.pop(tensor, None)) is None:
            tensor.data = tensor.data.to(self._device).contiguous()
        else:
            tensor.data = rows.new_zeros(tensor.shape)
            tensor.data[self._own(tensor)] = rows

    def require_all_placed(self) -> None:
        if self._rows:
            raise RuntimeError("the model replaced some of its weights as it loaded; train it on one rank")

    def _own(self, tensor: Tensor) -> slice:
        rows = rows_of(len(tensor), self._shard, self._shards)
        return slice(rows.start, rows.stop)
