"""Makes a compiled LoRA layer round its output to bf16, as an engine does.

An engine adds the adapter's term to a bf16 output, which loses any term under half of the last bit: at
first, most of them. The compiler would fuse that sum into the next operation in fp32, and keep them all.
The learner would then score a policy that no engine samples from.
"""

from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import Tensor, nn


class _RoundingLinear(Linear):  # type: ignore[misc]
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        output: Tensor = super().forward(*args, **kwargs)
        if output.dtype != torch.bfloat16:
            return output
        exact = output.float()
        bits = (exact.detach().view(torch.int32) + 0x8000) & -0x10000  # the compiler would remove a cast
        return (exact + (bits.view(torch.float32) - exact.detach())).bfloat16()


def keep_lora_rounding(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is Linear:
            layer.__class__ = _RoundingLinear  # with a hook on each layer, each block would compile anew
