"""Mixtures of experts: finds their layers, and makes their routers repeat an engine's choices."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from asyncrl.models.loading import text_modules, text_setting


def expert_modules(model: Any) -> dict[str, nn.Module]:
    """Returns the routed experts of each layer that has any."""
    return {name: module for name, module in text_modules(model).items() if name.endswith(".experts")}


def count_experts(experts: nn.Module) -> int:
    """Their weights are stacked or, in older model code, each is a module."""
    return len(next(experts.parameters(recurse=False), [*experts.children()]))


def experts_per_token(config: Any) -> int | None:
    count: int | list[int] | None = text_setting(
        config, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"
    )
    return max(count) if isinstance(count, list) else count


class RouterReplay:
    """While `chosen` is set, each router takes its experts from there, and still computes their weights.

    Rounding makes the engine and the learner choose different experts for some tokens, and then the
    gradient is that of another computation than the one that was sampled from.
    """

    def __init__(self, model: Any) -> None:
        self.chosen: Tensor | None = None  # (tokens, layers, experts per token); -1 where unknown
        for name, experts in expert_modules(model).items():
            if number := re.search(r"\.(\d+)\.", name):
                mixture = model.get_submodule(name.removesuffix(".experts"))
                mixture.forward = partial(self._run, mixture.forward, int(number[1]), count_experts(experts))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run(self, forward: Callable[..., Any], layer: int, count: int, /, *args: Any, **options: Any) -> Any:
        if self.chosen is None:
            return forward(*args, **options)
        with _FixedTopK(self.chosen[:, layer].long(), count):
            return forward(*args, **options)


class _FixedTopK(TorchFunctionMode):
    """Families score and weigh experts in many ways, but each chooses by a top-k over (tokens, experts)."""

    def __init__(self, chosen: Tensor, count: int) -> None:
        super().__init__()
        self._chosen, self._shape = chosen, (len(chosen), count)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, Tensor.topk):
            return result
        scores, chosen = args[0], self._chosen
        if scores.shape != self._shape or result.indices.shape != chosen.shape:
            return result
        # vLLM leaves zeros for a layer that it has not recorded.
        known = (chosen[:, :1] >= 0) & (chosen[:, 1:] != chosen[:, :1]).all(1, keepdim=True)
        # DeepSeek-V2 has zeroed the scores outside its own choice of groups, and they become the weights.
        known &= scores.gather(1, chosen.clamp(min=0)).ne(0).all(1, keepdim=True)
        indices = torch.where(known, chosen, result.indices)
        return torch.return_types.topk((scores.gather(1, indices), indices))
