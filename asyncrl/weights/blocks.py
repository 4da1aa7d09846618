"""Cuts a version into blocks, and finds each block's bytes in the learner's shards. It imports no torch."""

import math

from msgspec import Struct

from asyncrl.weights import Layout, rows_of

BLOCK_BYTES = 32 << 20


class Piece(Struct):
    """One shard's part of a block. It is contiguous in the shard, and has a place for each tensor."""

    start: int  # in the shard's own bucket
    places: list[slice]  # in the block


class Block(Struct):
    """A range of a bucket's bytes."""

    bucket: int
    start: int
    size: int
    pieces: dict[int, Piece]  # by shard


def cut_into_blocks(layout: Layout, block_bytes: int = BLOCK_BYTES) -> list[Block]:
    blocks = []
    for number, shapes in enumerate(layout.buckets):
        total = layout.size(number) * layout.itemsize
        cut = [Block(number, at, min(block_bytes, total - at), {}) for at in range(0, total, block_bytes)]
        position, in_shard = 0, [0] * layout.shards
        for rows, *rest in shapes.values():
            for shard in range(layout.shards):
                end = position + len(rows_of(rows, shard, layout.shards)) * math.prod(rest) * layout.itemsize
                while position < end:
                    block = cut[position // block_bytes]
                    place = slice(position - block.start, min(end - block.start, block.size))
                    block.pieces.setdefault(shard, Piece(in_shard[shard], [])).places.append(place)
                    in_shard[shard] += place.stop - place.start
                    position = block.start + place.stop
        blocks += cut
    return blocks
