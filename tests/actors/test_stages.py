import asyncio
import threading
from collections import Counter
from functools import partial

import numpy as np
import pytest
from msgspec.structs import replace

from asyncrl import SingleTurn
from asyncrl.actors import Filter, Map
from asyncrl.actors.stage import StageActor
from asyncrl.testing.fakes import ScriptedTrainer
from tests.helpers.runs import Run, nodes, pipeline


def give(reward):
    return lambda group: group.scored([reward] * len(group.trajectories))


async def test_each_group_takes_exactly_one_path(tmp_path):
    seen = Counter()

    def mark(reward, group):
        seen[group.row["n"]] += 1
        return give(reward)(group)

    graph, generator, buffer = nodes(30, env=SingleTurn())
    rest, even, third = (graph.add(Map(partial(mark, reward), replicas=2)) for reward in (0, 2, 3))
    graph.connect(generator, rest)
    graph.connect(generator, even, when=lambda group: group.row["n"] % 2 == 0)
    graph.connect(generator, third, when=lambda group: group.row["n"] % 3 == 0)
    for stage in (rest, even, third):
        graph.connect(stage, buffer)
    run = await Run(graph, tmp_path)
    assert seen == dict.fromkeys(range(30), 1)
    rewards = {line["row"]: line["trajectories"][0]["reward"] for line in run.groups}
    assert rewards == {n: 2 if n % 2 == 0 else 3 if n % 3 == 0 else 0 for n in range(30)}


async def test_a_condition_that_raises_fails_its_group(tmp_path):
    graph, generator, buffer = nodes(4)
    graph.connect(generator, buffer, when=lambda group: 1 / group.row["n"] > 0)
    graph.connect(generator, buffer)
    run = await Run(graph, tmp_path)
    assert run.rows("failed") == [0]


async def test_a_class_is_built_once_in_each_replica_and_concurrency_is_kept(tmp_path):
    judges = []

    class Judge:
        def __init__(self, reward):
            self.reward, self.busy, self.peak = reward, 0, 0
            judges.append(self)

        async def __call__(self, group):
            self.busy += 1
            self.peak = max(self.peak, self.busy)
            await asyncio.sleep(0.01)
            self.busy -= 1
            return group.scored([{"style": self.reward, "truth": 1}] * 4)

    stage = Map(partial(Judge, 0.5), concurrency=3, replicas=2)
    run = await Run(pipeline(40, stage, groups_per_step=20), tmp_path)
    assert [judge.peak for judge in judges] == [3, 3]
    assert run.metrics[0]["reward_mean"] == 1.5
    assert run.metrics[0]["reward/style"] == 0.5


async def test_retries_are_made_and_then_the_row_is_settled(tmp_path):
    calls = Counter()

    def flaky(group):
        calls[group.row["n"]] += 1
        if group.row["n"] == 0 or calls[group.row["n"]] < 3:
            raise ConnectionError("502")
        return group

    run = await Run(pipeline(3, Map(flaky, retries=2), retries=0), tmp_path)
    assert calls == {0: 3, 1: 3, 2: 3}
    [failed] = [line for line in run.groups if line["outcome"] == "failed"]
    assert "in the stage flaky" in failed["reason"]
    assert "ConnectionError: 502" in failed["reason"]


async def test_the_rate_limit_is_shared_by_the_replicas(tmp_path):
    times = []

    async def call(group):
        times.append(asyncio.get_running_loop().time())
        return group

    await Run(pipeline(10, Map(call, rate_limit=4, replicas=2), groups_per_step=10), tmp_path)
    assert all(later - earlier > 0.95 for earlier, later in zip(times, times[4:], strict=False))
    assert len(times) == 10


async def hangs(group):
    await asyncio.Future()


async def is_cancelled(group):
    raise asyncio.CancelledError


def retyped(**changes):
    return lambda group: replace(group, trajectories=tuple(replace(t, **changes) for t in group.trajectories))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (hangs, "timed out"),
        (is_cancelled, "cancelled"),
        (lambda group: 1.0, "returns a Group or None, not a float"),
        (lambda group: group.scored([1.0]), "1 rewards for 4"),
        (give(float("nan")), "finite number"),
        (give("1"), "finite number"),
        (give(None), "0 of 4 episodes have a valid reward"),
        (retyped(reward=float("inf")), "0 of 4 episodes have a valid reward"),
        (retyped(reward="good"), "malformed"),
        (retyped(info={"lock": threading.Lock()}), "cannot carry a lock"),
    ],
)
async def test_a_stage_that_misbehaves_costs_one_row(tmp_path, fault, reason):
    stage = Map(lambda group: fault(group) if group.row["n"] == 1 else group, timeout=0.5)
    run = await Run(pipeline(5, stage, retries=0), tmp_path)
    assert run.outcomes == {"trained": 4, "failed": 1}
    assert reason in next(line["reason"] for line in run.groups if line["row"] == 1)


async def test_rows_info_and_extras_arrive_unchanged(tmp_path):
    row = {"prompt": "p", "big": 2**80, "pair": (1, 2), "code": "007"}
    seen = []

    async def rollout(row, policy):
        await policy.chat(row["prompt"])
        policy.info.update(turns=np.int64(1), log=["a"])
        return np.float32(policy.trajectory().sequences[0].tokens[-1])

    def teach(group):
        seen.append((group.row, group.trajectories[0].info))
        taught = [
            replace(t, sequences=(t.sequences[0].with_extras(hint=range(9)),)) for t in group.trajectories
        ]
        return replace(group, trajectories=tuple(taught))

    class Spy(ScriptedTrainer):
        def forward_backward(self, packs, loss):
            seen.append(packs[0].extras["hint"].tolist())
            return super().forward_backward(packs, loss)

    graph = pipeline([row], Filter(lambda group: True), Map(teach), env=rollout, learner={"trainer": Spy})
    run = await Run(graph, tmp_path)
    assert seen == [(row, {"turns": 1, "log": ["a"]}), list(range(1, 9)) * 4]
    assert run.metrics[0]["info/turns"] == 1


async def test_a_full_stage_pushes_back():
    stage = StageActor(Map(hangs, concurrency=2))
    put = asyncio.create_task(stage.put([object()] * 3))
    await asyncio.wait([put], timeout=0.05)
    assert not put.done()
    await stage._inbox.take(1)
    await put
