"""Checkpoints, and going on from them."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from asyncrl import ConfigError, Evaluation, Loss, RunError
from asyncrl.actors import Filter
from asyncrl.config.job import Job
from asyncrl.losses import ppo
from asyncrl.pipelines.runtime.supervisor import is_finished
from asyncrl.storage import checkpoints
from asyncrl.testing.fakes import ScriptedTrainer
from tests.helpers.agents import show
from tests.helpers.paths import STORED
from tests.helpers.runs import UNEVEN, Run, crash_at, pipeline, read, rows
from tests.helpers.tiny_models import load


def uneven(every=1, generators=1, ranks=1, **settings):
    """24 rows, of which some are slow and one is filtered."""
    return pipeline(
        24,
        Filter(lambda group: group.row["n"] != 5),
        generator=UNEVEN | {"replicas": generators},
        learner={"checkpoint_every": every, "ranks": ranks},
        step_seconds=0.005,
        **{"max_staleness": 2} | settings,
    )


def saved(out):
    return sorted(int(path.name[5:]) for path in out.glob("checkpoints/step-*"))


@pytest.mark.parametrize("on_stale", ["wait", "drop"])
async def test_each_row_is_settled_once_through_a_crash_after_every_checkpoint(tmp_path, on_stale):
    for version in range(2, 9):
        await crash_at(Run(uneven(on_stale=on_stale), tmp_path), version)
    run = await Run(uneven(on_stale=on_stale), tmp_path)
    assert sorted(line["row"] for line in run.groups) == list(range(24))
    assert set(run.outcomes) <= {"trained", "filtered"} | ({"stale"} if on_stale == "drop" else set())
    assert run.metrics[-1]["groups_trained"] == run.outcomes["trained"]
    elapsed = [line["elapsed"] for line in run.metrics]
    assert elapsed == sorted(elapsed)
    assert len(saved(tmp_path)) == 2


@pytest.mark.parametrize(("before", "after"), [(0, 3), (1, 1), (3, 0), (3, 1)])
async def test_the_bound_the_batch_and_the_replicas_may_change(tmp_path, before, after):
    await crash_at(Run(uneven(3, max_staleness=before), tmp_path), 5)
    run = await Run(uneven(3, generators=2, ranks=2, max_staleness=after, groups_per_step=3), tmp_path)
    assert run.outcomes == {"trained": 23, "filtered": 1}
    assert [line["groups"] for line in run.metrics] == [2, 2, 2, 3, 3, 3, 3, 3, 2]


async def test_finished_groups_are_kept_and_generators_get_the_weights_first(tmp_path):
    def graph():
        return pipeline(40, max_staleness=4, step_seconds=0.05, learner={"checkpoint_every": 3})

    await crash_at(Run(graph(), tmp_path), 4)
    run = await Run(graph(), tmp_path, steps=8)
    oldest = {line["step"]: line["trajectories"][0]["versions"][0][0] for line in run.groups}
    assert oldest[4] < 3 <= oldest[6]


async def test_a_finished_run_goes_further_and_keeps_its_evaluations(tmp_path):
    for steps in (2, 5):
        run = await Run(uneven(25, evaluations=[Evaluation(rows(3))]), tmp_path, steps=steps)
    assert [line["version"] for line in read(tmp_path, "evals")] == [0, 2, 5]
    assert len(run.metrics) == 5


@pytest.mark.parametrize(
    ("first", "then", "finished"),
    [
        ((3, None), (3, None), True),
        ((3, None), (2, 9), True),
        ((3, None), (4, None), False),
        ((3, 1), (None, 1), False),
        ((None, 1), (None, 1), True),
        ((99, 1), (99, 1), True),
        ((None, 1), (None, 2), False),
    ],
)
async def test_a_run_is_finished_when_no_more_is_asked(tmp_path, first, then, finished):
    run = await Run(pipeline(8), tmp_path, steps=first[0], epochs=first[1])
    assert is_finished(run.folder.stored({}), Job(*then, 0)) == finished


async def test_a_run_killed_before_its_first_checkpoint_starts_again_aloud(tmp_path):
    await crash_at(Run(uneven(25), tmp_path), 3)
    run = await Run(uneven(25), tmp_path)
    assert "starting again from version 0" in run.warnings[0]
    assert sorted(line["row"] for line in run.groups) == list(range(24))


async def test_a_finished_run_without_checkpoints_is_not_overwritten(tmp_path):
    await Run(uneven(0), tmp_path, steps=2)
    with pytest.raises(ConfigError, match="kept no checkpoint"):
        await Run(uneven(0), tmp_path, steps=3)
    assert len(read(tmp_path, "metrics")) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: (path / "trainer/rank-0").write_bytes(bytes(10)),
        lambda path: (path / "trainer/rank-0").write_bytes(b"\1" + bytes(4095)),
        lambda path: (path / "ledger.msgpack").unlink(),
        lambda path: (path / "manifest.json").write_text("{"),
    ],
    ids=["truncated", "flipped", "missing", "manifest"],
)
async def test_a_damaged_checkpoint_falls_back_aloud(tmp_path, damage):
    await Run(uneven(2), tmp_path, steps=4)
    damage(tmp_path / "checkpoints/step-000004")
    run = await Run(uneven(2), tmp_path, steps=6)
    assert "step-000004 is damaged" in run.warnings[0]
    assert len(run.metrics) == 6
    assert saved(tmp_path) == [4, 6]

    for path in tmp_path.glob("checkpoints/step-*"):
        damage(path)
    with pytest.raises(ConfigError, match="every checkpoint"):
        await Run(uneven(2), tmp_path, steps=8)
    assert len(read(tmp_path, "metrics")) == 6


async def test_a_checkpoint_from_a_newer_release_is_not_taken_for_damaged(tmp_path):
    await Run(uneven(2), tmp_path, steps=4)
    (tmp_path / "checkpoints/step-000004/manifest.json").write_text('{"format": 2}')
    with pytest.raises(ConfigError, match="needs a newer asyncrl"):
        await Run(uneven(2), tmp_path, steps=6)


async def test_a_full_disk_at_any_stage_of_a_save_leaves_a_usable_checkpoint(tmp_path, monkeypatch):
    """Nothing is cleaned up after the error, so a kill at that stage would leave the same files."""

    def graph():
        return pipeline(24, learner={"checkpoint_every": 2, "keep_checkpoints": 1})

    def fill_the_disk_at(stage, patch):
        """Returns a list of the file operations, counted from the start of the save."""
        calls = []
        operations = [(Path, "write_bytes"), (Path, "rename"), (os, "fsync"), (shutil, "rmtree")]
        for owner, name in [(checkpoints.Checkpoints, "begin"), *operations]:

            def failing(*arguments, name=name, real=getattr(owner, name), **options):  # noqa: B008
                if name == "begin" or calls:
                    calls.append(name)
                    if len(calls) == stage + 1:
                        raise OSError(errno.ENOSPC, "No space left on device")
                return real(*arguments, **options)

            patch.setattr(owner, name, failing)
        return calls

    await Run(graph(), tmp_path / "start", steps=2)
    with monkeypatch.context() as patch:
        calls = fill_the_disk_at(-1, patch)
        await Run(graph(), shutil.copytree(tmp_path / "start", tmp_path / "whole"), steps=4)
    stages = len(calls) - 1  # the last is for run.json, after the save
    assert stages >= 14
    for stage in range(stages):
        out = shutil.copytree(tmp_path / "start", tmp_path / str(stage))
        with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
            fill_the_disk_at(stage, patch)
            await Run(graph(), out, steps=4)
        assert checkpoints.Checkpoints(out / "checkpoints").latest(pytest.fail).version in (2, 4)
        run = await Run(graph(), out, steps=6)
        assert run.rows("trained") == list(range(12))
        assert saved(out) == [6]
        assert run.warnings == []


async def test_generation_goes_on_during_a_save(tmp_path):
    class Waiting(ScriptedTrainer):
        def save(self, folder):
            while (
                run.actor_set.leader._state.version == 1
                and len(run.actor_set.buffer._scheduler._ledger.finished) < 4
            ):
                pass
            super().save(folder)

    run = Run(pipeline(12, max_staleness=2, learner={"trainer": Waiting, "checkpoint_every": 1}), tmp_path)
    assert (await run).outcomes == {"trained": 12}


def noisy_and_anchored(logprobs, batch):
    losses, _ = ppo().function(logprobs, batch)
    drift = (logprobs - batch.reference_logprobs) ** 2
    return losses * torch.rand_like(logprobs) + drift, {"drift": drift}


async def test_a_synchronous_run_resumes_to_the_same_samples_and_weights(tiny, tmp_path):
    def graph():
        loss = Loss(noisy_and_anchored, ("rewards", "reference_logprobs"))
        learner = {"lr": 1e-2, "warmup_steps": 5, "dtype": "float32", "checkpoint_every": 3, "loss": loss}
        return pipeline(20, model=tiny(), max_staleness=0, shuffle=True, learner=learner)

    straight = await Run(graph(), tmp_path / "straight", steps=6)
    await crash_at(Run(graph(), tmp_path / "resumed", steps=6), 4)
    torch.distributed.destroy_process_group()
    resumed = await Run(graph(), tmp_path / "resumed", steps=6)

    assert [g["trajectories"] for g in resumed.groups] == [g["trajectories"] for g in straight.groups]
    for name in ("lr", "loss/drift", "grad_norm"):
        assert [line[name] for line in resumed.metrics] == [line[name] for line in straight.metrics]
    first, second = (load(run.folder.model).state_dict() for run in (straight, resumed))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def stored_pipeline(model, **settings):
    return pipeline(12, model=str(model), max_staleness=2, learner={"dtype": "float32"} | settings)


async def test_the_stored_checkpoint_of_format_1_opens(tmp_path):
    """Users have such folders. If this fails, migrate them; never write the sample anew."""
    out = shutil.copytree(STORED / "run", tmp_path / "run")
    graph = stored_pipeline(STORED / "model", lr=0)
    graph.run(out=out, dry_run=True, quiet=True)  # it is recognised as the same run
    before = read(out, "metrics")
    run = await Run(graph, out)

    assert run.metrics[:2] == before
    assert run.rows("trained") == list(range(12))
    assert run.groups[4]["trajectories"][0]["versions"][0][0] < 2, "a finished group came from the checkpoint"
    assert "user:\n    row 11\n" in show(out, "--row", "11")[0]
    assert "from groups.jsonl" in show(out, "--step", "1")[1]
    expected = json.loads((STORED / "norm.json").read_text())
    assert load(run.folder.model).model.norm.weight.tolist() == expected != [1.0] * len(expected)
