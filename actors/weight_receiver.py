"""The part of a generator that receives weights, and passes them on to other generators."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from asyncrl.actors.peers import LearnerPeer
from asyncrl.weights import Address, Layout, Sources, Spool, Weights
from asyncrl.weights.download import CallStream, Stream, TcpStream
from asyncrl.weights.staging import Buffer, CpuBuffer, Staging
from asyncrl.weights.tcp import Server


class WeightReceiver:
    def __init__(self, ranks: Sequence[LearnerPeer], gpus: int) -> None:
        """A version waits on the engine's `gpus` or, with 0, in CPU memory."""
        self._ranks = ranks
        self._staging = Staging(partial(_on_gpus, gpus) if gpus else CpuBuffer)
        self._server: Server | None = None
        self._stuck = 0.0  # seconds

    def serve(self, host: str) -> Address:
        self._server = self._server or Server(host, self._staging.open)
        return self._server.address

    async def receive(self, version: int, layout: Layout, sources: Sources | None) -> Weights:
        """Without `sources`, it reads from the ranks through Ray's object store."""
        if not layout.buckets:  # in supervised training, or from a fake trainer
            return Weights(version, layout, Spool(""))
        loop = asyncio.get_running_loop()

        def read(shard: int, bucket: int, start: int, size: int) -> memoryview:
            call = self._ranks[shard].read(version, bucket, start, size)
            return asyncio.run_coroutine_threadsafe(call, loop).result().data

        stream: Callable[[], Stream] = partial(CallStream, read)
        if sources:
            stream = partial(TcpStream, version, sources, lambda: self._staging.closed)
        return await asyncio.to_thread(self._staging.fill, version, layout, stream)

    def why_frozen(self, interval: float, limit: float) -> str | None:
        """Counts `interval` at most for each call, so that time in which the job is suspended is left out."""
        self._stuck = min(self._staging.stuck_seconds(), self._stuck + interval)
        return f"it has not stored the weights it received in {limit:g} s" if self._stuck > limit else None

    def drop(self, version: int) -> None:
        self._staging.drop(version)

    def close(self) -> None:
        self._staging.close()
        if self._server:
            self._server.close()


def _on_gpus(gpus: int, layout: Layout) -> Buffer:
    from asyncrl.weights.gpu_buffer import GpuBuffer  # it imports torch

    return GpuBuffer(layout, gpus)
