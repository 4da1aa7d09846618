"""Packed Gated DeltaNet on a CPU, with transformers' torch code in place of the GPU's kernel."""

import inspect
import itertools

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from asyncrl.losses import ppo
from asyncrl.training import recurrence
from tests.helpers.families import save_family
from tests.helpers.trainers import packs_for, trainer_for


def torch_kernel(inputs, ends, _):
    outs = []
    for start, end in itertools.pairwise(ends.tolist()):
        q, k, v, decay, beta = (each[:, start:end] for each in inputs)
        q, k = (each.repeat_interleave(v.shape[2] // each.shape[2], dim=2) for each in (q, k))
        rule = inspect.unwrap(torch_chunk_gated_delta_rule)
        outs.append(rule(q, k, v, decay, beta, use_qk_l2norm_in_kernel=True)[0])
    return torch.cat(outs, dim=1)


def forgetful_kernel(inputs, ends, _):
    """Starts again from a state of zero in the middle of each sequence."""
    return torch_kernel(inputs, torch.cat([ends, (ends[1:] + ends[:-1]) // 2]).unique(), _)


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(recurrence, "missing_kernel", lambda *_: None)
    monkeypatch.setattr(recurrence, "_kernel", torch.compiler.disable(torch_kernel))
    return save_family(tmp_path, "qwen3_5")


def gradients(trainer):
    for budget in (1, 1000):
        packs = packs_for("uneven", budget) + packs_for("agent", budget)
        trainer.forward_backward([*packs, *packs_for("one pack", 1000, 2, 3)], ppo())
        yield {name: master.grad.full_tensor() for name, master in trainer._masters.items()}
        trainer._optimizer.zero_grad()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sequences_that_share_a_prefix_get_the_plain_gradient(source, compiled):
    with trainer_for(source, compile=compiled) as trainer:
        assert trainer.path.why_plain is None
        packed = list(gradients(trainer))
    with trainer_for(source, fast_path=False) as trainer:
        torch.testing.assert_close(packed, list(gradients(trainer)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_check_finds_a_kernel_that_forgets_the_prompt(source, monkeypatch, dtype):
    with trainer_for(source, dtype=dtype) as trainer:
        assert trainer.path.why_plain is None
    monkeypatch.setattr(recurrence, "_kernel", forgetful_kernel)
    with trainer_for(source, dtype=dtype) as trainer:
        assert trainer.path.why_plain == "its outputs change when sequences are packed"
