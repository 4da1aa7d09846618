"""The learner alone, on the workload's batches with random tokens in place of a model's."""

import asyncio
import random
import socket
import time
from typing import Any
from unittest import mock

import device_time
import torch
import workload
from workload import QUESTION_TOKENS, Workload

from asyncrl import Group, Lease, Policy
from asyncrl.actors import Learner
from asyncrl.engines import Request, Sample
from asyncrl.models.chat import Chat, load_tokenizer
from asyncrl.training import Rendezvous, TrainerSettings, prefix_tree
from asyncrl.training.fsdp import FsdpTrainer
from asyncrl.training.step import count_forward_tokens, split_batch, train_share
from asyncrl.wire import Batch, GroupResult

GPU = torch.cuda.is_available()


class _RandomEngine:
    context_length, version = 1 << 20, 0

    def __init__(self, work: Workload) -> None:
        tokenizer = load_tokenizer(work.model, {})
        self.chat, self.vocab_size, self._work = Chat(tokenizer), len(tokenizer), work

    async def sample(self, request: Request) -> Sample:
        rng, length = random.Random(request.seed), request.sampling.max_new_tokens
        if self._work.kind == "questions":
            length = min(length, rng.randint(QUESTION_TOKENS // 4, QUESTION_TOKENS * 7 // 4))
        tokens = rng.choices(range(100, self.vocab_size), k=length)
        return Sample(tokens, [-12.0] * length, ((0, length),), "length")


def run(work: Workload, settings: dict[str, Any]) -> dict[str, Any]:
    spec = Learner(work.model, **{"token_budget": 14336 if GPU else 1024} | settings.get("learner", {}))
    listener = socket.create_server(("127.0.0.1", 0))
    place = Rendezvous("127.0.0.1", listener.getsockname()[1], listener.detach())
    resolved: Any = {"gpu": GPU, "threads": None if GPU else 1, "token_budget": spec.token_budget}
    trainer = FsdpTrainer(TrainerSettings(spec=spec, rendezvous=place, **resolved))
    with mock.patch.object(workload, "TOOL_SECONDS", 0):
        whole = asyncio.run(_batch(work))

    def step(batch: Batch = whole) -> dict[str, float]:
        began = time.monotonic()
        [share], _ = split_batch(spec, batch, trainer.path)
        packed = time.monotonic()
        [(totals, _)] = train_share(spec, trainer, share, work.lr)
        trainer.snapshot()
        seconds = time.monotonic() - began
        sizes = {"tokens": totals.tokens, "forward_tokens": count_forward_tokens([share], trainer.path)}
        return {"tokens_per_second": totals.tokens / seconds, "packing_seconds": packed - began, **sizes}

    step()
    figures: dict[str, Any] = step()
    device_time.start()
    step()
    figures |= device_time.summary(device_time.stop(), figures["tokens"])
    if work.kind == "agent":
        with mock.patch.object(
            prefix_tree, "sort_by_prefix", _only_first_prompts(prefix_tree.sort_by_prefix)
        ):
            step(Batch(1, 0, whole.results[:2]))  # to warm up
            figures["without_trees"] = step()
    figures["learner_peak_gib"] = (trainer.peak_memory() or 0) / 2**30
    trainer.close()
    return figures


def _only_first_prompts(sort: Any) -> Any:
    """Without trees, sequences share only a prompt that is the same in whole: that of the first turn."""

    def limited(sequences: Any, limits: Any) -> Any:
        first_turn = min(map(len, sequences)) + workload.TOOL_WORDS
        order = sorted(range(len(sequences)), key=lambda n: len(sequences[n]) >= first_turn)
        count = sum(len(each) < first_turn for each in sequences)
        inner, shared = sort([sequences[n] for n in order[:count]], [limits[n] for n in order[:count]])
        return [order[n] for n in inner] + order[count:], shared + [0] * (len(order) - count)

    return limited


async def _batch(work: Workload) -> Batch:
    engine: Any = _RandomEngine(work)
    env, results = work.env(), []
    for number, row in enumerate(work.rows(1)):
        trajectories = []
        for member in range(work.group_size):
            policy = Policy(engine, work.sampling, number * work.group_size + member)
            score = await getattr(env, "rollout", env)(row, policy)
            trajectories.append(policy.trajectory().scored(score))
        common: Any = {"source": "", "epoch": 0, "group_size": work.group_size, "sampling": work.sampling}
        lease = Lease(id=number, index=number, row=row, seed=number, **common)
        results.append(GroupResult(lease, "finished").holding(Group(lease, tuple(trajectories))))
    return Batch(1, 0, results)
