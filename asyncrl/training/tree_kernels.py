"""Flash attention's three Triton kernels, with the mask of a prefix tree. tree_attention.py explains it.

A program owns one head of one block of tokens, and steps through the blocks that are listed for it. Scores
are in base 2. Arguments named `of_...` are gradients. `positions`, `reach`, `log_sums` and `means` are
padded to whole blocks.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_kernel = triton.jit(do_not_specialize=["tokens"])


@_kernel
def forward(
    q, k, v, out, log_sums, positions, reach, visits, tokens, scale,
    heads: tl.constexpr, kv_heads: tl.constexpr, size: tl.constexpr, window: tl.constexpr,
    own: tl.constexpr, step: tl.constexpr, width: tl.constexpr,
):  # fmt: skip
    head, start, first, last = _assignment(visits, heads)
    offset = head * tl.cdiv(tokens, own) * own
    rows, kv_head = start + tl.arange(0, own), head // (heads // kv_heads)
    queries = _load(q, start, head, tokens, heads, size, own, width)
    largest, total = tl.full([own], -1e30, tl.float32), tl.full([own], 1, tl.float32)  # padding keeps these
    result = tl.zeros([own, width], tl.float32)
    for visit in range(first, last):
        other = tl.multiple_of(tl.load(visits + visit), step)
        columns = other + tl.arange(0, step)
        keys = _load(k, other, kv_head, tokens, kv_heads, size, step, width)
        values = _load(v, other, kv_head, tokens, kv_heads, size, step, width)
        seen = _sees(rows[:, None], columns[None, :], positions, reach, window)
        scores = tl.where(seen, tl.dot(queries, keys.T) * (scale * _LOG2_E), -float("inf"))
        larger = tl.maximum(largest, tl.max(scores, 1))
        shrink, weights = tl.exp2(largest - larger), tl.exp2(scores - larger[:, None])
        total = total * shrink + tl.sum(weights, 1)
        result = tl.dot(weights.to(values.dtype), values, result * shrink[:, None])
        largest = larger
    _store(out, result / total[:, None], start, head, tokens, heads, size, own, width)
    tl.store(log_sums + offset + rows, largest + tl.log2(total))


@_kernel
def backward_queries(
    q, k, v, out, log_sums, of_out, of_q, means, positions, reach, visits, tokens, scale,
    heads: tl.constexpr, kv_heads: tl.constexpr, size: tl.constexpr, window: tl.constexpr,
    own: tl.constexpr, step: tl.constexpr, width: tl.constexpr,
):  # fmt: skip
    """Also fills `means` for the next kernel: each query's weighted mean of its weights' gradients."""
    head, start, first, last = _assignment(visits, heads)
    offset = head * tl.cdiv(tokens, own) * own
    rows, kv_head = start + tl.arange(0, own), head // (heads // kv_heads)
    queries = _load(q, start, head, tokens, heads, size, own, width)
    of_outs = _load(of_out, start, head, tokens, heads, size, own, width)
    mean = tl.sum(_load(out, start, head, tokens, heads, size, own, width).to(tl.float32) * of_outs, 1)
    tl.store(means + offset + rows, mean)
    log_sum = tl.load(log_sums + offset + rows)
    result = tl.zeros([own, width], tl.float32)
    for visit in range(first, last):
        other = tl.multiple_of(tl.load(visits + visit), step)
        columns = other + tl.arange(0, step)
        keys = _load(k, other, kv_head, tokens, kv_heads, size, step, width)
        values = _load(v, other, kv_head, tokens, kv_heads, size, step, width)
        seen = _sees(rows[:, None], columns[None, :], positions, reach, window)
        weights = tl.where(seen, tl.exp2(tl.dot(queries, keys.T) * (scale * _LOG2_E) - log_sum[:, None]), 0)
        of_scores = weights * (tl.dot(of_outs, values.T) - mean[:, None])
        result = tl.dot(of_scores.to(keys.dtype), keys, result)
    _store(of_q, result * scale, start, head, tokens, heads, size, own, width)


@_kernel
def backward_keys(
    q, k, v, log_sums, of_out, means, of_k, of_v, positions, reach, visits, tokens, scale,
    heads: tl.constexpr, kv_heads: tl.constexpr, size: tl.constexpr, window: tl.constexpr,
    own: tl.constexpr, step: tl.constexpr, width: tl.constexpr,
):  # fmt: skip
    """Gives a gradient for each query head. Adding them up here would make a prompt's programs too slow."""
    head, start, first, last = _assignment(visits, heads)
    offset = head * tl.cdiv(tokens, own) * own
    rows, kv_head = start + tl.arange(0, own), head // (heads // kv_heads)
    keys = _load(k, start, kv_head, tokens, kv_heads, size, own, width)
    values = _load(v, start, kv_head, tokens, kv_heads, size, own, width)
    of_keys, of_values = tl.zeros([own, width], tl.float32), tl.zeros([own, width], tl.float32)
    for visit in range(first, last):
        other = tl.multiple_of(tl.load(visits + visit), step)
        columns = other + tl.arange(0, step)
        queries = _load(q, other, head, tokens, heads, size, step, width)
        of_outs = _load(of_out, other, head, tokens, heads, size, step, width)
        log_sum = tl.load(log_sums + offset + columns)
        mean = tl.load(means + offset + columns)
        seen = _sees(columns[None, :], rows[:, None], positions, reach, window)
        weights = tl.where(seen, tl.exp2(tl.dot(keys, queries.T) * (scale * _LOG2_E) - log_sum[None, :]), 0)
        of_values = tl.dot(weights.to(of_outs.dtype), of_outs, of_values)
        of_scores = weights * (tl.dot(values, of_outs.T) - mean[None, :])
        of_keys = tl.dot(of_scores.to(queries.dtype), queries, of_keys)
    if of_k is not None:  # the compiler drops whatever is not stored
        _store(of_k, of_keys * scale, start, head, tokens, heads, size, own, width)
    if of_v is not None:
        _store(of_v, of_values, start, head, tokens, heads, size, own, width)


@triton.jit
def _assignment(visits, heads: tl.constexpr):
    entry = visits + tl.program_id(0) // heads * 3
    return tl.program_id(0) % heads, tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def _sees(query, key, positions, reach, window: tl.constexpr):
    seen = (key <= query) & (query < tl.load(reach + key))
    if window:
        seen &= tl.load(positions + query) - tl.load(positions + key) < window
    return seen


@triton.jit
def _tile(x, start, head, tokens, heads, size, count, width):
    """Returns the addresses of a block of one head, and which of them exist."""
    rows, columns = tl.arange(0, count)[:, None], tl.arange(0, width)[None, :]
    corner = x + (start.to(tl.int64) * heads + head) * size
    return corner + (rows * (heads * size) + columns), (rows < tokens - start) & (columns < size)


@triton.jit
def _load(x, start, head, tokens, heads, size, count, width):
    places, exists = _tile(x, start, head, tokens, heads, size, count, width)
    return tl.load(places, exists, other=0)


@triton.jit
def _store(x, tile, start, head, tokens, heads, size, count, width):
    places, exists = _tile(x, start, head, tokens, heads, size, count, width)
    tl.store(places, tile.to(x.dtype.element_ty), exists)
