"""Which conversations a run keeps, and that they agree with its other logs."""

import asyncio
import shutil
from collections import Counter

import pytest

from asyncrl import ConfigError, Evaluation, RunError, SingleTurn, Source
from asyncrl.actors.learner import LearnerActor
from asyncrl.config.changes import changes
from asyncrl.rollout import group
from tests.helpers.agents import assert_all_are_kept, transcripts
from tests.helpers.runs import UNEVEN, Run, crash_at, engine, pipeline, read, record_of, rows, varied

pytestmark = pytest.mark.usefixtures("simulated_clock")


async def test_each_step_keeps_a_bounded_sample_of_each_source_and_few_more_are_made(tmp_path, monkeypatch):
    made, real = [], group.transcribe
    monkeypatch.setattr(group, "transcribe", lambda *given: made.append(1) or real(*given))
    sources = [Source(rows(200), "large"), Source(rows(56), "small")]
    run = await Run(pipeline(sources, groups_per_step=64, generator=UNEVEN, max_staleness=4), tmp_path)
    lines = transcripts(tmp_path)
    counts = Counter((line["step"], line["source"]) for line in lines)
    assert [counts[step, "large"] for step in range(1, 5)] == [16] * 4
    assert all(4 <= counts[step, "small"] <= 16 for step in range(1, 5))
    assert len(made) == 256 * 4 / 8
    groups = {(line["source"], line["row"]): line for line in run.groups}
    for line in lines:
        logged = groups[line["source"], line["row"]]
        said = logged["trajectories"][line["episode"]]
        assert (line["step"], line["reward"]) == (logged["step"], said["reward"])
        assert line["turns"][0]["reply"]["content"] == said["text"]


async def test_errors_are_kept_from_any_group_and_a_flood_of_them_is_bounded(tmp_path):
    async def rollout(row, policy):
        reply = await policy.chat(row["prompt"])
        if row["n"] >= 64 or (row["n"] == 13 and reply.text < "5"):
            raise KeyError("the tool broke")
        return await varied(reply.text, row)

    with pytest.raises(RunError, match="the tool broke"):
        await Run(pipeline(999, env=rollout, groups_per_step=64, group_size=8, max_staleness=0), tmp_path)
    errors = [line for line in transcripts(tmp_path) if line["finish"] == "error"]
    assert {(line["row"], line["outcome"]) for line in errors if line["step"] == 1} == {(13, "trained")}
    assert Counter(line["outcome"] for line in errors if line["step"] == 2) == {"retried": 4, "failed": 4}


async def test_an_evaluation_keeps_the_same_rows_at_each_version(tmp_path):
    evaluations = [Evaluation(rows(20), "../a", group_size=4), Evaluation(rows(20), "b")]
    await Run(pipeline(4, evaluations=evaluations), tmp_path, left_out={"../a": frozenset([0])})
    kept = Counter((line["source"], line["step"], line["row"]) for line in transcripts(tmp_path, "eval-*"))
    expected = {("../a", version, row): 4 for version in (0, 2) for row in range(1, 5)}
    assert kept == expected | {("b", version, row): 1 for version in (0, 2) for row in range(16)}


async def test_they_reach_neither_the_learner_nor_the_driver(tmp_path, monkeypatch):
    async def step(self, batch, real=LearnerActor.step):
        carried.extend(result.episodes for result in batch.results)
        return await real(self, batch)

    carried, shown = [], []
    monkeypatch.setattr(LearnerActor, "step", step)
    monkeypatch.setattr(Run, "show", lambda self, news: shown.append(news[0]))
    await Run(pipeline(4, transcripts="all"), tmp_path)
    assert (len(transcripts(tmp_path)), carried, set(shown)) == (
        16,
        [()] * 4,
        {"metrics", "samples", "exports"},
    )


async def test_none_keeps_none_and_the_setting_is_checked_and_changes_no_result(tmp_path):
    async def reward(completion, row):
        return 1 / row["n"]

    await Run(graph := pipeline(4, env=SingleTurn(reward), transcripts="none"), tmp_path)
    assert not (tmp_path / "transcripts").exists()
    before, now = record_of(graph), record_of(pipeline(4, env=SingleTurn(reward)))
    assert len(changes(before["settings"], now["settings"])) == 1
    assert changes(before["settings"], now["settings"], results_only=True) == []
    with pytest.raises(ConfigError, match="transcripts must be one of sample, all, none, not 5"):
        pipeline(4, transcripts=5)


def saving(**settings):
    evaluations = [Evaluation(rows(6), name, every=3) for name in ("a", "b")]
    usual = {"generator": UNEVEN | {"replicas": 2}, "learner": {"checkpoint_every": 2}, "step_seconds": 0.01}
    return pipeline(24, max_staleness=2, transcripts="all", evaluations=evaluations, **usual | settings)


async def test_each_episode_is_kept_once_through_crashes_and_torn_lines(tmp_path):
    for version in (1, 3, 4, 7, 9):
        await crash_at(Run(saving(), tmp_path), version)
        with (tmp_path / "transcripts/training.jsonl").open("a") as log:
            log.write('{"step": 3, "sou')
    run = await Run(saving(), tmp_path)
    assert run.outcomes == {"trained": 24}
    assert_all_are_kept(tmp_path)


async def test_an_evaluation_that_a_stop_cut_short_is_kept_once_and_one_that_ended_stays(tmp_path):
    slow = engine(seconds=lambda prompt: 1 + 5 * (prompt == "row 5"))
    evaluations = [Evaluation(rows(6), "slow"), Evaluation(rows(2), "quick")]

    def graph():
        return pipeline(4, generator=slow, transcripts="all", evaluations=evaluations)

    task = await (run := Run(graph(), tmp_path)).reach(2)
    await asyncio.sleep(4)
    run.supervisor.stop.set()
    await task
    assert [line["name"] for line in read(tmp_path, "evals") if line["version"] == 2] == ["quick"]
    assert Counter(line["source"] for line in transcripts(tmp_path, "eval-000002-*")) == {
        "slow": 5,
        "quick": 2,
    }
    await Run(graph(), tmp_path)
    assert len(read(tmp_path, "evals")) == 4
    assert_all_are_kept(tmp_path)


async def test_the_folder_may_be_deleted_between_two_starts(tmp_path):
    await Run(saving(), tmp_path, steps=2)
    shutil.rmtree(tmp_path / "transcripts")
    await Run(saving(), tmp_path, steps=4)
    assert {line["step"] for line in transcripts(tmp_path, "training")} == {3, 4}
