"""best/, early stopping and the limit on exports, on whole pipelines."""

import asyncio
import json

import pytest

from asyncrl import ConfigError
from asyncrl.report import write_report
from asyncrl.storage.best import score_of
from tests.helpers.counting import CountingTrainer, counting, scripted_evaluation, weights, without_ray
from tests.helpers.runs import Run, crash_at, pipeline, read

in_simulated_time = pytest.mark.usefixtures("simulated_clock")


def peak_at(version):
    return lambda each: 1 - abs(each - version) / 100


def graph(score, *, every=2, seconds=0, engines=1, staleness=1, others=(), **learner):
    return pipeline(
        200,
        learner=counting(**{"keep_best": True} | learner),
        generator={"replicas": engines},
        max_staleness=staleness,
        evaluations=[scripted_evaluation(score, every, seconds=seconds), *others],
    )


def best(out):
    """Its version, which its weights and its score must agree on."""
    score = score_of(out / "best")
    assert len(weights(out / "best")) == score.version
    return score.version


def evaluated(out):
    return [line["version"] for line in read(out, "evals") if line["name"] == "eval"]


@in_simulated_time
@pytest.mark.parametrize("peak", [0, 8, 13])
@pytest.mark.parametrize("settings", [{}, {"export_every": 8, "ranks": 2}])
async def test_best_is_the_version_that_was_evaluated_though_the_learner_has_moved_on(
    tmp_path, peak, settings
):
    run = await Run(graph(peak_at(peak), every=4, seconds=1, engines=2, **settings), tmp_path, steps=13)
    assert evaluated(tmp_path) == [0, 4, 8, 12, 13]
    assert run.metrics[10]["elapsed"] < run.metrics[7]["elapsed"] + 1, "training went on meanwhile"
    assert best(tmp_path) == peak
    assert len(list(tmp_path.glob("best/weights-*"))) == settings.get("ranks", 1)
    assert json.loads((tmp_path / "best/best.json").read_text()) == {
        "version": peak,
        "evaluation": "eval",
        "metric": "reward_mean",
        "lower_is_better": False,
        "value": 1.0,
    }
    assert run.folder.best.versions() == [peak]
    assert len(weights(tmp_path / "model")) == 13


@in_simulated_time
async def test_another_evaluation_and_a_figure_that_is_better_lower(tmp_path):
    other = scripted_evaluation(peak_at(3), every=3, name="other")
    await Run(
        graph(peak_at(6), others=[other]), tmp_path, steps=8, best_metric="other:info/cost", best_mode="min"
    )
    assert best(tmp_path) == 3


@in_simulated_time
async def test_a_figure_that_no_result_has_is_warned_of_and_holds_no_exports(tmp_path):
    run = await Run(graph(peak_at(2)), tmp_path, steps=8, best_metric="info/cots", early_stopping=1)
    assert run.warnings == ["eval has no info/cots at version 0, so it is not ranked; it has info/cost"]
    assert (len(run.metrics), run.folder.best.versions(), (tmp_path / "best").exists()) == (8, [], False)


@in_simulated_time
@pytest.mark.parametrize(("killed_at", "missed"), [(3, []), (5, [4]), (6, []), (9, []), (11, [])])
async def test_a_kill_and_a_resume_keep_the_best_model(tmp_path, killed_at, missed):
    def run():
        return Run(graph(peak_at(4), seconds=0.015, engines=2, checkpoint_every=5), tmp_path, steps=14)

    await crash_at(run(), killed_at)
    await run()
    assert [line["version"] for line in read(tmp_path, "evals") if line.get("missed")] == missed
    assert best(tmp_path) == (2 if missed else 4)


@in_simulated_time
async def test_a_best_after_the_last_checkpoint_is_set_aside_with_its_steps(tmp_path):
    await crash_at(Run(graph(peak_at(8), checkpoint_every=5), tmp_path, steps=14), 9)
    assert best(tmp_path) == 8
    await Run(graph(lambda version: 0.1, checkpoint_every=5, lr=2.0), tmp_path, steps=14)
    assert best(tmp_path) == 4
    assert weights(tmp_path / "best.discarded") == [1.0] * 8


@in_simulated_time
async def test_a_run_that_is_stopped_in_its_last_evaluation_ranks_it_when_it_resumes(tmp_path):
    first = Run(graph(peak_at(4), seconds=5), tmp_path, steps=4)
    task = await first.reach(4)
    await asyncio.sleep(1)
    first.supervisor.stop.set()
    await task
    assert best(tmp_path) == 2
    await Run(graph(peak_at(4)), tmp_path, steps=4)
    assert best(tmp_path) == 4


@in_simulated_time
async def test_keep_best_may_begin_at_a_resume(tmp_path):
    await Run(graph(peak_at(2), keep_best=False), tmp_path, steps=4)
    assert not list(tmp_path.glob("*best"))
    await Run(graph(peak_at(2)), tmp_path, steps=8)
    assert best(tmp_path) == 4


@in_simulated_time
async def test_best_follows_a_rollback(tmp_path):
    class Diverging(CountingTrainer):
        def weight_rms(self):
            return 100.0 if self.updates[-1:] == [1.0] and len(self.updates) == 15 else 0.1

    def score(version):
        return 0.1 if list(tmp_path.glob("rollbacks/001")) else version / 100

    built = graph(score, every=3, trainer=Diverging, checkpoint_every=10, keep_checkpoints=1)
    run = await Run(built, tmp_path, steps=18, on_collapse="rollback")
    assert ["Rolling back to step 10" in each for each in run.warnings] == [True]
    assert weights(tmp_path / "rollbacks/001/best") == [1.0] * 12
    assert best(tmp_path) == 12
    assert weights(tmp_path / "best") == [1.0] * 10 + [0.5] * 2, "of the history that was kept"
    assert score_of(tmp_path / "best").value == 0.1


@in_simulated_time
@pytest.mark.parametrize(("engines", "staleness", "last"), [(1, 0, 12), (1, 4, 12), (2, 2, 15)])
async def test_early_stopping_ends_the_run_as_its_last_step_would(tmp_path, engines, staleness, last):
    built = graph(peak_at(4), every=4, seconds=1, engines=engines, staleness=staleness)
    run = await Run(built, tmp_path, early_stopping=2)
    assert evaluated(tmp_path) == sorted({0, 4, 8, 12, last})
    assert (best(tmp_path), len(weights(tmp_path / "model"))) == (4, last)
    assert run.folder.checkpoints.versions() == [last]
    record, reason = (
        run.folder.record(),
        "2 evaluations in a row did not improve on eval's reward_mean of 1 at step 4",
    )
    assert (record["stopped_early"], record["finished"]) == (reason, {"steps": last, "epochs": 0})
    assert run.warnings == []
    assert "2 evaluations in a row did not improve" in write_report([tmp_path]).read_text()


@in_simulated_time
async def test_patience_is_counted_through_a_kill(tmp_path):
    def run():
        return Run(graph(peak_at(2), keep_best=False, checkpoint_every=3), tmp_path, early_stopping=3)

    await crash_at(run(), 7)
    assert len((await run()).metrics) == 8


def test_a_run_that_stopped_early_goes_on_only_with_more_patience(tmp_path, capsys):
    with without_ray() as runs:
        result = graph(peak_at(2)).run(out=tmp_path, early_stopping=1)
        assert (len(result.metrics), result.best) == (4, tmp_path / "best")
        assert len(graph(peak_at(2)).run(out=tmp_path, early_stopping=1).metrics) == 4
        said = capsys.readouterr().out
        assert len(runs) == 1
        assert "finished already, at step 4, since 1 evaluation in a row did not improve" in said
        assert f"the best, with eval's reward_mean of 1 at step 2, in {tmp_path}/best" in said
        assert len(graph(peak_at(2)).run(out=tmp_path, early_stopping=3).metrics) == 8
        assert len(graph(peak_at(2)).run(out=tmp_path, steps=11).metrics) == 11
    assert "stopped_early" not in runs[-1].folder.record()
    assert runs[-1].rows("trained") == list(range(22))


@in_simulated_time
async def test_only_the_newest_exports_stay_also_after_a_restart(tmp_path):
    def run(steps):
        return Run(
            graph(peak_at(2), export_every=1, keep_exports=2, checkpoint_every=4), tmp_path, steps=steps
        )

    def exports():
        return [len(weights(each)) for each in sorted(tmp_path.glob("exports/*"))]

    await crash_at(run(12), 7)
    await run(5)
    assert exports()[0] == 5, "those of the steps that were lost do not displace it"
    await run(10)
    assert (exports(), best(tmp_path)) == ([9, 10], 2)


@pytest.mark.parametrize(
    ("build", "job", "cause"),
    [
        (lambda: pipeline(4, learner={"keep_best": True}), {}, "--keep-best needs --eval-data"),
        (lambda: pipeline(4), {"early_stopping": 1}, "--early-stopping needs --eval-data"),
        (lambda: graph(abs, every=None), {"early_stopping": 1}, "--early-stopping needs --eval-every"),
        (lambda: graph(abs), {"early_stopping": 0}, "early_stopping must be a whole number of at least 1"),
        (lambda: graph(abs), {"best_metric": "score"}, "eval has no 'score'"),
        (lambda: graph(abs), {"best_mode": "low"}, "best_mode must be one of max, min"),
        (lambda: graph(abs, keep_best=False), {"best_mode": "min"}, "need --keep-best or --early-stopping"),
        (lambda: graph(abs, keep_exports=1), {}, "--keep-exports needs --export-every"),
        (lambda: graph(abs, export_dtype="int8"), {}, "export_dtype must be one of"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, build, job, cause):
    with pytest.raises(ConfigError, match=cause):
        build().run(out=tmp_path / "out", **job)
    assert not (tmp_path / "out").exists()
