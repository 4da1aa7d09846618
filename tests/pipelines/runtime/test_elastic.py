"""Engines that come and go with their nodes. All durations are simulated."""

import asyncio
import random
import time

import pytest

from asyncrl import ConfigError, Evaluation, RunError
from asyncrl.actors import Generator, Map
from asyncrl.models.hub import ModelShape
from asyncrl.monitoring.progress import evaluation_line
from asyncrl.pipelines import launch
from asyncrl.pipelines.cluster.placement import Hardware, Placement
from asyncrl.pipelines.runtime import queue_depths
from asyncrl.report import write_report
from asyncrl.testing.fakes import ScriptedEngine
from asyncrl.testing.local_host import LocalActor
from tests.helpers.clock import spend, spend_in_thread
from tests.helpers.runs import LongRun, engine, pipeline, read, rows

pytestmark = pytest.mark.usefixtures("simulated_clock")


class PendingActor(LocalActor):
    """As on Ray, its calls wait until it has been given a node."""

    def __init__(self, actor):
        super().__init__(actor)
        self.node, self.settled = None, asyncio.Event()

    def __getattr__(self, name):
        if name.startswith("_"):
            return super().__getattr__(name)

        async def call(*arguments):
            await self.settled.wait()
            return await LocalActor.__getattr__(self, name)(*arguments)

        return call

    def die(self):
        super().die()
        self.settled.set()


class ClusterRun(LongRun):
    """Each node has one GPU. The learner takes one of them too if `learner_gpus` is 1."""

    def __init__(self, graph, out, nodes, *, starts_with=None, learner_gpus=0, why_turns=None, **limits):
        gpus = {"generator_gpus": 1, "learner_gpus": learner_gpus, "why_turns": why_turns}
        placement = Placement(engine="custom", generators=starts_with or len(nodes), token_budget=64, **gpus)
        super().__init__(graph, out, placement=placement, **limits)
        self.nodes, self.pending = dict.fromkeys(nodes), []

    def spawn(self, spec):
        if not spec.gpus:
            return super().spawn(spec)
        self.pending.append(actor := PendingActor(spec.kind(*spec.arguments)))
        asyncio.get_running_loop().call_soon(self.schedule)
        return actor

    def schedule(self):
        """The newest request goes first, since Ray promises no order."""
        self.pending = [actor for actor in self.pending if not actor.dead]
        for node, holder in self.nodes.items():
            if self.pending and (holder is None or holder.dead):
                self.nodes[node] = actor = self.pending.pop()
                actor.node = node
                actor.settled.set()

    def kill(self, actor):
        actor.die()
        asyncio.get_running_loop().call_soon(self.schedule)

    async def lost_node(self, actor):
        node = vars(actor).get("node")
        return None if node in self.nodes else node

    def add(self, *nodes):
        self.nodes |= dict.fromkeys(nodes)
        self.schedule()

    def lose(self, *nodes):
        for node in nodes:
            if holder := self.nodes.pop(node):
                holder.die()

    def node_of(self, generator):
        return self.actor_set.generators[generator].node

    async def until(self, condition):
        while not condition():
            await spend(0.25)

    async def step(self, version):
        await self.until(lambda: self.actor_set.leader._state.version >= version)

    @property
    def engines(self):
        """How many there were, each time that changed."""
        counts = [line["generators"] for line in self.metrics]
        return [count for count, before in zip(counts, [None, *counts], strict=False) if count != before]

    @property
    def saved(self):
        return [int(path.name[5:]) for path in sorted(self.folder.path.glob("checkpoints/*"))]


def graph(size=40, *stages, most=None, generator=None, **settings):
    generator = engine(seconds=lambda _: 4, chunks=2) | {"max_replicas": most} | (generator or {})
    return pipeline(size, *stages, generator=generator, **{"step_seconds": 2, "retries": 0} | settings)


@pytest.mark.parametrize("bound", [0, 2])
async def test_a_lost_node_costs_no_restart_and_its_engine_comes_back(tmp_path, bound):
    run = ClusterRun(graph(max_staleness=bound), tmp_path, "abc")
    task = await run.reach(2)
    run.lose("a", "b")
    await run.step(8)
    run.add("d", "e", "f")
    await task
    assert run.outcomes == {"trained": 40}
    assert run.engines == [3, 1, 3]
    assert [warning.partition(",")[0] for warning in sorted(run.warnings)] == [
        "the node a was lost",
        "the node b was lost",
    ]
    assert all(warning.endswith("the run has 1 of 3 engines") for warning in run.warnings)
    assert sum(text.endswith("has joined; the run has 3 of 3 engines") for text in run.said) == 1
    assert "Engines" in write_report([tmp_path]).read_text()


async def test_a_crash_on_a_live_node_still_counts(tmp_path):
    run = ClusterRun(graph(most=4), tmp_path, "ab")
    task = await run.reach(2)
    run.nodes["a"].die()
    with pytest.raises(RunError, match=r"generator\[\d\] died"):
        await task
    assert run.saved == [len(run.metrics)]


async def test_engines_join_up_to_the_maximum_and_share_the_leases(tmp_path):
    run = ClusterRun(graph(120, most=3, groups_per_step=6), tmp_path, "a")
    task = await run.reach(3)
    run.add(*"bcde")
    await task
    assert run.warnings == []
    assert run.engines == [1, 3]
    assert sum(holder is not None for holder in run.nodes.values()) == 3
    last = [line["generator"] for line in run.groups[-36:]]
    assert all(8 <= last.count(generator) <= 16 for generator in range(3))


async def test_engines_that_wait_for_their_first_weights_take_no_share(tmp_path):
    class SlowToCatchUp(ScriptedEngine):
        def __init__(self, settings):
            late = "b" in run.nodes
            super().__init__(settings, seconds=lambda _: 4, load_seconds=80 * late)

    settings = {"groups_per_step": 6, "max_staleness": 0, "generator": {"engine": SlowToCatchUp}}
    run = ClusterRun(graph(48, most=3, **settings), tmp_path, "a")
    task = await run.reach(2)
    run.add("b", "c")
    await task
    assert run.engines == [1, 3]
    assert max(line["seconds"] for line in run.metrics) == pytest.approx(6)


async def test_a_run_without_engines_waits_for_longer_than_a_stall(tmp_path):
    run = ClusterRun(graph(), tmp_path, "ab", stall_timeout=60)
    task = await run.reach(3)
    run.lose("a", "b")
    await spend(600)
    assert run.warnings[-1] == "the cluster has no GPU for an engine; waiting up to 900 s in all"
    run.add("c")
    await task
    assert run.outcomes == {"trained": 40}


@pytest.mark.parametrize("why_turns", [None, "as asked"])
async def test_a_run_without_engines_saves_and_ends_in_time(tmp_path, why_turns):
    run = ClusterRun(graph(), tmp_path, "a", why_turns=why_turns, node_timeout=100)
    task = await run.reach(3)
    run.lose("a")
    began = time.monotonic()
    with pytest.raises(
        RunError, match=r"^the cluster has had no GPU for an engine for 100 s; .*--node-timeout$"
    ):
        await task
    assert 100 <= time.monotonic() - began < 105
    assert run.saved == [len(run.metrics)]
    assert (await ClusterRun(graph(), tmp_path, "b")).outcomes == {"trained": 40}


@pytest.mark.parametrize("why_turns", [None, "as asked"])
async def test_a_stop_does_not_wait_for_pending_engines(tmp_path, why_turns):
    run = ClusterRun(graph(most=3), tmp_path, "a", why_turns=why_turns)
    task = await run.reach(3)
    run.lose("a")
    await spend(50)
    run.supervisor.stop.set()
    began = time.monotonic()
    await task
    assert time.monotonic() - began < 5
    assert run.saved == [len(run.metrics)]
    assert all(actor.dead for actor in run.pending)


async def test_a_stop_ends_the_wait_for_a_first_engine(tmp_path):
    run = ClusterRun(graph(), tmp_path, "", starts_with=2)
    with run.folder.locked():
        task = asyncio.create_task(run.supervisor.run())
        await spend(50)
        run.supervisor.stop.set()
        await asyncio.wait_for(task, 1)
    assert "no GPU for an engine" in run.warnings[0]


class SlowToStart(ScriptedEngine):
    def __init__(self, settings):
        super().__init__(settings, seconds=lambda _: 4)
        spend_in_thread(40)


async def test_a_node_may_be_lost_while_its_engine_loads(tmp_path):
    run = ClusterRun(graph(80, generator={"engine": SlowToStart}), tmp_path, "abc")
    task = await run.reach(0)
    await spend(20)
    run.lose("b")
    await run.step(1)
    run.add("d")
    await spend(20)
    run.lose("d")
    await task
    assert [warning.partition(" with")[0] for warning in run.warnings] == [
        "the node b was lost,",
        "starting",
        "the node d was lost,",
    ]
    assert run.engines == [2]
    assert run.outcomes == {"trained": 80}


async def test_a_restart_goes_on_with_the_engines_that_have_nodes(tmp_path):
    run = ClusterRun(graph(learner={"checkpoint_every": 2}), tmp_path, "abc", max_restarts=1)
    task = await run.reach(5)
    run.lose("a", "b")
    await spend(1)
    run.actor_set.buffer.die()
    await task
    assert run.warnings[-1].startswith("starting with 1 of 3 engines")
    assert run.outcomes == {"trained": 40}


async def test_a_learner_that_has_lost_its_node_gets_a_gpu_before_any_engine(tmp_path):
    settings = {"starts_with": 2, "learner_gpus": 1, "max_restarts": 1}
    run = ClusterRun(graph(most=4, learner={"checkpoint_every": 2}), tmp_path, "abc", **settings)
    task = await run.reach(5)
    run.lose(run.actor_set.leader.node)
    await task
    assert run.engines == [2, 1]
    assert run.outcomes == {"trained": 40}


async def test_a_learner_without_a_gpu_is_named(tmp_path):
    run = ClusterRun(graph(), tmp_path, "", starts_with=1, learner_gpus=1, node_timeout=100)
    with pytest.raises(RunError, match="no GPU for learner for 100 s"):
        await run


async def test_engines_that_keep_taking_their_nodes_down_end_in_a_stall(tmp_path):
    class Fatal(ScriptedEngine):
        async def sample(self, request):
            await spend(20)
            [node] = run.nodes
            run.lose(node)
            run.add(node + 1)
            await asyncio.Future()

    run = ClusterRun(graph(generator={"engine": Fatal}, group_size=2), tmp_path, [1], stall_timeout=200)
    with pytest.raises(RunError, match="nothing has moved for 200 s"):
        await run


async def lose_the_evaluating_node(out, *, after, size=40, every=8):
    held_out = Evaluation(rows(12), every=every)
    run = ClusterRun(graph(size, evaluations=[held_out], max_staleness=2), out, "ab")
    task = await run.reach(every)
    evaluator = run.actor_set.buffer._scheduler.evaluator
    await run.until(lambda: evaluator.runs)
    await run.step(every + after)
    [pinned] = evaluator.pins.generators
    run.lose(run.node_of(pinned))
    return run, task


def evaluated(run):
    return [(line["version"], line["rows"]) for line in read(run.folder.path, "evals")]


async def test_an_evaluation_moves_to_an_engine_that_still_holds_its_version(tmp_path):
    run, task = await lose_the_evaluating_node(tmp_path, after=0)
    await task
    assert evaluated(run) == [(0, 12), (8, 12), (16, 12), (20, 12)]


async def test_an_evaluation_waits_for_the_next_engine_while_training_goes_on(tmp_path):
    run, task = await lose_the_evaluating_node(tmp_path, after=2, size=96, every=25)
    await spend(35)
    assert 30 < len(run.metrics) < 48
    run.add("c")
    await task
    assert evaluated(run) == [(0, 12), (25, 12), (48, 12)]


@pytest.mark.parametrize(("size", "later"), [(40, [(16, 12), (20, 12)]), (24, [(12, 12)])])
async def test_an_evaluation_that_no_engine_can_finish_holds_up_nothing(tmp_path, size, later):
    run, task = await lose_the_evaluating_node(tmp_path, after=2, size=size)
    await task
    assert evaluated(run) == [(0, 12), (8, 0), *later]
    assert "since its engine was lost" in evaluation_line(read(tmp_path, "evals")[1])
    assert run.outcomes == {"trained": size}


async def relay(group):
    await spend(1)
    return group


@pytest.mark.parametrize("seed", range(6))
async def test_random_arrivals_and_losses_cost_no_row(tmp_path, seed):
    rng = random.Random(seed)
    settings = {"max_staleness": rng.choice([0, 1, 3]), "evaluations": [Evaluation(rows(6), every=5)]}
    run = ClusterRun(graph(40, Map(relay), most=4, **settings), tmp_path, [1, 2], max_restarts=1000)
    task, node = await run.reach(0), 2
    while not task.done():
        await spend(rng.expovariate(1 / 8))
        if rng.random() < 0.15 and run.actor_set.buffer._open:
            run.actor_set.actors["relay"].die()
        elif run.nodes and rng.random() < 0.55:
            run.lose(rng.choice(list(run.nodes)))
        else:
            run.add(node := node + 1)
    await task
    assert len(run.engines) > 2
    assert run.outcomes == {"trained": 40}
    assert [version for version, _ in evaluated(run)] == [0, 5, 10, 15, 20]
    assert evaluated(run)[-1] == (20, 6)


async def test_the_live_view_counts_only_the_engines_that_work(tmp_path):
    run, shown = ClusterRun(graph(most=4), tmp_path, "abc"), []
    task = await run.reach(1)
    poll = asyncio.create_task(queue_depths.poll(run.actor_set, shown.append))
    await spend(2)
    run.lose("a")
    await spend(3)
    poll.cancel()
    assert [frame["buffer"]["behind"][1] for frame in (shown[0], shown[-1])] == [3, 2]
    assert shown[0]["generator"]["outbox"][1] * 2 == shown[-1]["generator"]["outbox"][1] * 3
    await task


def test_the_maximum_bounds_the_start_too(tmp_path, monkeypatch):
    def started(gpus, most):
        monkeypatch.setattr(launch.ray_cluster, "survey", lambda: Hardware(8, gpus, 80 << 30))
        run = ClusterRun(graph(), tmp_path, "a")
        own = pipeline(8, generator={"max_replicas": most}, learner={"ranks": 1})._graph
        placement = launch._wait_for_placement(own, ModelShape(2, 64, 128, 32, 320, 10**5), 0, run)
        return placement.generators, any("has no effect" in warning for warning in run.warnings)

    with pytest.raises(ConfigError, match="starts with 3 generators, and may have at most 2"):
        Generator("m", replicas=3, max_replicas=2)
    assert [started(7, 4), started(7, 8)] == [(4, False), (6, False)]
    assert [started(1, 2), started(1, 8)] == [(2, False), (3, True)]


@pytest.mark.parametrize(("most", "idle"), [(None, ["5"]), (4, ["3"]), (12, [])])
def test_gpus_that_further_engines_will_take_are_not_called_idle(tmp_path, monkeypatch, most, idle):
    asked = graph(most=most, generator={"replicas": 2}, learner={"ranks": 1})
    run = ClusterRun(asked, tmp_path, "a")
    monkeypatch.setattr(launch.ray_cluster, "survey", lambda: Hardware(8, 8, 80 << 30))
    launch._wait_for_placement(asked._graph, ModelShape(2, 64, 128, 32, 320, 10**5), 0, run)
    assert [warning.partition(" of Ray's 8 GPUs will be idle")[0] for warning in run.warnings] == idle
