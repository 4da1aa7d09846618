"""Transfers over real sockets, between the ranks' servers and engines' copies in one process."""

import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, nullcontext
from functools import partial

import pytest
import torch
from msgspec import structs

from asyncrl import RunError
from asyncrl.actors.weight_receiver import WeightReceiver
from asyncrl.weights import Address, Sources, blocks, download, staging, tcp
from asyncrl.weights.download import TcpStream
from asyncrl.weights.snapshot import Snapshot, plan_layout
from asyncrl.weights.staging import CpuBuffer, Staging
from tests.helpers.snapshots import tensors_of

SHAPES = {"embedding": (301, 64), "norm": (64,), "experts": (3, 50, 64), "scale": (1,)}
LAYOUT = plan_layout(SHAPES, torch.float32, 50_000, shards=2)
BYTES = sum(LAYOUT.size(number) for number in range(len(LAYOUT.buckets))) * 4


def model(version):
    generator = torch.Generator().manual_seed(version)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


class Network:
    """Two ranks, and as many engines as are asked for."""

    def __init__(self, stack):
        self._stack, self._lock, self.sent = stack, threading.Lock(), Counter()
        self.threads = stack.enter_context(ThreadPoolExecutor(8))
        self.ranks = [self.serve(partial(self._open, shard)) for shard in range(2)]

    def serve(self, open_version):
        return self._stack.enter_context(closing(tcp.Server("127.0.0.1", open_version))).address

    def engine(self):
        copy = self._stack.enter_context(closing(Staging(CpuBuffer)))
        return copy, self.serve(copy.open)

    def receive(self, copy, version, *engines):
        stream = partial(TcpStream, version, Sources(self.ranks, list(engines)), lambda: copy.closed)
        received = tensors_of(copy.fill(version, LAYOUT, stream))
        torch.testing.assert_close(received, model(version), atol=0, rtol=0)

    def _open(self, shard, version):
        rows = {name: [*each.chunk(2), each[:0]][shard] for name, each in model(version).items()}
        snapshot = Snapshot(LAYOUT, rows.get, torch.device("cpu"), shard)

        def read(bucket, start, size):
            with self._lock:
                self.sent[version] += size
            return snapshot.bucket(bucket).data[start : start + size]

        return nullcontext(read)


@pytest.fixture
def network(monkeypatch):
    monkeypatch.setattr(staging, "cut_into_blocks", partial(blocks.cut_into_blocks, block_bytes=4096))
    monkeypatch.setattr(download, "RETRY_SECONDS", 0)
    with ExitStack() as stack:
        yield Network(stack)


def test_a_chain_of_engines_reads_each_version_from_the_learner_once(network):
    copies, addresses = zip(*(network.engine() for _ in range(5)), strict=True)
    for version in (1, 2):
        calls = [  # the last in the chain is told first
            network.threads.submit(network.receive, copies[n], version, *addresses[:n][-1:])
            for n in reversed(range(5))
        ]
        for call in calls:
            call.result()
    assert network.sent == {1: BYTES, 2: BYTES}


@pytest.mark.parametrize("fault", ["ends", "freezes"])
@pytest.mark.parametrize("blocks_given", [0, 1, 13])
def test_when_a_source_fails_only_the_missing_blocks_come_from_the_learner(
    network, monkeypatch, fault, blocks_given
):
    source, _ = network.engine()
    network.receive(source, 1)
    network.sent.clear()
    monkeypatch.setattr(tcp, "SILENCE_SECONDS", 0.5)
    turns, given, over = iter(range(blocks_given)), [], threading.Event()

    def read(bucket, start, size):
        if next(turns, None) is None:
            over.wait(None if fault == "freezes" else 0)
            raise LookupError
        given.append(size)
        return source._read(1, bucket, start, size)

    try:
        network.receive(network.engine()[0], 1, network.serve(lambda version: nullcontext(read)))
    finally:
        over.set()
    assert network.sent[1] == BYTES - sum(given)


def test_a_source_that_cannot_store_what_it_receives_lets_its_readers_go(network, monkeypatch):
    monkeypatch.setattr(staging, "STUCK_SECONDS", 0.1)
    over = threading.Event()

    class Hung(CpuBuffer):
        def write(self, *given):
            over.wait()
            super().write(*given)

    receiver = WeightReceiver([], 0)
    receiver._staging = source = Staging(Hung)
    hung = network.threads.submit(network.receive, source, 1)
    try:
        network.receive(network.engine()[0], 1, network.serve(source.open))
        assert [bool(receiver.why_frozen(0.2, 0.3)) for _ in range(2)] == [False, True]
    finally:
        over.set()
    hung.result()
    assert receiver.why_frozen(0.2, 0.3) is None


def test_a_source_that_has_moved_on_never_gives_its_newer_version(network):
    source, address = network.engine()
    network.receive(source, 2)
    network.receive(network.engine()[0], 1, address)
    assert network.sent[1] == BYTES


def test_a_reader_that_stands_still_does_not_keep_its_source_from_the_next_version(network, monkeypatch):
    monkeypatch.setattr(staging, "GRACE_SECONDS", 0.1)
    source, address = network.engine()
    network.receive(source, 1)
    with closing(tcp.Connection(address, 1)) as reader:
        reader.read(0, 0, [memoryview(bytearray(4096))])
        network.receive(source, 2)
        with pytest.raises(ConnectionError):
            reader.read(0, 4096, [memoryview(bytearray(4096))])


def test_weights_are_served_only_with_the_token(network):
    stranger = tcp.Connection(structs.replace(network.ranks[0], token=bytes(16)), 1)
    with closing(stranger), pytest.raises(ConnectionError):
        stranger.read(0, 0, [memoryview(bytearray(4))])
    assert not network.sent


def test_a_rank_that_cannot_be_reached_is_named_with_what_to_do(network):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        network.ranks[1] = Address(*closed.getsockname(), bytes(16))
        with pytest.raises(RunError, match=r"learner rank 1 at 127\.0\.0\.1:\d+ .*--transport object_store"):
            network.receive(network.engine()[0], 1)
