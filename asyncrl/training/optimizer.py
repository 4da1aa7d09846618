"""torch's fused AdamW over shards or whole tensors, with moments that may live on the host."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw


class Optimizer:
    def __init__(
        self, masters: Mapping[str, Any], betas: tuple[float, float], weight_decay: float, *, offload: bool
    ) -> None:
        self._masters, self._betas, self._weight_decay, self._offload = masters, betas, weight_decay, offload
        self.state = {name: self._new_state(master) for name, master in masters.items()}

    @torch.no_grad()
    def step(self, lr: float, max_grad_norm: float | None) -> float:
        """Apply the gradient and clear it. Its norm is over all ranks, so if that is not finite, all skip."""
        names = [name for name, master in self._masters.items() if master.grad is not None]
        masters = [self._masters[name] for name in names]
        if not isinstance(masters[0], DTensor) and dist.get_world_size() > 1:
            _average([master.grad for master in masters])
        norm: Any = torch.nn.utils.clip_grad_norm_(masters, max_grad_norm or math.inf)
        value = float(norm.full_tensor() if isinstance(norm, DTensor) else norm)
        if math.isfinite(value):
            for some in [[name] for name in names] if self._offload else [names]:
                self._update(some, lr)
        self.zero_grad()
        return value

    def zero_grad(self) -> None:
        for master in self._masters.values():
            master.grad = None

    def _new_state(self, master: Tensor) -> dict[str, Tensor]:
        home = "cpu" if self._offload else master.device
        moments = {name: torch.zeros_like(master, device=home) for name in ("exp_avg", "exp_avg_sq")}
        return {"step": torch.zeros((), device=master.device), **moments}

    def _update(self, names: list[str], lr: float) -> None:
        weights = [local(self._masters[name]) for name in names]
        stored = [[local(self.state[name][kind]) for name in names] for kind in ("exp_avg", "exp_avg_sq")]
        first, second = ([t.to(weights[0].device, copy=self._offload) for t in each] for each in stored)
        gradients = [local(self._masters[name].grad) for name in names]
        steps = [self.state[name]["step"] for name in names]
        settings: dict[str, Any] = {"lr": lr, "weight_decay": self._weight_decay, "eps": 1e-8}
        settings |= {"beta1": self._betas[0], "beta2": self._betas[1], "amsgrad": False, "maximize": False}
        adamw(weights, gradients, first, second, [], steps, fused=True, **settings)
        if self._offload:
            for home, moment in zip([*stored[0], *stored[1]], [*first, *second], strict=True):
                home.copy_(moment)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _average(gradients: list[Tensor]) -> None:
    """As FSDP does for what it shards."""
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    dist.all_reduce(flat)
    for gradient, total in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
        gradient.copy_(total.view_as(gradient) / dist.get_world_size())
