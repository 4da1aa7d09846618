import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.weights.blocks import cut_into_blocks
from asyncrl.weights.download import CallStream
from asyncrl.weights.snapshot import Snapshot, in_slabs, plan_layout

SHAPES = st.lists(st.lists(st.integers(1, 7), min_size=1, max_size=3).map(tuple), min_size=1, max_size=6)


@given(SHAPES, st.integers(1, 9), st.integers(4, 600), st.integers(1, 300))
def test_blocks_put_the_shards_together_and_read_each_byte_once(shapes, shards, bucket_bytes, block_bytes):
    torch.manual_seed(0)
    tensors = {f"t{number}": torch.randn(shape) for number, shape in enumerate(shapes)}
    layout = plan_layout(dict(zip(tensors, shapes, strict=True)), torch.float32, bucket_bytes, shards)

    def snapshot(shard):
        rows = {name: [*each.chunk(shards), *[each[:0]] * shards][shard] for name, each in tensors.items()}
        return Snapshot(layout, rows.get, torch.device("cpu"), shard)

    snapshots, sizes = [snapshot(shard) for shard in range(shards)], []

    def read(shard, bucket, start, size):
        sizes.append(size)
        return snapshots[shard].bucket(bucket).data[start : start + size]

    received = b""
    for block in cut_into_blocks(layout, block_bytes):
        CallStream(read).fetch(block, room := memoryview(bytearray(block.size)))
        received += room
    assert received == b"".join(each.numpy().tobytes() for each in tensors.values())
    assert sum(sizes) == len(received)


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=40), st.integers(1, 8))
def test_no_worker_holds_more_than_a_bucket_over_its_share(sizes, workers):
    layout = plan_layout({str(n): (size,) for n, size in enumerate(sizes * 3)}, torch.float32, 4)
    held = np.bincount(layout.owners(workers), sizes * 3)
    assert held.max() <= held.sum() / workers + max(sizes)


def test_buckets_share_slabs_whose_sizes_are_powers_of_two():
    layer, slabs = [29_000_000, 68_000_000, 68_000_000, 68_000_000], []  # of Qwen2.5-7B
    sizes = [545_000_000, *layer * 28, 545_000_000]
    buckets = list(in_slabs(sizes, lambda size: slabs.append(size) or torch.empty(size, device="meta")))
    assert [len(bucket) for bucket in buckets] == sizes
    assert all(size.bit_count() <= 1 for size in slabs)
    assert sum(slabs) < 1.2 * sum(sizes)
    small = list(in_slabs([3, 0, 4, 9], torch.arange))
    assert torch.cat(small).tolist() == list(range(16))
