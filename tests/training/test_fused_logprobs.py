"""The fused kernels against torch's own softmax. `make test-slow` runs them in Triton's interpreter."""

import os

import pytest
import torch

from asyncrl.training import logprobs
from tests.helpers.tiny_models import GPU

pytestmark = [] if os.environ.get("TRITON_INTERPRET") else pytest.mark.gpu
DEVICE = "cuda" if GPU else "cpu"


@pytest.fixture
def fused():
    from asyncrl.training.fused_logprobs import score

    return score


def inputs(width, dtype=torch.float32):
    torch.manual_seed(0)
    logits = (torch.randn(6, width) * torch.linspace(0.1, 10, 6)[:, None]).to(DEVICE, dtype)
    return logits, torch.linspace(0, width - 1, 6).long().to(DEVICE), torch.linspace(0.5, 2, 6).to(DEVICE)


@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("width", [50, 20_001])
@pytest.mark.parametrize("dtype", [torch.float32, *[torch.bfloat16] * GPU])
def test_values_and_gradients_are_those_of_the_plain_softmax(fused, dtype, width, entropy):
    logits, *others = inputs(width, dtype)
    weights, results = torch.linspace(-1, 2, 6, device=DEVICE), []
    for score in (fused, logprobs._score):
        chosen, entropies = score(logits.requires_grad_(), *others, entropy)
        loss = (weights * chosen).sum() + (entropies.sum() if entropy else 0)
        results.append((chosen, entropies, torch.autograd.grad(loss, logits)))
    torch.testing.assert_close(results[0][:2], results[1][:2], atol=1e-4, rtol=0)
    torch.testing.assert_close(
        results[0][2], results[1][2], atol=1e-5, rtol=1e-4 if dtype == torch.float32 else 1e-2
    )


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_shows_in_its_row_and_tokens_that_are_ruled_out_do_no_harm(fused):
    logits, *others = inputs(20_001)
    logits[1, 9000], logits[5, :9000] = torch.nan, -torch.inf
    chosen, _ = fused(logits.requires_grad_(), *others, False)
    torch.testing.assert_close(
        chosen, logprobs._score(logits, *others, False)[0], atol=1e-4, rtol=0, equal_nan=True
    )
    assert torch.autograd.grad(chosen.sum(), logits)[0].isnan().any(1).tolist() == [n == 1 for n in range(6)]
