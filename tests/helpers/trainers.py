"""A real FSDP trainer in this process, and batches for it."""

import socket
from contextlib import closing

from asyncrl import Advantage
from asyncrl.actors import Learner
from asyncrl.advantages import group_relative
from asyncrl.losses import ppo, with_kl
from asyncrl.training import Rendezvous, TrainerSettings
from asyncrl.training.batching import prepare
from asyncrl.training.fsdp import FsdpTrainer
from asyncrl.training.packing import pack_for_ranks
from tests.helpers.batches import make_group

WITH_KL = with_kl(ppo(), 0.1)  # so that the trainer keeps a reference model
BATCHES = {
    "uneven": [
        make_group([1, 2, 30, 60], [0, 1, 0.5, 0], temperature=0.7),
        make_group([4, 4], [1, 1], seed=1),
    ],
    "odd count": [make_group([90, 90, 90], [0, 1, 0], seed=2), make_group([1, 2], [1, 0], seed=3)],
    "one pack": [make_group([3, 4], [0, 1])],
}


def new_rendezvous():
    listener = socket.create_server(("127.0.0.1", 0))
    return Rendezvous("127.0.0.1", listener.getsockname()[1], listener.detach())


def shared_rendezvous(rank, ports):
    while True:
        if rank == 0:
            ports.put((place := new_rendezvous()).port)
        else:
            place = Rendezvous("127.0.0.1", ports.get())
        yield place


def trainer_for(model, **settings):
    """`settings` are the Learner's, and those that placement would resolve."""
    resolved = {name: settings.pop(name) for name in TrainerSettings.__struct_fields__ if name in settings}
    spec = Learner(model, **{"dtype": "float32"} | settings)
    return closing(FsdpTrainer(TrainerSettings(spec=spec, **{"rendezvous": new_rendezvous()} | resolved)))


def packs_for(batch, budget=1000, rank=0, ranks=1):
    return pack_for_ranks(prepare(BATCHES[batch], Advantage(group_relative), ppo()), budget, ranks)[rank]
