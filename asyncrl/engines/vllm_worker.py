"""Loads new weights into the model, inside each vLLM worker."""

import time
from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from asyncrl.weights import Weights
from asyncrl.weights.receive import receive

EXPERTS_BY_NAME = ("qwen2_moe", "qwen3_moe", "olmoe")  # MoE types that `_as_stored` can unstack


class WorkerExtension:
    """vLLM mixes this into each of its workers."""

    def asyncrl_load(self: Any, encoded: str) -> float:
        began = time.monotonic()
        _load(self, _as_stored(receive(msgspec.json.decode(encoded, type=Weights), self.device, self.rank)))
        return time.monotonic() - began


def _load(worker: Any, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
    config, model = worker.vllm_config.model_config, worker.get_model()
    if worker.device.type == "cuda" and not config.is_moe and config.quantization is None:
        with torch.no_grad():
            model.load_weights(tensors)  # these kernels need no repacking
        return
    worker.reload_weights(weights_iterator=tensors)  # slower: it repacks each layer for its kernel
    if worker.device.type != "cpu":
        return
    for layer in model.modules():  # reload_weights leaves experts unpacked, which their kernel misreads
        if hasattr(layer, "w13_weight"):
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)
    if getattr(config.hf_text_config, "tie_word_embeddings", False):
        # reload_weights skips a tied head, which would keep sampling from its packed copy of version 0.
        head = getattr(model, "lm_head", None) or model.model.embed_tokens
        head.quant_method.process_weights_after_loading(head)


def _as_stored(tensors: Iterator[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Unstacks MoE experts: transformers stacks them, but vLLM loads them one by one, as in checkpoints."""
    for name, tensor in tensors:
        layer, stacked, kind = name.partition(".experts.")
        if not stacked or tensor.ndim != 3:
            yield name, tensor
            continue
        kinds = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        for number, expert in enumerate(tensor):
            for part, weight in zip(kinds, expert.chunk(len(kinds)), strict=True):
                yield f"{layer}.experts.{number}.{part}.weight", weight
