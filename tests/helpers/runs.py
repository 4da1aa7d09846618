"""Whole pipelines in one event loop, with no Ray: the real actors, wiring and driver."""

import asyncio
import json
import zlib
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

from asyncrl import RunError, Sampling, SingleTurn
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.actors.checkpointer import Checkpointer
from asyncrl.config.job import Job
from asyncrl.monitoring.progress import Progress
from asyncrl.pipelines import Pipeline, supervised
from asyncrl.pipelines.cluster.host import Host
from asyncrl.pipelines.cluster.placement import Hardware, place
from asyncrl.pipelines.record import make_record
from asyncrl.pipelines.runtime.plan import Plan
from asyncrl.pipelines.runtime.supervisor import Supervisor
from asyncrl.storage.audit import check_run
from asyncrl.storage.run_folder import RunFolder
from asyncrl.testing.fakes import ScriptedEngine, ScriptedTrainer
from asyncrl.testing.local_host import LocalActor


def rows(count):
    return [{"prompt": f"row {number}", "n": number} for number in range(count)]


async def varied(completion, row):
    return zlib.crc32(completion.encode()) / 2**32


def engine(**script):
    """The Generator's settings for a scripted engine."""
    return {"engine": partial(ScriptedEngine, **script)}


UNEVEN = engine(seconds=lambda prompt: 0.04 if int(prompt[4:]) % 7 == 2 else 0.001, chunks=4)


def nodes(
    data, *, env=None, model=None, step_seconds=0, generator=None, learner=None, transport="auto", **buffer
):
    """A pipeline that holds the four nodes, with every edge but those that groups take."""
    graph = Pipeline()
    sampling = {"engine": "transformers" if model else ScriptedEngine} | (generator or {})
    trainer = ({} if model else {"trainer": partial(ScriptedTrainer, seconds=step_seconds)}) | (learner or {})
    small = {
        "groups_per_step": 2,
        "group_size": 4,
        "max_staleness": 1,
        "sampling": Sampling(max_new_tokens=8),
    }
    source = graph.add(Generator(model or "scripted", env or SingleTurn(varied), **sampling))
    sink = graph.add(
        Buffer(rows(data) if isinstance(data, int) else data, **small | {"shuffle": False} | buffer)
    )
    graph.connect(sink.leases, source)
    graph.chain(
        sink,
        graph.add(Learner(model or "scripted", **trainer)),
        graph.add(Broadcaster(transport)),
        source.weights,
    )
    return graph, source, sink


def pipeline(data, *stages, **settings):
    graph, generator, buffer = nodes(data, **settings)
    graph.chain(generator, *map(graph.add, stages), buffer)
    return graph


def record_of(graph):
    """What `graph.run()` would write into run.json."""
    return make_record(supervised.complete(graph._graph), Job(None, 1, 0), {})


class Run(Progress, Host):
    seconds = 60  # after which it counts as hanging

    def __init__(
        self,
        graph,
        out,
        *,
        steps=None,
        epochs=None,
        seed=0,
        loggers=(),
        progress=None,
        record=None,
        left_out=None,
        placement=None,
        **limits,
    ):
        super().__init__(steps, quiet=True, loggers=loggers)
        self.progress = progress or self
        graph = supervised.complete(graph._graph)
        graph.check()
        self.folder = RunFolder(out)
        self.warnings, self.said = [], []
        placement = placement or place(graph.the(Generator), graph.the(Learner), 0, None, Hardware(cores=2))
        plan = Plan(
            graph,
            Job(steps, epochs, seed, **{"max_restarts": 0} | limits),
            placement,
            self.folder,
            left_out or {},
        )
        self.supervisor = Supervisor(plan, self, record or {"identity": {}}, self.progress)

    def spawn(self, spec):
        return LocalActor(spec.kind(*spec.arguments))

    def kill(self, actor):
        actor.die()

    def say(self, text):
        self.said.append(text)

    def warn(self, text):
        self.warnings.append(text)

    def __await__(self):
        return self.finish().__await__()

    async def finish(self):
        with self.folder.locked(), self.progress.watching():
            async with asyncio.timeout(self.seconds):
                await self.supervisor.run()
        audit(self.folder.path)
        return self

    async def reach(self, version):
        """Start the run, and give its task once the learner has come this far."""
        task = asyncio.create_task(self.finish())
        while not task.done() and not (self.actor_set and self.actor_set.leader._state.version >= version):  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        return task

    @property
    def actor_set(self):
        return getattr(self.supervisor, "actor_set", None)

    @property
    def metrics(self):
        return self.folder.read("metrics")

    @property
    def groups(self):
        return self.folder.read("groups")

    @property
    def outcomes(self):
        return Counter(line["outcome"] for line in self.groups)

    def rows(self, outcome):
        return sorted(line["row"] for line in self.groups if line["outcome"] == outcome)


class LongRun(Run):
    """For hours of simulated time."""

    seconds = 10_000


async def crash_at(run, version):
    import pytest  # not at the top: every Ray actor that is given `varied` imports this module

    async def begin_and_commit(*given, begin=Checkpointer.begin):
        await begin(*given)
        await given[0].finish()

    # So that it is certain which checkpoint is the last.
    with mock.patch.object(Checkpointer, "begin", begin_and_commit):
        task = await run.reach(version)
    for actor in run.actor_set.actors.values():
        actor.die()
    with pytest.raises(RunError, match="died"):
        await task
    await asyncio.sleep(0.1)  # unlike a process's, this one's threads outlive the kill


def read(out, log):
    return [json.loads(line) for line in Path(out, f"{log}.jsonl").read_text().splitlines()]


def audit(out):
    """The bound and exactly-once, from the files alone: by asyncrl's own check, and again without it."""
    check_run(out)
    metrics, groups = read(out, "metrics"), read(out, "groups")
    assert [line["step"] for line in metrics] == list(range(1, len(metrics) + 1))
    keys = [(line["source"], line["epoch"], line["row"]) for line in groups]
    assert len(set(keys)) == len(keys)
    assert len(keys) >= metrics[-1]["rows_leased"]
    trained = [line for line in groups if line["outcome"] == "trained"]
    assert Counter(line["step"] for line in trained) == {line["step"]: line["groups"] for line in metrics}
    for line in trained:
        bound = metrics[line["step"] - 1]["max_staleness"]
        for trajectory in line["trajectories"]:
            assert all(0 <= line["step"] - 1 - version <= bound for version, _ in trajectory["versions"])
