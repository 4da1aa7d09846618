"""torch's fused AdamW over shards or whole tensors, with moments that may be offloaded to CPU memory."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from msgspec import Struct
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Adam(Struct, frozen=True):
    betas: tuple[float, float]
    weight_decay: float
    eps: float = 1e-8


class Optimizer:
    def __init__(self, masters: Mapping[str, Any], adam: Adam, *, offload: bool) -> None:
        self.masters, self.adam, self._offload = masters, adam, offload
        self.state = {name: self._new_state(master) for name, master in masters.items()}

    @torch.no_grad()
    def step(self, lr: float, max_grad_norm: float | None) -> float:
        """Applies and clears the gradient, and returns its global norm. If not finite, all ranks skip."""
        names = [name for name, master in self.masters.items() if master.grad is not None]
        masters = [self.masters[name] for name in names]
        if not masters:
            return 0.0
        if not isinstance(masters[0], DTensor) and dist.get_world_size() > 1:
            _average([master.grad for master in masters])
        norm: Any = torch.nn.utils.clip_grad_norm_(masters, max_grad_norm or math.inf)
        value = float(norm.full_tensor() if isinstance(norm, DTensor) else norm)
        if math.isfinite(value):
            for some in [[name] for name in names] if self._offload else [names]:
                self._update(some, lr)
        self.zero_grad()
        return value

    @torch.no_grad()
    def weight_rms(self) -> float:
        masters = list(self.masters.values())
        norm: Any = torch.nn.utils.get_total_norm(masters)
        count = sum(master.numel() for master in masters)
        return float(norm.full_tensor() if isinstance(norm, DTensor) else norm) / math.sqrt(count)

    def zero_grad(self) -> None:
        for master in self.masters.values():
            master.grad = None

    def tensors(self) -> Iterator[Tensor]:
        """Yields the weights, gradients and moments that are on the weights' device."""
        for name, master in self.masters.items():
            yield master
            if master.grad is not None:
                yield master.grad
            if not self._offload:
                yield from (self.state[name][kind] for kind in _MOMENTS)

    def _new_state(self, master: Tensor) -> dict[str, Tensor]:
        home = "cpu" if self._offload else master.device
        moments = {name: torch.zeros_like(master, device=home) for name in _MOMENTS}
        return {"step": torch.zeros((), device=master.device), **moments}

    def _update(self, names: list[str], lr: float) -> None:
        weights = [local(self.masters[name]) for name in names]
        stored = [[local(self.state[name][kind]) for name in names] for kind in _MOMENTS]
        first, second = ([t.to(weights[0].device, copy=self._offload) for t in each] for each in stored)
        gradients = [local(self.masters[name].grad) for name in names]
        steps = [self.state[name]["step"] for name in names]
        adam: dict[str, Any] = {"lr": lr, "weight_decay": self.adam.weight_decay, "eps": self.adam.eps}
        adam["beta1"], adam["beta2"] = self.adam.betas
        adamw(weights, gradients, first, second, [], steps, fused=True, amsgrad=False, maximize=False, **adam)
        if self._offload:
            for home, moment in zip([*stored[0], *stored[1]], [*first, *second], strict=True):
                home.copy_(moment)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _average(gradients: list[Tensor]) -> None:
    """Averages unsharded gradients across ranks, as FSDP does for sharded ones."""
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    dist.all_reduce(flat)
    for gradient, total in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
        gradient.copy_(total.view_as(gradient) / dist.get_world_size())
