"""Loads transformers models for the learner and the transformers engine.

Each passes its own attention (over packed sequences, or over a KV cache) to the model's forward pass as
`attend=`. So neither depends on how a release of transformers builds masks or caches.
"""

import threading
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

from asyncrl.models.chat import hub_options
from asyncrl.weights import Device, Shape

ATTENTION = "asyncrl"
_LOADING = threading.Lock()  # from_pretrained patches globals, so it is not thread-safe


class Attend(Protocol):
    def __call__(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Takes (batch, heads, tokens, head size) and returns (batch, tokens, heads, head size)."""


def causal_window_mask(age: Tensor, window: int | None) -> Tensor:
    """Whether a query attends to a key `age` positions before it."""
    return age >= 0 if window is None else (age >= 0) & (age < window)


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, _mask: None, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    if options.get("softcap") is not None or options.get("s_aux") is not None:
        raise NotImplementedError("its attention has soft capping or sinks")
    scale = options.get("scaling") or q.shape[-1] ** -0.5
    return attend(module, q, k, v, scale, options.get("sliding_window")), None


AttentionInterface.register(ATTENTION, _attention)


def load_model(name: str, dtype: torch.dtype, options: Mapping[str, Any]) -> Any:
    logging.disable_progress_bar()
    # Eval mode even for training: dropout would make the learner's logprobs differ from the engine's.
    with _LOADING:
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **options).eval()


def claim_device(gpu: bool, threads: int | None) -> torch.device:
    if threads:
        torch.set_num_threads(threads)
    if gpu and not torch.cuda.is_available():
        raise RuntimeError(f"torch {torch.__version__} cannot use this GPU; install a CUDA build")
    return torch.device("cuda", 0) if gpu else torch.device("cpu")


def locate(device: torch.device) -> Device:
    return Device(str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None)


def compute_dtype(name: str, device: torch.device) -> torch.dtype:
    """For "auto", picks bf16 only if the hardware supports it: emulated, it is slower than fp32."""
    if name != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def shapes(tensors: Mapping[str, Tensor]) -> dict[str, Shape]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def parameter_shapes(model: nn.Module) -> dict[str, Shape]:
    """A tied LM head is listed only as the embedding."""
    return shapes(dict(model.named_parameters()))


def skeleton(config: Any, dtype: torch.dtype, options: Mapping[str, Any]) -> Any:
    """Builds the model on the meta device. `config` may be a model name."""
    if isinstance(config, str):
        config = AutoConfig.from_pretrained(config, **hub_options(options))
    with _LOADING, torch.device("meta"):
        trust = options.get("trust_remote_code", False)
        return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=trust).eval()


def end_tokens(listed: int | list[int] | None, tokenizer: Any) -> frozenset[int]:
    """Returns the EOS tokens of the tokenizer and those `listed` in the generation config, as vLLM does."""
    tokens = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])}
    return frozenset(token for token in tokens if token is not None)
