"""Qwen3.5's Gated DeltaNet layers over packed sequences."""

from functools import partial
from typing import Any, Protocol

from torch import Tensor
from torch.nn.functional import silu, softplus

LAYER_TYPE = "linear_attention"
_CLASSES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")


class Recurrence(Protocol):
    """The parts that mix tokens, for one pack. Tensors have a row for each token."""

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor: ...

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor: ...


def delta_net_layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__ in _CLASSES]


def accept_packs(layer: Any) -> None:
    """Makes the layer compute a pack whenever the model's forward pass is given `recurrence=`."""
    layer.forward = partial(_forward, layer, layer.forward)


def _forward(
    layer: Any, own: Any, hidden_states: Tensor, recurrence: Recurrence | None = None, **options: Any
) -> Any:
    if recurrence is None:
        return own(hidden_states, **options)
    x = hidden_states[0]
    mixed = silu(recurrence.convolve(layer.in_proj_qkv(x), layer.conv1d.weight[:, 0])).to(x.dtype)
    q, k, v = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=1)
    q, k = (each.unflatten(1, (-1, layer.head_k_dim)) for each in (q, k))
    v = v.unflatten(1, (-1, layer.head_v_dim))
    decay = -layer.A_log.float().exp() * softplus(layer.in_proj_a(x).float() + layer.dt_bias)
    out = recurrence.delta_rule(q, k, v, decay, layer.in_proj_b(x).sigmoid())
    gated = layer.norm(out, layer.in_proj_z(x).view_as(out))
    return layer.out_proj(gated.flatten(1))[None]
