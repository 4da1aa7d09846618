"""A real FSDP trainer in this process, and batches for it."""

import multiprocessing
import socket
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import closing

from asyncrl import Advantage
from asyncrl.actors import Learner
from asyncrl.advantages import group_relative
from asyncrl.losses import ppo, with_kl
from asyncrl.training import Rendezvous, TrainerSettings
from asyncrl.training.batching import prepare
from asyncrl.training.fsdp import FsdpTrainer
from asyncrl.training.packing import pack_for_ranks
from tests.helpers.batches import make_agent_group, make_group

WITH_KL = with_kl(ppo(), 0.1)  # so that the trainer keeps a reference model
BATCHES = {
    "uneven": [
        make_group([1, 2, 30, 60], [0, 1, 0.5, 0], temperature=0.7),
        make_group([4, 4], [1, 1], seed=1),
    ],
    "odd count": [make_group([90, 90, 90], [0, 1, 0], seed=2), make_group([1, 2], [1, 0], seed=3)],
    "agent": [make_agent_group()],
    "one pack": [make_group([3, 4], [0, 1])],
}


def new_rendezvous():
    listener = socket.create_server(("127.0.0.1", 0))
    return Rendezvous("127.0.0.1", listener.getsockname()[1], listener.detach())


def trainer_for(model, **settings):
    """`settings` are the Learner's, and those that placement would resolve."""
    resolved = {name: settings.pop(name) for name in TrainerSettings.__struct_fields__ if name in settings}
    spec = Learner(model, **{"dtype": "float32"} | settings)
    return closing(FsdpTrainer(TrainerSettings(spec=spec, **{"rendezvous": new_rendezvous()} | resolved)))


def packs_for(batch, budget=1000, rank=0, ranks=1):
    return pack_for_ranks(prepare(BATCHES[batch], Advantage(group_relative), ppo()), budget, ranks)[rank]


def on_ranks(ranks, function, *arguments):
    """Calls function(rank, places, *arguments) in a process for each rank. `places` yields rendezvous."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(ranks, context) as pool:
        ports = [manager.Queue() for _ in range(ranks)]
        calls = [pool.submit(_on_rank, rank, ports, function, *arguments) for rank in range(ranks)]
        for call in as_completed(calls):
            if error := call.exception():  # the others would wait for it
                for process in pool._processes.values():
                    process.kill()
                raise error
        return [call.result() for call in calls]


def _on_rank(rank, ports, function, *arguments):
    def places():
        while True:
            if rank == 0:
                place = new_rendezvous()
                for queue in ports[1:]:
                    queue.put(place.port)
                yield place
            else:
                yield Rendezvous("127.0.0.1", ports[rank].get())

    return function(rank, places(), *arguments)
