"""Which generators the buffer wakes. All durations are simulated."""

import pytest

from asyncrl import Evaluation, SingleTurn
from asyncrl.actors.buffer import BufferActor
from asyncrl.scheduling.scheduler import Scheduler
from tests.helpers.runs import LongRun, engine, pipeline, rows, varied

pytestmark = pytest.mark.usefixtures("simulated_clock")


def uneven(generators):
    return engine(seconds=lambda prompt: 1 + int(prompt[4:]) ** 2 % 97 / 10.1) | {"replicas": generators}


@pytest.mark.parametrize("on_stale", ["wait", "drop"])
async def test_no_lease_would_be_granted_sooner_if_every_generator_were_woken(
    tmp_path, monkeypatch, on_stale
):
    async def reward(completion, row):
        return await varied(completion, row) if row["n"] % 5 else 1 / (row["n"] % 10)  # flat, or it raises

    async def leases(out):
        settings = {"filter_flat": True, "on_stale": on_stale, "evaluations": [Evaluation(rows(5), every=4)]}
        graph = pipeline(
            60, env=SingleTurn(reward), generator=uneven(3), groups_per_step=4, step_seconds=3, **settings
        )
        run = await LongRun(graph, tmp_path / out)
        assert {"trained", "filtered", "failed"} <= set(run.outcomes)
        return [(line["row"], line["outcome"], line.get("leased_at")) for line in run.groups]

    woken_as_needed, wake = await leases("some"), BufferActor._wake
    monkeypatch.setattr(BufferActor, "_wake", lambda self, generators=None: wake(self))
    assert woken_as_needed == await leases("all")


async def test_the_tries_for_each_lease_do_not_grow_with_the_generators(tmp_path, monkeypatch):
    grant, tries = Scheduler.grant, []
    monkeypatch.setattr(Scheduler, "grant", lambda *arguments: tries.append(1) or grant(*arguments))
    run = await LongRun(pipeline(192, generator=uneven(32), groups_per_step=32, group_size=2), tmp_path)
    assert run.outcomes == {"trained": 192}
    assert len({line["generator"] for line in run.groups}) == 32
    assert len(tries) < 8 * 192
