"""Loads new weights into the model, inside each vLLM worker."""

import pickle
import time
from collections.abc import Iterable
from itertools import filterfalse
from typing import Any
from unittest import mock

import msgspec
import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.distributed import get_world_group

from asyncrl.engines.copy_tracker import CopyTracker
from asyncrl.models import loading
from asyncrl.models.lora import is_in_tower
from asyncrl.models.stored_weights import StoredWeights
from asyncrl.weights import Weights
from asyncrl.weights.receive import receive


class WorkerExtension:
    """vLLM mixes this into each of its workers."""

    def asyncrl_prepare(self: Any, pickled: bytes) -> None:
        """The config comes from the engine, since vLLM replaces some of transformers' config classes here."""
        config, name, options = pickle.loads(pickled)
        # vLLM's Transformers back end patches the model's class, which then cannot be built without this.
        with set_current_vllm_config(self.vllm_config):
            skeleton = loading.skeleton(config, torch.float32, options)
        self._asyncrl_stored = StoredWeights.of(skeleton, name, options)

    def asyncrl_load(self: Any, encoded: str) -> tuple[float, list[str]]:
        """Returns the seconds, and the tensors that this worker did not take."""
        began = time.monotonic()
        received = receive(msgspec.json.decode(encoded, type=Weights), self.device, get_world_group())
        with torch.no_grad(), CopyTracker() as tracker:
            _load(self, tracker.watch(self._asyncrl_stored.convert(received)), tracker)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # its owner may reuse the memory once we return
        return time.monotonic() - began, list(tracker.left)

    def asyncrl_prepare_zeroing(self: Any) -> None:
        """On a GPU, a kernel zeroes blocks of the cache, and must first be told where they are."""
        self.model_runner._init_kv_zero_meta()

    def asyncrl_unused_lora(self: Any, adapter: int) -> list[str]:
        """Returns the adapter's layers that this worker does not have. vLLM silently leaves them out."""
        manager = self.get_model().lora_manager
        layers = filterfalse(is_in_tower, manager.get_adapter(adapter).loras)
        return [name for name in layers if name.removesuffix(".base_layer") not in manager.modules]


def _load(worker: Any, tensors: Iterable[tuple[str, Tensor]], tracker: CopyTracker) -> None:
    config, model = worker.vllm_config.model_config, worker.get_model()
    if worker.device.type == "cpu":
        tensors = list(tensors)
        _reload(worker, iter(tensors))
        if tracker.left:  # gpt-oss copies past the loaders that reload_weights relies on
            model.load_weights(iter([pair for pair in tensors if pair[0] in tracker.left]))
        _repack_for_cpu(config, model)
    elif _derives_weights(config, model):
        _reload(worker, tensors)  # slower: it repacks each layer for its kernel
    else:
        model.load_weights(tensors)


def _reload(worker: Any, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """vLLM would drop the encoded images here, though its scheduler goes on counting on them."""
    with mock.patch.object(worker.model_runner, "reset_encoder_cache"):
        worker.reload_weights(weights_iterator=tensors)


def _derives_weights(config: Any, model: Any) -> bool:
    """Whether the model computes anything from its weights once they are loaded."""
    kernels = {getattr(m.quant_method, "unquantized_backend", None) for m in _expert_layers(model)}
    repacks_experts = any(getattr(kernel, "name", None) != "TRITON" for kernel in kernels)
    hooked = (each for each in model.modules() if hasattr(each, "process_weights_after_loading"))
    # Plain attention's hook only sets scales, and that of an experts' method only repacks.
    derives = any(not type(each).__name__.endswith(("Attention", "Method")) for each in hooked)
    return bool(config.quantization or config.use_mla or repacks_experts or derives)


def _expert_layers(model: Any) -> list[Any]:
    return [layer for layer in model.modules() if hasattr(layer, "w13_weight")]


def _repack_for_cpu(config: Any, model: Any) -> None:
    for layer in _expert_layers(model):  # reload_weights leaves them unpacked, which their kernel misreads
        layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)
    if getattr(config.hf_text_config, "tie_word_embeddings", False):
        # reload_weights skips a tied head, which would keep sampling from its packed copy of version 0.
        text = getattr(model, "language_model", model)
        head = getattr(text, "lm_head", None) or text.model.embed_tokens
        head.quant_method.process_weights_after_loading(head)
