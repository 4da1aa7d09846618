import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from asyncrl.training.lora_rounding import keep_lora_rounding


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64, bias=False)

    def forward(self, inputs):
        return self.linear(inputs).float() * 3


def barely_adapted():
    block = inject_adapter_in_model(LoraConfig(r=4, target_modules=["linear"]), Block().bfloat16())
    block.linear.lora_A.float()
    nn.init.constant_(block.linear.lora_B.float()["default"].weight, 1e-4)
    return block


def output_and_gradient(block, forward, inputs):
    output = forward(inputs)
    return output, torch.autograd.grad(output.sum(), block.linear.lora_B["default"].weight)[0]


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_layers_round_as_eager_ones_do_and_share_one_graph(backend):
    torch.manual_seed(0)
    torch.compiler.reset()
    inputs = torch.randn(32, 64).bfloat16()
    for block in (barely_adapted(), barely_adapted()):
        expected, gradient = output_and_gradient(block, block.forward, inputs)
        keep_lora_rounding(block)
        with torch._dynamo.config.patch(error_on_recompile=True):
            compiled = torch.compile(block.forward, backend=backend, fullgraph=True)
            found = output_and_gradient(block, compiled, inputs)
        assert (found[0] == expected).float().mean() > 0.99
        torch.testing.assert_close(found[1], gradient)
