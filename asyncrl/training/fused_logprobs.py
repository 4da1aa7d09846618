"""Logprobs and entropies from logits on a GPU. Each pass reads the logits once, and makes no fp32 copy."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 8192


def score(
    logits: Tensor, targets: Tensor, temperature: Tensor, entropy: bool
) -> tuple[Tensor, Tensor | None]:
    logprobs, entropies = _Score.apply(logits.contiguous(), targets, temperature)
    return logprobs, entropies if entropy else None


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        rows, width = logits.shape
        logprobs, entropies, log_sums = (logits.new_empty(rows, dtype=torch.float32) for _ in range(3))
        _forward[rows,](
            logits, targets, temperature, log_sums, entropies, logprobs, width, _BLOCK, num_warps=16
        )
        context.save_for_backward(logits, targets, temperature, log_sums, entropies)
        return logprobs, entropies

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        saved = context.saved_tensors
        (rows, width), result = saved[0].shape, torch.empty_like(saved[0])
        grid = rows, triton.cdiv(width, _BLOCK)
        _backward[grid](
            *saved, *(each.contiguous() for each in gradients), result, width, _BLOCK, num_warps=16
        )
        return result, None, None


@triton.jit
def _forward(
    logits, targets, temperature, log_sums, entropies, logprobs, width: tl.constexpr, block: tl.constexpr
):
    """An online softmax over one row. Both sums are relative to the largest logit so far."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * width
    scale = 1 / tl.load(temperature + row)
    largest, total, weighted = -1e30, 0.0, 0.0
    for start in range(0, width, block):
        columns = start + tl.arange(0, block)
        scaled = tl.load(logits + columns, columns < width, other=-float("inf")).to(tl.float32) * scale
        larger = tl.maximum(largest, tl.max(scaled))
        shrink, weights = tl.exp(largest - larger), tl.exp(scaled - larger)
        total = total * shrink + tl.sum(weights)
        weighted = weighted * shrink + tl.sum(weights * tl.where(weights > 0, scaled, 0))
        largest = larger
    log_sum = largest + tl.log(total)
    tl.store(log_sums + row, log_sum)
    tl.store(entropies + row, log_sum - weighted / total)
    tl.store(logprobs + row, tl.load(logits + tl.load(targets + row)).to(tl.float32) * scale - log_sum)


@triton.jit
def _backward(
    logits,
    targets,
    temperature,
    log_sums,
    entropies,
    of_logprobs,
    of_entropies,
    of_logits,
    width: tl.constexpr,
    block: tl.constexpr,
):
    """The arguments named `of_...` are gradients."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    scale, places = 1 / tl.load(temperature + row), row * width + columns
    logprobs = tl.load(logits + places, columns < width).to(tl.float32) * scale - tl.load(log_sums + row)
    probabilities = tl.exp(logprobs)
    is_target = columns == tl.load(targets + row).to(tl.int32)
    surplus = tl.where(probabilities > 0, logprobs + tl.load(entropies + row), 0)
    gradient = tl.load(of_logprobs + row) * (is_target.to(tl.float32) - probabilities)
    gradient -= tl.load(of_entropies + row) * probabilities * surplus
    tl.store(of_logits + places, (gradient * scale).to(of_logits.dtype.element_ty), columns < width)
