"""Puts the ranks' snapshots together as an engine does."""

from contextlib import closing

import torch

from asyncrl.weights.download import CallStream
from asyncrl.weights.receive import receive
from asyncrl.weights.staging import CpuBuffer, Staging


def as_bytes(snapshot):
    """A snapshot in a form that another process can be sent."""
    return snapshot.layout, [snapshot.bucket(n).tobytes() for n in range(len(snapshot.layout.buckets))]


def tensors_of(weights):
    return {name: tensor.clone() for name, tensor in receive(weights, torch.device("cpu"))}


def assemble(shards):
    def read(shard, bucket, start, size):
        return memoryview(shards[shard][1][bucket])[start : start + size]

    with closing(Staging(CpuBuffer)) as staging:
        return tensors_of(staging.fill(1, shards[0][0], lambda: CallStream(read)))
