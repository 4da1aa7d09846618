"""The Triton kernels against attention with a dense mask. `make test-slow` runs them in the interpreter."""

import os

import numpy as np
import pytest
import torch

from asyncrl.training.attention import MaskedAttention
from asyncrl.training.packing import Datum, pack_for_ranks
from asyncrl.training.tree_attention import TreeAttention
from tests.helpers.tiny_models import GPU

pytestmark = [] if os.environ.get("TRITON_INTERPRET") else pytest.mark.gpu
DEVICE = torch.device("cuda" if GPU else "cpu")
DTYPE, TOLERANCE = (torch.bfloat16, 0.02) if GPU else (torch.float32, 1e-5)


def forest(seed):
    """Each sequence begins with a random part of an earlier one, which may be nothing or all."""
    rng, sequences = np.random.default_rng(seed), [np.int32([])]
    for length in rng.permutation([2, 2, 3, 5, 40, 63, 64, 65, 150, 200]):
        earlier = sequences[rng.integers(len(sequences))]
        start = earlier[: rng.choice([0, len(earlier) // 2, len(earlier) - 1, len(earlier)])]
        sequences.append(np.concatenate([start, rng.integers(0, 99, length)], dtype=np.int32))
    data = [Datum(tokens, np.arange(len(tokens)) > 0, {}) for tokens in sequences[1:]]
    [[pack]] = pack_for_ranks(data, 10_000, 1)
    return pack


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window"),
    [(4, 2, 64, None), (3, 3, 8, 5), (3, 1, 128, 100), (2, 1, 80, None), (2, 1, 256, None)],
)
def test_each_tokens_output_and_gradients_are_those_of_masked_attention(heads, kv_heads, size, window):
    torch.manual_seed(0)
    pack, results = forest(seed=size), []
    inputs = [
        torch.randn(1, count, len(pack.tokens), size).to(DEVICE, DTYPE)
        for count in (heads, kv_heads, kv_heads, heads)
    ]
    for attend, dtype in (
        (TreeAttention(pack, DEVICE, window), DTYPE),
        (MaskedAttention(pack, DEVICE), torch.float32),
    ):
        *qkv, of_out = (each.to(dtype).requires_grad_() for each in inputs)
        out = attend(None, *qkv, 1.5 * size**-0.5, window).transpose(1, 2)
        results.append([out, *torch.autograd.grad(out, qkv, of_out)])
    for actual, expected in zip(*results, strict=True):
        errors, sizes = (actual - expected).norm(dim=(1, 3)), expected.norm(dim=(1, 3))
        assert (errors < TOLERANCE * (sizes + 2 * sizes.mean())).all()
