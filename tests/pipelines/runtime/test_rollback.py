"""Runs that collapse or diverge. The scripted model's health follows from the rates that it was given."""

import json
import math
import random
from pathlib import Path

import pytest

from asyncrl import Evaluation, RunError, SingleTurn
from asyncrl.report import write_report
from asyncrl.storage.rollbacks import Rollbacks
from asyncrl.testing.fakes import ScriptedTrainer
from tests.helpers.agents import assert_all_are_kept, show, transcripts
from tests.helpers.runs import Run, pipeline, read, record_of, rows

pytestmark = pytest.mark.usefixtures("simulated_clock")

TURN = 23  # the update that breaks the model, if the rate is too high


def fragile(
    lr=1.0, safe=0.5, symptom="reward", evaluations=(), filter_flat=False, transcripts="sample", **learner
):
    model = {}

    class Fragile(ScriptedTrainer):
        def __init__(self, settings):
            super().__init__(settings, seconds=0.1)
            model.update(updates=0, broken=False)

        def optim_step(self, lr, max_grad_norm):
            model["updates"] += 1
            model["broken"] |= model["updates"] == TURN and lr > safe
            return 100.0 if model["broken"] and symptom == "gradient" else 1.0

        def weight_rms(self):
            return math.inf if model["broken"] and symptom == "weights" else 0.1

        def save(self, folder):
            Path(folder, "model").write_text(json.dumps(model))

        def load(self, folder):
            model.update(json.loads(Path(folder, "model").read_text()))

    async def reward(completion, row):
        return float(
            random.Random(completion).random() < (0 if model["broken"] and symptom == "reward" else 0.8)
        )

    learner = {"trainer": Fragile, "lr": lr, "checkpoint_every": 4, "keep_checkpoints": 1} | learner
    return pipeline(
        200,
        env=SingleTurn(reward),
        group_size=16,
        learner=learner,
        evaluations=evaluations,
        filter_flat=filter_flat,
        transcripts=transcripts,
    )


def saved(out):
    return [int(path.name[5:]) for path in sorted(out.glob("checkpoints/*"))]


async def test_by_default_a_collapse_is_warned_of_once_and_the_healthy_checkpoint_is_kept(tmp_path):
    run = await Run(fragile(), tmp_path, steps=48)
    [warning] = run.warnings
    assert warning.startswith(
        ("training has collapsed since step 24", "training has collapsed since step 25")
    )
    assert f"The last healthy checkpoint is {tmp_path}/checkpoints/step-000020" in warning
    assert saved(tmp_path) == [20, 48]


async def test_a_healthy_run_keeps_no_more_checkpoints_than_it_was_told_to(tmp_path):
    run = await Run(fragile(lr=0.5), tmp_path, steps=48, on_collapse="rollback")
    assert (run.warnings, saved(tmp_path)) == ([], [48])


@pytest.mark.parametrize("change", [{}, {"weight_decay": 0.1}])
async def test_a_run_that_stops_at_a_collapse_can_be_rolled_back_later(tmp_path, change):
    with pytest.raises(RunError, match=r"reward has fallen from 0\.\d+ to 0\..*step-000020"):
        await Run(graph := fragile(), tmp_path, steps=48, on_collapse="stop", record=record_of(graph))
    assert len(read(tmp_path, "metrics")) < 36
    assert not (tmp_path / "model").exists()
    graph, steps = fragile(**change), len(read(tmp_path, "metrics"))
    run = await Run(graph, tmp_path, steps=steps, on_collapse="rollback", record=record_of(graph))
    assert run.metrics[-1]["reward_mean"] > 0.5


async def test_a_collapse_is_seen_when_every_group_is_filtered(tmp_path):
    run = await Run(fragile(filter_flat=True), tmp_path, steps=30, on_collapse="rollback")
    assert ["Rolling back to step 20" in warning for warning in run.warnings] == [True]
    assert len(run.metrics) == 30


async def test_a_run_that_ends_just_after_it_has_turned_says_so(tmp_path):
    run = await Run(fragile(), tmp_path, steps=29)
    assert ["may have begun to collapse" in warning for warning in run.warnings] == [True]
    assert saved(tmp_path) == [20, 29]


@pytest.mark.parametrize("symptom", ["reward", "gradient", "weights"])
async def test_a_rollback_halves_the_rate_and_leaves_one_history(tmp_path, symptom):
    def graph():
        return fragile(symptom=symptom, export_every=11, evaluations=[Evaluation(rows(2), every=11)])

    run = await Run(graph(), tmp_path, steps=40, on_collapse="rollback")
    [warning] = run.warnings
    assert "Rolling back to step 20, with a learning rate of 0.5" in warning
    assert [line["lr"] for line in run.metrics[3:]] == [1.0] * 17 + [0.5] * 20
    assert min(line["reward_mean"] for line in run.metrics) > 0.5
    assert run.rows("trained") == list(range(80))
    assert [line["version"] for line in read(tmp_path, "evals")] == [0, 11, 22, 33, 40]

    kept = tmp_path / "rollbacks/001"
    discarded = [line["step"] for line in read(kept, "metrics")]
    assert discarded == list(range(21, discarded[-1] + 1))
    assert {line["step"] for line in read(kept, "groups")} >= set(discarded)
    assert (kept / "exports/step-000022").is_dir()
    assert f"back to step 20, discarding {len(discarded)} steps" in write_report([tmp_path]).read_text()

    resumed = await Run(graph(), tmp_path, steps=42)
    assert resumed.metrics[-1]["lr"] == 0.5
    assert "rollbacks have lowered the learning rate from 1 to 0.5" in resumed.said
    assert (await Run(fragile(lr=0.3), tmp_path, steps=44)).metrics[-1]["lr"] == 0.3


async def test_a_rollback_moves_the_transcripts_with_the_logs(tmp_path):
    graph = fragile(evaluations=[Evaluation(rows(2), every=11)], transcripts="all")
    await Run(graph, tmp_path, steps=34, on_collapse="rollback")
    assert_all_are_kept(tmp_path)
    assert_all_are_kept(kept := tmp_path / "rollbacks/001")
    assert min(line["step"] for line in transcripts(kept)) == 21
    assert "=== step 22, eval row 1" in show(kept, "--source", "eval", "--step", "22")[0]


async def test_rollbacks_are_few_and_return_to_the_same_checkpoint(tmp_path):
    run = Run(fragile(safe=0), tmp_path, steps=60, on_collapse="rollback")
    with pytest.raises(RunError, match=r"step-000020\. The run has rolled back 3 times"):
        await run
    assert [each.to_version for each in Rollbacks(tmp_path).all().values()] == [20] * 3
    assert run.metrics[-1]["lr"] == 1 / 8


async def test_without_a_healthy_checkpoint_it_rolls_back_to_the_start(tmp_path):
    run = await Run(fragile(checkpoint_every=25), tmp_path, steps=40, on_collapse="rollback")
    assert ["Rolling back to the start" in warning for warning in run.warnings] == [True]
    assert (tmp_path / "rollbacks/001/checkpoint/manifest.json").exists()
    assert min(line["reward_mean"] for line in run.metrics) > 0.5


async def test_a_rollback_that_was_cut_short_is_finished_by_the_next_start(tmp_path, monkeypatch):
    def killed(self, checkpoints, exports):
        if self.all():
            raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Rollbacks, "finish", killed)
        await Run(fragile(), tmp_path, steps=40, on_collapse="rollback")
    run = await Run(fragile(), tmp_path, steps=40, on_collapse="rollback")
    assert "resuming from step 20" in run.said
    assert run.warnings == []


async def test_diverged_weights_are_an_error_and_are_never_saved(tmp_path):
    with pytest.raises(RunError, match=r"^training has diverged by step 23: .* to inf.*step-000020"):
        await Run(fragile(symptom="weights", checkpoint_every=1, keep_checkpoints=3), tmp_path, steps=23)
    assert saved(tmp_path)[-1] == 22
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(("lr", "steps"), [(1e30, 4), (1e30, 1), (10, 4)])
async def test_a_real_model_that_diverges_is_not_exported(tiny, tmp_path, lr, steps):
    graph = pipeline(20, model=tiny(), learner={"lr": lr, "checkpoint_every": 1, "dtype": "float32"})
    with pytest.raises(
        RunError, match=r"^training has diverged by step 1: .*the model that the run started from"
    ):
        await Run(graph, tmp_path, steps=steps)
    assert not (tmp_path / "model").exists()
    assert saved(tmp_path) == []
