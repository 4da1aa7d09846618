"""Whole pipelines in one event loop, with no Ray: the real actors, wiring and driver."""

import asyncio
import json
import zlib
from collections import Counter
from functools import partial
from pathlib import Path

from asyncrl import Sampling, SingleTurn
from asyncrl.actors import Broadcaster, Buffer, Generator, Learner
from asyncrl.pipelines import Pipeline
from asyncrl.pipelines.cast import Job, assemble
from asyncrl.pipelines.driver import Driver
from asyncrl.pipelines.placement import Hardware, place
from asyncrl.runfolder import RunFolder
from asyncrl.scripted import ScriptedEngine, ScriptedTrainer


def rows(count):
    return [{"prompt": f"row {number}", "n": number} for number in range(count)]


async def varied(completion, row):
    return zlib.crc32(completion.encode()) / 2**32


def nodes(
    data, *, env=None, model=None, step_seconds=0, generator=None, learner=None, transport="auto", **buffer
):
    """A pipeline that holds the four nodes, with every edge but those that groups take."""
    graph = Pipeline()
    sampler = {"engine": "transformers" if model else ScriptedEngine} | (generator or {})
    trainer = ({} if model else {"trainer": partial(ScriptedTrainer, seconds=step_seconds)}) | (learner or {})
    small = {
        "groups_per_step": 2,
        "group_size": 4,
        "max_staleness": 1,
        "sampling": Sampling(max_new_tokens=8),
    }
    source = graph.add(Generator(model or "scripted", env or SingleTurn(varied), **sampler))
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


class Run:
    def __init__(self, graph, out, *, steps=None, epochs=None, seed=0):
        graph = graph._graph
        graph.check()
        self.folder = RunFolder(out)
        self.warnings = []
        placement = place(graph.the(Generator), graph.the(Learner), 0, None, Hardware(cores=2))
        job = Job(steps, epochs or (None if steps else 1), seed)
        self.cast = assemble(graph, job, placement, self.folder, lambda role: role.kind(*role.arguments))

    def __await__(self):
        return self.finish().__await__()

    async def finish(self):
        async with asyncio.timeout(120):
            await Driver(self.cast).drive(lambda: self.folder.create({}), self._hear)
        audit(self.folder.path)
        return self

    def _hear(self, news):
        if news[0] == "warning":
            self.warnings.append(news[1])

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


def read(out, log):
    return [json.loads(line) for line in Path(out, f"{log}.jsonl").read_text().splitlines()]


def audit(out):
    """The bound and exactly-once, from the files alone."""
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
