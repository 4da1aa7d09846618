"""Mixed sources and iterators."""

import itertools
import threading
from collections import Counter

import datasets
import msgspec
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl import ConfigError, RunError, SingleTurn, Source
from asyncrl.scheduling.row_sampler import RowSampler, SourceRows
from asyncrl.scheduling.state import SchedulerState
from tests.helpers.runs import UNEVEN, Run, crash_at, pipeline, rows, varied


def endless():
    return ({"prompt": f"row {number}", "n": number} for number in itertools.count())


def sources(sizes, weights):
    return [
        SourceRows(str(n), range(size), weight)
        for n, (size, weight) in enumerate(zip(sizes, weights, strict=False))
    ]


SIZES = st.lists(st.integers(1, 12), min_size=1, max_size=3)


@given(SIZES, st.integers(1, 3))
def test_without_weights_an_epoch_has_every_row_once(sizes, epochs):
    order = list(RowSampler(sources(sizes, [None] * 3), epochs, seed=0))
    expected = [
        (e, row, str(n)) for e in range(epochs) for n, size in enumerate(sizes) for row in range(size)
    ]
    assert sorted(order) == sorted(expected)


@given(SIZES, st.lists(st.floats(0.2, 5), min_size=3, max_size=3))
def test_weights_hold_throughout_and_more_epochs_only_add(sizes, weights):
    short, long = (list(RowSampler(sources(sizes, weights), epochs, seed=0)) for epochs in (1, 3))
    assert long[: len(short)] == short
    assert len(set(long)) == len(long)
    assert sum(row.epoch == 0 for row in short) == sum(sizes)
    for order in (short, long):
        for source, count in Counter(row.source for row in order).items():
            assert abs(count - len(order) * weights[int(source)] / sum(weights[: len(sizes)])) <= 2


def test_rows_that_are_left_out_keep_the_others_numbers():
    assert [
        row.number for row in RowSampler([SourceRows("a", range(5), left_out=frozenset({1, 3}))], 1, None)
    ] == [
        0,
        2,
        4,
    ]


async def test_each_source_has_its_own_environment_and_metrics(tmp_path):
    async def one(completion, row):
        return 1

    sources = [Source(rows(30), "many", weight=3), Source(rows(2), "few", weight=1, env=SingleTurn(one))]
    run = await Run(pipeline(sources, groups_per_step=4, max_staleness=0), tmp_path, steps=5)
    assert Counter(line["source"] for line in run.groups) == {"many": 15, "few": 5}
    for line in run.metrics:
        assert (
            line["source/few/reward_mean"] == line["source/few/groups"] == 1 > line["source/many/reward_mean"]
        )


@pytest.mark.parametrize("make", [pandas.DataFrame, datasets.Dataset.from_list, iter, tuple])
async def test_other_collections_of_rows_train(tmp_path, make):
    run = await Run(pipeline(make(rows(7))), tmp_path)
    assert run.rows("trained") == list(range(7))


async def test_an_endless_iterator_is_drawn_only_a_little_ahead(tmp_path):
    seen = set()

    async def reward(completion, row):
        seen.add(row["n"])
        return await varied(completion, row)

    run = await Run(pipeline(iterator := endless(), env=SingleTurn(reward)), tmp_path, steps=10)
    assert run.rows("trained") == sorted(seen) == list(range(20))
    assert next(iterator)["n"] < 25


async def test_an_iterator_that_raises_or_stalls_is_named(tmp_path):
    def broken():
        yield from rows(9)
        raise OSError("the queue has gone")

    def stalled():
        yield from rows(9)
        threading.Event().wait()

    with pytest.raises(RunError, match=r"(?s)iterator of train failed.*the queue has gone"):
        await Run(pipeline(broken()), tmp_path / "broken")
    with pytest.raises(RunError, match="waits for a row from the iterator of train"):
        await Run(pipeline(stalled()), tmp_path / "stalled", stall_timeout=0.5)


@pytest.mark.parametrize("on_stale", ["wait", "drop"])
async def test_a_mix_settles_each_row_once_through_crashes(tmp_path, on_stale):
    async def reward(completion, row):
        seen.add((row["prompt"], row["n"]))
        return await varied(completion, row)

    def run(out):
        sources = [
            Source(rows(12), "long", 2),
            Source(rows(3), "short", 1),
            Source(endless(), "endless", 1),
            Source(iter(rows(2)), "brief", 1),
        ]
        settings = {"generator": UNEVEN, "learner": {"checkpoint_every": 2}, "step_seconds": 0.005}
        graph = pipeline(
            sources, env=SingleTurn(reward), shuffle=True, max_staleness=2, on_stale=on_stale, **settings
        )
        return Run(graph, tmp_path / out)

    seen = set()
    for version in (3, 5, 8):
        await crash_at(run("crashed"), version)
    crashed, straight = (
        sorted((line["source"], line["epoch"], line["row"]) for line in finished.groups)
        for finished in (await run("crashed"), await run("straight"))
    )
    assert crashed == straight
    assert Counter(source for source, _, _ in crashed) == {"long": 12, "short": 6, "endless": 6, "brief": 2}


async def test_an_iterator_that_gives_less_on_a_resume_is_refused(tmp_path):
    await Run(pipeline(endless()), tmp_path, steps=3)
    with pytest.raises(ConfigError, match="ended after 2 rows"):
        await Run(pipeline(iter(rows(2))), tmp_path, steps=6)


async def test_an_iterator_that_gives_other_rows_on_a_resume_is_refused(tmp_path):
    await Run(pipeline(endless()), tmp_path, steps=3)
    other = (row | {"n": -1} if row["n"] == 4 else row for row in endless())
    with pytest.raises(ConfigError, match="iterator of train gives other rows"):
        await Run(pipeline(other), tmp_path, steps=6)
    assert len((await Run(pipeline(endless()), tmp_path, steps=6)).metrics) == 6


async def test_a_checkpoint_without_checksums_takes_the_iterator_on_trust(tmp_path, monkeypatch):
    def as_first_release(state):
        return msgspec.msgpack.encode(
            {k: v for k, v in msgspec.structs.asdict(state).items() if k != "checksums"}
        )

    with monkeypatch.context() as patch:
        patch.setattr(SchedulerState, "encode", as_first_release)
        await Run(pipeline(endless()), tmp_path, steps=3)
    assert len((await Run(pipeline(endless()), tmp_path, steps=6)).metrics) == 6


def mix(bad, fails=lambda row: True, **settings):
    async def rollout(row, policy):
        reply = await policy.chat(row["prompt"])
        return row["missing"] if fails(row) else await varied(reply.text, row)

    return pipeline([Source(rows(30), "good", 3), Source(bad, "bad", 1, env=rollout)], **settings)


@pytest.mark.parametrize(
    ("bad", "steps", "cause"),
    [
        (lambda: rows(10), None, "every row of the source bad failed"),
        (lambda: rows(500), 6, "every row that was taken from the source bad failed"),
        (endless, 10_000, "100 groups in a row of the source bad failed"),
    ],
)
async def test_a_source_that_fails_on_every_row_ends_the_run_with_its_error(tmp_path, bad, steps, cause):
    for _ in range(2):  # starting it again does not make it done
        with pytest.raises(RunError, match=f"(?s){cause}.*KeyError: 'missing'"):
            await (run := Run(mix(bad(), learner={"checkpoint_every": 6}), tmp_path, steps=steps))
        assert "finished" not in run.folder.record()


async def test_a_source_that_starts_to_fail_ends_the_run_and_one_with_some_bad_rows_does_not(tmp_path):
    with pytest.raises(RunError, match="in a row of the source bad failed"):
        await Run(mix(endless(), lambda row: row["n"] > 3), tmp_path / "later", steps=10_000)
    run = await Run(mix(rows(10), lambda row: row["n"] < 9), tmp_path / "some")
    assert run.outcomes == {"trained": 31, "failed": 9}


async def test_a_schedule_reaches_its_end_when_rows_are_left_out(tmp_path):
    learner = {"lr": 1, "schedule": "linear", "warmup_steps": 0}
    run = await Run(pipeline(16, learner=learner), tmp_path, left_out={"train": frozenset(range(8))})
    assert [line["lr"] for line in run.metrics] == [1, 0.75, 0.5, 0.25]
