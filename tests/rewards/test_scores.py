"""What a timeout scores, and what a reward's other numbers become."""

import asyncio
import json
import time

import numpy as np
import pytest

from asyncrl import ConfigError, Evaluation, Reward, SingleTurn
from asyncrl.pipelines import parse_flags
from asyncrl.testing import run_scripted
from tests.helpers.commands import TRAIN, call
from tests.helpers.runs import Run, pipeline, rows, varied


def runs_code(completion, row):
    time.sleep(100 * (completion == "loop"))
    return 1


async def awaits_code(completion, row):
    await asyncio.sleep(100 * (completion == "loop"))
    return 1


async def in_trl_style(completions, **kwargs):
    return [await awaits_code(text, {}) for text in completions]


@pytest.mark.parametrize("function", [runs_code, awaits_code, in_trl_style])
def test_a_reward_that_times_out_gives_its_episode_the_score_for_that(function):
    replies = iter(["done", "loop", "done", "done"])
    env = SingleTurn(Reward(function, timeout=0.5, on_timeout=-1, weight=2, trial=False))
    history = run_scripted(pipeline(1, env=env), lambda messages: next(replies))
    scores = sorted((each["text"], each["reward"]) for each in history.groups[0]["trajectories"])
    assert scores == [("done", 2)] * 3 + [("loop", -2)]
    assert history.metrics[0]["info/reward_timed_out"] == 0.25
    assert history.metrics[0]["reward_errors"] == 0


async def test_a_timeout_inside_the_reward_is_not_the_models_fault(tmp_path):
    async def judge(completion, row):
        if row["n"] == 0:
            raise TimeoutError("the judge is down")
        return 1

    run = await Run(pipeline(3, env=SingleTurn(Reward(judge, on_timeout=-1))), tmp_path)
    assert run.rows("failed") == [0]


def test_the_flag_sets_the_score_for_a_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.excepthook", None)
    flags = f"--reward {__name__}:awaits_code --reward-timeout 0.05 --reward-on-timeout -1".split()
    assert run_scripted(pipeline(1, env=parse_flags(flags).env()), ["loop"]).metrics[0]["reward_mean"] == -1
    with pytest.raises(ConfigError, match="on_timeout must be a finite number"):
        parse_flags(["--reward-on-timeout", "nan"]).env()


@pytest.mark.parametrize(("every", "warned"), [(4, True), (64, False)])
async def test_a_run_warns_when_many_episodes_are_dropped(tmp_path, every, warned):
    calls = iter(range(1, 1000))

    async def sometimes_slow(completion, row):
        await asyncio.sleep(100 * (next(calls) % every == 0))
        return await varied(completion, row)

    run = await Run(pipeline(32, env=SingleTurn(Reward(sometimes_slow, timeout=0.02))), tmp_path)
    assert "--reward-on-timeout" in run.warnings[0]
    assert any("episodes were dropped" in text for text in run.warnings) == warned


def compute_score(solution_str, ground_truth):
    right = ground_truth != 0
    return {"score": 0.9 if right else 0.1, "acc": np.bool_(right), "format": 0.5, "pred": "x", "odd": np.nan}


async def test_a_verl_rewards_acc_is_the_accuracy_and_its_other_numbers_are_logged(tmp_path):
    data = [row | {"answer": row["n"]} for row in rows(4)]
    evaluations = [Evaluation(data, group_size=2), Evaluation(data, "strict", pass_reward=0.95)]
    run = await Run(
        pipeline(data, env=SingleTurn(compute_score), groups_per_step=4, evaluations=evaluations), tmp_path
    )
    lines = {line["name"]: line for line in run.folder.read("evals")}
    assert lines["eval"]["accuracy"] == lines["eval"]["pass@2"] == 0.75
    assert lines["strict"]["accuracy"] == 0
    for line in (lines["eval"], run.metrics[0]):
        assert line["reward_mean"] == pytest.approx(0.7)
        assert {name: value for name, value in line.items() if "info/" in name} == {
            "info/acc": 0.75,
            "info/format": 0.5,
        }


async def own_acc(completion, row, trajectory):
    trajectory.info["acc"] = 30
    return 0


@pytest.mark.parametrize(
    ("rewards", "accuracy"), [([own_acc], 0), ([Reward(compute_score, weight=0.1)] * 2, 0.75)]
)
async def test_only_a_verl_rewards_acc_is_the_accuracy(tmp_path, rewards, accuracy):
    data = [row | {"answer": row["n"]} for row in rows(4)]
    run = await Run(pipeline(data, env=SingleTurn(rewards), evaluations=[Evaluation(data)]), tmp_path)
    assert run.folder.read("evals")[0]["accuracy"] == accuracy


async def test_an_evaluation_says_how_many_samples_it_could_not_score(tmp_path):
    scores = iter([1, None, 1, 1])

    async def reward(completion, row):
        return next(scores, 1)

    run = await Run(
        pipeline(1, env=SingleTurn(reward), evaluations=[Evaluation(rows(1), group_size=4)]), tmp_path
    )
    assert [line.get("samples_failed") for line in run.folder.read("evals")] == [1, None]


def test_asyncrl_eval_fails_if_every_row_does(tiny, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "hi"}')
    (tmp_path / "r.py").write_text(
        "def passes_only_its_trial(completion, row): return 1 / ('####' in completion)"
    )
    flags = "eval --eval-data a.jsonl --reward r:passes_only_its_trial --max-new-tokens 2 --model".split()
    done = call([*TRAIN[:-1], *flags, tiny()], tmp_path)
    assert json.loads(done.stdout.splitlines()[-1])[0]["rows_failed"] == 1
    assert "every row of eval failed" in done.stderr
    assert done.returncode == 1
