"""Actors that cut a small model into many parts, and generators that die or freeze during a transfer."""

import itertools
import os
import signal
import threading
from contextlib import contextmanager, suppress
from functools import partial
from unittest import mock

import psutil

from asyncrl.actors.generator import GeneratorActor
from asyncrl.actors.learner import LearnerActor
from asyncrl.pipelines.runtime import actor_set
from asyncrl.weights import blocks, download, staging

BLOCKS = 24  # or a few more, in a version of any size
KILLS = ("at the first block", "half way", "as it passes blocks on", "at the last block", "as it loads")
FREEZE = "frozen half way"
_ONE_FAULT = threading.Lock()


def _cut(layout):
    size = sum(layout.size(number) for number in range(len(layout.buckets))) * layout.itemsize
    return blocks.cut_into_blocks(layout, -(-size // BLOCKS))


def _send(number):
    for process in [*psutil.Process().children(recursive=True), psutil.Process()]:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Victim(GeneratorActor):
    """Each file in `orders` is for the first generator to reach the moment that it names."""

    orders = None

    async def fetch_and_load(self, version, layout, sources, keep):
        fetch, serve, fetched = download.TcpStream.fetch, staging.Staging._read, itertools.count()
        moments = {
            0: KILLS[0],
            BLOCKS // 2: KILLS[1],
            BLOCKS // 2 + 1: FREEZE,
            len(_cut(layout)) - 1: KILLS[3],
        }

        def fetching(*given):
            self._reach(moments.get(next(fetched)))
            return fetch(*given)

        def serving(copy, version, bucket, start, size):
            self._reach(KILLS[2] if start else None)
            return serve(copy, version, bucket, start, size)

        staging.cut_into_blocks = _cut
        self._receiver._staging._read = partial(serving, self._receiver._staging)
        with mock.patch.object(download.TcpStream, "fetch", fetching):
            await super().fetch_and_load(version, layout, sources, keep)

    async def load(self, weights):
        self._reach(KILLS[4])
        await super().load(weights)

    def _reach(self, moment):
        with _ONE_FAULT, suppress(FileNotFoundError):
            (self.orders / str(moment)).unlink()
            self.orders = self.orders / "taken"
            engines = [each for each in psutil.Process().children() if "EngineCor" in each.name()]
            if moment == KILLS[4] and engines:  # the generator must then notice by itself
                os.kill(engines[0].pid, signal.SIGKILL)
            else:
                _send(signal.SIGSTOP if moment == FREEZE else signal.SIGKILL)


@contextmanager
def victims(orders):
    orders.mkdir()
    with mock.patch.object(
        actor_set, "GeneratorActor", type("GeneratorActor", (Victim,), {"orders": orders})
    ):
        yield


class _SmallBuckets(LearnerActor):
    async def start(self, peers):
        from asyncrl.training import fsdp

        fsdp.plan_layout = partial(fsdp.plan_layout, bucket_bytes=20_000)
        return await super().start(peers)


def small_buckets():
    return mock.patch.object(actor_set, "LearnerActor", _SmallBuckets)
