"""Flash attention over a pack's prefix trees, on a GPU. No key is copied, however many sequences share it.

A pack lists each tree depth first. So the queries that see a key are the run of tokens from that key up to
its *reach*: the first later token whose position is no higher.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.training.attention import to_device
from asyncrl.training.packing import Pack
from asyncrl.types import Array

OWN, STEP = 64, 32  # the tokens of a program's own block, and of each block that it visits
_NARROW = 128  # the head size up to which registers and shared memory are ample


class TreeAttention:
    def __init__(self, pack: Pack, device: torch.device, window: int | None) -> None:
        """`window` is that of the model's sliding layers, if it has any."""
        padding = 0, -len(pack.tokens) % OWN
        positions, reach = np.pad(pack.positions, padding, "edge"), np.pad(_reach(pack), padding)
        self.tree = [to_device(each, device) for each in (positions, reach)]

        def visits(span: int | None) -> list[Tensor]:
            sides = _visible(positions, reach, OWN, STEP, span), _visible(positions, reach, STEP, OWN, span).T
            return [to_device(_visits(side), device) for side in sides]

        self.full = visits(None)
        self.sliding = visits(window) if window else self.full

    def __call__(
        self, layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> Tensor:
        if v.shape[-1] != k.shape[-1]:
            raise NotImplementedError("its keys and values have different head sizes")
        q, k, v = (x[0].transpose(0, 1).contiguous() for x in (q, k, v))
        visits = self.sliding if window else self.full
        return torch.unsqueeze(_forward(q, k, v, *self.tree, *visits, scale, window or 0)[0], 0)


def _reach(pack: Pack) -> Array:
    reach = np.zeros(len(pack.tokens), np.int32)
    np.maximum.at(reach, pack.keys, np.repeat(pack.query_ends[1:], np.diff(pack.key_ends)))
    return reach


def _visible(positions: Array, reach: Array, queries: int, keys: int, window: int | None) -> Array:
    """Whether each block of so many queries may see anything in each block of so many keys."""
    query_starts, key_starts = np.arange(0, len(reach), queries)[:, None], np.arange(0, len(reach), keys)
    visible: Array = (key_starts < query_starts + queries) & (query_starts < reach.reshape(-1, keys).max(1))
    if window:
        visible &= (
            positions.reshape(-1, queries).min(1)[:, None] - positions.reshape(-1, keys).max(1) < window
        )
    return visible


def _visits(visible: Array) -> Array:
    """A table, and then the first token of each block to visit.

    The table has a row for each own block, the slowest first: its first token, and the range of its visits.
    """
    counts = visible.sum(1)
    ends = 3 * len(visible) + counts.cumsum()
    table = np.stack([OWN * np.arange(len(visible)), ends - counts, ends], 1)[np.argsort(-counts)]
    return np.concatenate([table.ravel(), STEP * visible.nonzero()[1]], dtype=np.int32)


def _launch(name: str, tensors: tuple[Any, ...], scale: float, window: int) -> None:
    from asyncrl.training import tree_kernels  # only a GPU build of torch brings Triton

    (tokens, heads, size), kv_heads = tensors[0].shape, tensors[1].shape[1]
    width = max(16, 1 << (size - 1).bit_length())
    stages = 3 if width <= _NARROW else 1  # of prefetching, which takes shared memory
    kernel = getattr(tree_kernels, name)[heads * -(-tokens // OWN),]
    kernel(*tensors, tokens, scale, heads, kv_heads, size, window, OWN, STEP, width, num_stages=stages)


@torch.library.custom_op("asyncrl::tree_attention", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, reach: Tensor, by_query: Tensor, by_key: Tensor,
    scale: float, window: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out, log_sums = _forward_results(q, k, v, positions)
    _launch("forward", (q, k, v, out, log_sums, positions, reach, by_query), scale, window)
    return out, log_sums


@torch.library.custom_op("asyncrl::tree_attention_backward", mutates_args=())
def _backward(
    of_out: Tensor, out: Tensor, log_sums: Tensor, inputs: list[Tensor], scale: float, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, positions, reach, by_query, by_key = inputs
    (of_q, of_k, of_v), means = _backward_results(of_out), torch.empty_like(log_sums)
    tensors: Any = q, k, v, out, log_sums, of_out, of_q, means, positions, reach, by_query
    _launch("backward_queries", tensors, scale, window)
    for results in [(of_k, of_v)] if q.shape[2] <= _NARROW else [(of_k, None), (None, of_v)]:
        tensors = q, k, v, log_sums, of_out, means, *results, positions, reach, by_key
        _launch("backward_keys", tensors, scale, window)
    return of_q, of_k, of_v


def _forward_results(q: Tensor, _k: Tensor, _v: Tensor, positions: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(q), q.new_empty((q.shape[1], positions.shape[0]), dtype=torch.float32)


def _backward_results(of_out: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(of_out), torch.empty_like(of_out), torch.empty_like(of_out)


def _save(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.window = inputs
    ctx.save_for_backward(*output, *tensors)


def _gradients(ctx: Any, of_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    out, log_sums, *inputs = ctx.saved_tensors
    of_q, *by_query_head = _backward(of_out.contiguous(), out, log_sums, inputs, ctx.scale, ctx.window)
    of_k, of_v = (each.unflatten(1, (inputs[1].shape[1], -1)).sum(2) for each in by_query_head)
    return of_q, of_k, of_v, *[None] * 6


_forward.register_fake(_forward_results)
_backward.register_fake(_backward_results)
_forward.register_autograd(_gradients, setup_context=_save)
