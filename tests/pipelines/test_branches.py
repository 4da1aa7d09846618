"""Runs that start from another run's checkpoint."""

import asyncio
import errno
import json
import re
import shutil
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from asyncrl import ConfigError, Lora, SingleTurn, losses
from asyncrl.pipelines import parse_flags
from asyncrl.report import write_report
from asyncrl.storage.best import score_of
from asyncrl.storage.run_folder import RunFolder
from tests.helpers.agents import transcripts
from tests.helpers.counting import CountingTrainer, counting, scripted_evaluation, weights, without_ray
from tests.helpers.paths import STORED
from tests.helpers.runs import Run, audit, crash_at, pipeline, read, record_of, rows

OTHER_ROWS = [{"prompt": f"other {number}"} for number in range(10)]


@pytest.fixture(autouse=True)
def runs():
    with without_ray() as made:
        yield made


def graph(data=40, *, score=lambda version: version / 100, env=None, **learner):
    settings = counting(**{"checkpoint_every": 2, "keep_checkpoints": 9, "keep_best": True} | learner)
    evaluations = [scripted_evaluation(score, every=3)]
    return pipeline(
        data, env=env, learner=settings, max_staleness=2, evaluations=evaluations, transcripts="all"
    )


@pytest.fixture
def parent(tmp_path):
    return graph().run(out=tmp_path / "parent", steps=8, quiet=True).out


def branch(parent, built=None, step=4, out="branch", **job):
    job = {"branch_from": parent / f"checkpoints/step-{step:06}", "quiet": True} | job
    return (built or graph()).run(out=parent.parent / out, **job)


def state_of(folder):
    return {
        path: (each := path.stat(), each.st_ctime_ns, each.st_size)[1:]
        for path in [folder, *folder.rglob("*")]
    }


def trained(out, after=0):
    lines = (line for line in read(out, "groups") if line["outcome"] == "trained" and line["step"] > after)
    return sorted((line["source"], line["row"]) for line in lines)


def test_a_branch_goes_on_with_its_own_settings_and_leaves_the_parent_alone(parent, runs):
    async def seven(completion, row):
        return 7 + ord(completion[0])

    before = state_of(parent)
    result = branch(parent, graph(lr=2.0, env=SingleTurn(seven), score=lambda version: -version), steps=7)
    assert state_of(parent) == before
    audit(result.out)
    assert weights(result.model) == [1.0] * 4 + [2.0] * 3
    assert result.metrics[:4] == read(parent, "metrics")[:4]
    assert min(line["reward_min"] for line in result.metrics[4:]) >= 7, "no group has the parent's reward"
    assert len(set(trained(result.out))) == 14
    assert {row for _, row in trained(result.out)} <= set(range(18))
    assert [(line["version"], line["reward_mean"]) for line in result.evals] == [
        (0, 0),
        (3, 0.03),
        (4, -4),
        (6, -6),
        (7, -7),
    ]
    assert weights(result.best) == [1.0] * 4, "the parent's scores do not compete"
    assert {each["step"] for each in transcripts(result.out) if each["outcome"] == "trained"} == set(
        range(1, 8)
    )
    assert "from step 5: " in runs[-1].warnings[0]
    assert "learner.lr was 1.0, and is now 2.0" in runs[-1].warnings[0]
    record = RunFolder(result.out).record()
    [earlier], [point] = record["earlier_settings"], record["branched_from"]
    assert (earlier["first_step"], earlier["last_step"], earlier["settings"]["nodes"]["learner"]["lr"]) == (
        1,
        4,
        1,
    )
    assert (point["run"], point["step"], point["same_data"]) == (str(parent), 4, True)


def test_other_data_is_taken_from_its_start_and_a_branch_can_branch(parent, runs):
    with mock.patch.object(Run, "begin") as begin:
        first = branch(parent, graph(OTHER_ROWS, lr=2.0)).out
    assert begin.call_args.args[2] == 9, "the planned steps"
    audit(first)
    assert trained(first, after=4) == [("train", row) for row in range(10)]
    assert {each["source"] for each in transcripts(first) if each["step"] < 3} == {"parent/train", "eval"}
    second = branch(first, graph(rows(4), lr=3.0), step=6, out="second").out
    audit(second)
    assert weights(second / "model") == [1.0] * 4 + [2.0] * 2 + [3.0] * 2
    assert {source for source, _ in trained(second)} == {"parent/parent/train", "parent/train", "train"}
    assert [point.step for point in RunFolder(second).branch_points()] == [4, 6]


class Counts:
    seen = 0

    def choose(self, candidate):
        return True

    def observe(self, observation):
        self.seen += 1

    def metrics(self):
        return {"seen": self.seen}


@pytest.mark.parametrize(("data", "seen"), [(40, 12), (OTHER_ROWS, 4)])
def test_a_curriculum_keeps_its_state_only_on_the_same_data(tmp_path, data, seen):
    def built(data):
        return pipeline(data, learner=counting(checkpoint_every=4), curriculum=Counts())

    parent = built(40).run(out=tmp_path / "parent", steps=5, quiet=True).out
    own = branch(parent, built(data), steps=6).metrics[-1]
    assert own["curriculum/seen"] == seen


async def test_a_kill_and_a_resume_keep_a_branchs_history_without_its_parent(parent):
    def start(**job):
        return asyncio.to_thread(branch, parent, graph(lr=2.0), steps=12, **job)

    with mock.patch("asyncrl.pipelines.launch.launch"):
        out = (await start()).out
    history = read(parent, "metrics")[:4]
    shutil.rmtree(parent)
    for version in (5, 9):
        await crash_at(Run(graph(lr=2.0), out, steps=12, record=record_of(graph(lr=2.0))), version)
    result = await start()
    audit(out)
    assert (result.metrics[:4], weights(result.model)) == (history, [1.0] * 4 + [2.0] * 8)
    assert score_of(result.best).version == 12
    assert [point.step for point in RunFolder(out).branch_points()] == [4]
    assert (await start(branch_from=None)).metrics == result.metrics


@pytest.mark.parametrize("diverges_at", [5, 7])
def test_a_rollback_goes_no_further_back_than_the_branch(parent, diverges_at):
    class Diverging(CountingTrainer):
        def weight_rms(self):
            return 100.0 if self.updates[diverges_at - 1 :] == [4.0] else 0.1

    built = graph(lr=4.0, trainer=Diverging, keep_checkpoints=1)
    result = branch(parent, built, steps=8, on_collapse="rollback")
    assert weights(result.model) == [1.0] * 4 + [2.0] * 4
    audit(result.out)


def test_a_copy_that_is_cut_short_is_made_again(parent):
    full = OSError(errno.ENOSPC, "No space left on device")
    with (
        mock.patch("shutil.copyfile", side_effect=full),
        pytest.raises(ConfigError, match="the disk is full"),
    ):
        branch(parent, steps=6)
    with pytest.raises(ConfigError, match="not yet copied; give --branch-from again"):
        branch(parent, steps=6, branch_from=None)
    audit(branch(parent, steps=6).out)


def test_a_branch_that_has_lost_its_checkpoints_does_not_start_from_the_model(parent):
    out = branch(parent, steps=6).out
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(ConfigError, match="the branch has no checkpoint left"):
        branch(parent, steps=8)
    assert len(read(out, "metrics")) == 6


def test_a_branch_is_resumed_only_as_the_same_branch(parent, tmp_path):
    branch(parent, steps=6)
    other = graph(lr=0.5).run(out=tmp_path / "other", steps=4, quiet=True).out
    for wrong in ({"step": 2}, {"branch_from": other / "checkpoints/step-000004"}):
        with pytest.raises(
            ConfigError, match=r"already holds a branch from .*parent/checkpoints/step-000004"
        ):
            branch(parent, steps=8, **wrong)
    assert len(branch(parent.rename(tmp_path / "moved"), steps=8).metrics) == 8


def damage(parent):
    (parent / "checkpoints/step-000004/trainer/weights-0").write_text("[]")


@pytest.mark.parametrize(
    ("prepare", "settings", "cause"),
    [
        (None, {"step": 5}, "not a checkpoint to branch from; .* has step-000002, step-000004, step-000006"),
        (None, {"branch_from": "/nowhere"}, "give RUN/checkpoints/step-N"),
        (None, {"steps": 4}, "counts on from its parent's 4 steps, so --steps 4 leaves it none"),
        (None, {"out": "parent"}, "already holds a run, which is no branch"),
        (None, {"out": "parent/inside"}, "--out is inside"),
        (None, {"built": graph(lora=Lora())}, "this is scripted with LoRA.*needs its parent's model"),
        (damage, {}, "is damaged: trainer/weights-0 has changed"),
        (lambda parent: (parent / "groups.jsonl").write_text(""), {}, r"groups\.jsonl has lost the steps"),
        (lambda parent: (parent / "run.json").unlink(), {}, "a branch needs that run's logs"),
    ],
)
def test_what_cannot_branch_is_refused_and_nothing_is_written(parent, tmp_path, prepare, settings, cause):
    if prepare:
        prepare(parent)
    before = state_of(tmp_path)
    with pytest.raises(ConfigError, match=cause):
        branch(parent, **settings)
    assert state_of(tmp_path) == before


def test_data_that_the_parent_used_up_needs_another_epoch(tmp_path):
    parent = graph(8).run(out=tmp_path / "parent", quiet=True).out
    with pytest.raises(ConfigError, match="had used up its data by step 4; give more --epochs"):
        branch(parent, graph(8))
    branch(parent, graph(8), epochs=2, dry_run=True)
    assert not (tmp_path / "branch").exists()
    assert len(branch(parent, graph(8), epochs=2).metrics) == 8


def curves(out, *others):
    """The report's title, and how many points each run has in its chart of the reward."""
    page = write_report([out, *others]).read_text()
    chart = page.partition("<figcaption>Reward</figcaption>")[2].partition("</figure>")[0]
    lines = [each.split() for each in re.findall('points="([^"]*)"', chart)]
    assert lines[0][0] in {point for each in lines[1:] for point in each}, "it starts on its parent's curve"
    return re.search("<h1>(.*?)</h1>", page)[1], list(map(len, lines))


def test_the_report_draws_a_branch_beside_its_parent(parent, tmp_path):
    out = branch(parent, graph(lr=2.0), steps=6).out
    before = state_of(parent)
    assert curves(out) == curves(out, parent) == ("branch, parent", [3, 8])
    assert state_of(parent) == before
    assert "<td>parent at step 4</td>" in (out / "report.html").read_text()
    moved = parent.rename(tmp_path / "moved")
    assert curves(out, moved) == ("branch, moved", [3, 8])
    assert curves(out) == ("branch, parent (up to step 4)", [3, 4])
    assert "<th>learner.lr</th><td>2.0</td><td>1.0</td>" in (out / "report.html").read_text()
    graph().run(out=parent, steps=5, quiet=True)  # another run in its place
    twig = branch(out, step=6, out="twig", steps=7).out
    assert curves(twig) == ("twig, branch, parent (up to step 4)", [2, 3, 4])


def test_with_the_same_settings_a_real_branch_repeats_its_parent(tiny, tmp_path):
    def built():
        learner = {"lr": 1e-2, "dtype": "float32", "checkpoint_every": 2, "keep_checkpoints": 3}
        learner["loss"] = losses.with_kl(losses.ppo(), 0.1)
        return pipeline(40, model=tiny(), learner=learner, max_staleness=0, shuffle=True)

    parent = built().run(out=tmp_path / "parent", steps=4, quiet=True)
    result = branch(parent.out, built(), step=2, steps=4)
    assert [line["loss/kl"] for line in result.metrics] == [line["loss/kl"] for line in parent.metrics]
    first, second = (load_file(each.model / "model.safetensors") for each in (parent, result))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_a_stored_run_of_format_1_can_be_a_parent(tmp_path):
    parent = shutil.copytree(STORED / "run", tmp_path / "parent")
    built = pipeline(12, model=str(STORED / "model"), max_staleness=2, learner={"dtype": "float32"})
    result = branch(parent, built, step=2)
    audit(result.out)
    assert trained(result.out) == [("train", row) for row in range(12)]


def test_the_stored_branch_resumes_with_its_best_model(tmp_path):
    """Users have such folders. If this fails, migrate them; never write the sample anew."""
    out = shutil.copytree(STORED.with_name("branch-1"), tmp_path / "branch")
    result = graph(OTHER_ROWS, lr=2.0, score=lambda version: -version).run(out=out, steps=8, quiet=True)
    audit(out)
    assert (weights(result.best), weights(result.model)) == ([1.0] * 2 + [2.0], [1.0] * 2 + [2.0] * 6)
    assert curves(out) == ("branch, parent (up to step 2)", [7, 2])


def test_the_flag_reaches_the_run_and_its_config_file(parent, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.chdir(parent.parent)
    parse_flags("--branch-from parent/checkpoints/step-000004 --out branch --steps 5".split()).run(graph())
    repeated = parse_flags(["--config", "branch/config.toml"])
    assert repeated.branch_from == str(parent / "checkpoints/step-000004")
    assert json.loads((parent.parent / "branch/run.json").read_text())["branched_from"][0]["step"] == 4
