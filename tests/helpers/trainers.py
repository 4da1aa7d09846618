"""A real FSDP trainer in this process, and batches for it."""

import socket
from contextlib import closing

from asyncrl import Advantage
from asyncrl.advantages import group_relative
from asyncrl.losses import ppo
from asyncrl.training import Rendezvous, TrainerSettings
from asyncrl.training.batching import prepare
from asyncrl.training.fsdp import FsdpTrainer
from asyncrl.training.packing import pack_for_ranks
from tests.helpers.batches import make_group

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


def trainer_for(model, **settings):
    settings = {"rendezvous": new_rendezvous(), "dtype": "float32"} | settings
    return closing(FsdpTrainer(TrainerSettings(model=model, **settings)))


def packs_for(batch, budget=1000, rank=0, ranks=1):
    return pack_for_ranks(prepare(BATCHES[batch], Advantage(group_relative), ppo()), budget, ranks)[rank]
