"""Starting a run again with other settings."""

import json
import math
import shutil

import pytest

from asyncrl import ConfigError, Evaluation, Reward, Sampling, SingleTurn, losses
from asyncrl.actors import Filter
from asyncrl.config.changes import changes
from tests.helpers.paths import STORED
from tests.helpers.runs import Run, crash_at, pipeline, record_of, rows, varied


def start(out, steps=None, **settings):
    graph = pipeline(24, **settings)
    return Run(graph, out, steps=steps, record=record_of(graph))


def cosine(done):
    return (1 + math.cos(math.pi * done)) / 2


@pytest.mark.parametrize(("before", "steps", "after"), [(1, 8, 4), (4, 2, 1), (2, 4, 2)])
async def test_a_schedule_follows_the_data_when_a_resume_changes_the_batch(tmp_path, before, steps, after):
    learner = {"lr": 1, "schedule": "cosine", "warmup_steps": 0, "checkpoint_every": steps}
    await crash_at(start(tmp_path, groups_per_step=before, learner=learner, step_seconds=0.02), steps + 1)
    run = await start(tmp_path, groups_per_step=after, learner=learner)
    rows_before = [*range(0, 8, before), *range(8, 24, after)]
    assert [line["lr"] for line in run.metrics] == pytest.approx([cosine(n / 24) for n in rows_before])
    assert run.supervisor._plan.steps == len(rows_before)


async def test_a_schedule_reaches_its_end_when_groups_are_filtered(tmp_path):
    learner = {"lr": 1, "schedule": "linear", "warmup_steps": 2}
    graph = pipeline(96, Filter(lambda group: group.row["n"] % 2), learner=learner, max_staleness=0)
    rates = [line["lr"] for line in (await Run(graph, tmp_path)).metrics]
    assert rates[:3] == pytest.approx([1 / 3, 2 / 3, 1])
    assert rates[2:] == sorted(rates[2:], reverse=True)
    assert 0 < rates[-1] < 0.05


@pytest.mark.parametrize(
    ("settings", "difference"),
    [
        ({"learner": {"lr": 0.1}}, "learner.lr was 3e-06, and is now 0.1"),
        (
            {"learner": {"loss": losses.cispo()}},
            "was ppo(low=0.8, high=1.28, cap=5.0), and is now cispo(low=",
        ),
        ({"learner": {"loss": losses.ppo(high=1.2)}}, "high was 1.28, and is now 1.2"),
        ({"sampling": Sampling(max_new_tokens=9)}, "buffer.sampling.max_new_tokens was 8, and is now 9"),
        ({"env": SingleTurn(Reward(varied, weight=2))}, "weight was 1.0, and is now 2"),
        ({"generator": {"template_options": {"think": False}}}, "think was None, and is now False"),
        ({"evaluations": [Evaluation(rows(2))]}, "buffer.evaluations was [], and is now"),
    ],
)
async def test_a_finished_run_with_other_settings_is_refused(tmp_path, settings, difference):
    await start(tmp_path)
    before = (tmp_path / "run.json").read_bytes()
    with pytest.raises(ConfigError, match="holds a finished run") as refusal:
        pipeline(24, **settings).run(out=tmp_path)
    assert difference in str(refusal.value)
    assert (tmp_path / "run.json").read_bytes() == before


async def test_a_finished_run_may_be_asked_for_on_other_hardware(tmp_path):
    await start(tmp_path)
    graph = pipeline(
        24,
        generator={"replicas": 3, "options": {"gpu_memory_utilization": 0.5}},
        learner={"ranks": 2, "checkpoint_every": 7},
    )
    assert len(graph.run(out=tmp_path, stall_timeout=9, quiet=True).metrics) == 12


def earlier_rates(run):
    earlier = run.folder.record()["earlier_settings"]
    return [
        (each["first_step"], each["last_step"], each["settings"]["nodes"]["learner"]["lr"])
        for each in earlier
    ]


async def test_an_unfinished_run_says_what_changed_and_keeps_the_earlier_settings(tmp_path):
    def at_rate(lr, steps):
        return start(tmp_path, steps, learner={"lr": lr, "checkpoint_every": 2, "keep_checkpoints": 9})

    assert earlier_rates(await at_rate(1, 2)) == []
    assert (await at_rate(1, 4)).warnings == []
    run = await at_rate(2, 6)
    assert run.warnings == ["the settings change from step 5: learner.lr was 1, and is now 2"]
    run = await at_rate(3, 8)
    assert earlier_rates(run) == [(1, 4, 1), (5, 6, 2)]
    assert [line["lr"] for line in run.metrics[3:]] == [1, 2, 2, 3, 3]

    for step in (4, 6, 8):  # as if they were damaged: those steps are trained again
        shutil.rmtree(tmp_path / f"checkpoints/step-{step:06}")
    assert earlier_rates(await at_rate(4, 9)) == [(1, 2, 1)]


def test_settings_that_a_release_lacked_are_no_change():
    before = json.loads((STORED / "run/run.json").read_text())["settings"]
    graph = pipeline(12, model="moved", max_staleness=2, learner={"dtype": "float32", "lr": 0.01})
    found = changes(before, record_of(graph)["settings"], results_only=True)
    assert [text for text in found if not text.startswith("buffer.rows")] == []
